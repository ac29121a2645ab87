# StandardGNN on case118, for four epochs.
model: StandardGNN
data:
  grid: case118
trainer:
  max_epochs: 4
  default_root_dir: runs/standard
