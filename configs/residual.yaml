# ResidualGNN on case118, in under ten minutes on two cores.
model: ResidualGNN
data:
  grid: case118
  batch_size: 16
trainer:
  max_epochs: 2
  default_root_dir: runs/residual
