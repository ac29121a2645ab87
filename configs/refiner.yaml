# RefinerGNN on case118.
model: RefinerGNN
data:
  grid: case118
trainer:
  default_root_dir: runs/refiner
