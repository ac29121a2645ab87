# RationalGNN on case118, for four epochs.
model: RationalGNN
data:
  grid: case118
trainer:
  max_epochs: 4
  default_root_dir: runs/rational
