# The shipped model case118, with wide.yaml and the batch size in data_prep/shipped_models.py.
model:
  class_path: RefinerGNN
  init_args:
    tail: 0.25
data:
  grid: case118
  samples: 100000
trainer:
  max_epochs: 8
  default_root_dir: runs/case118
