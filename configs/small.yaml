# A short run on case14, the same for any model. Give it after a model's config.
data:
  grid: case14
  samples: 5000
trainer:
  max_epochs: 6
  default_root_dir: runs/small
