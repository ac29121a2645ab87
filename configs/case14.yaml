# The shipped model case14, with wide.yaml and the batch size in data_prep/shipped_models.py.
model:
  class_path: RefinerGNN
  init_args:
    tail: 0.25
data:
  grid: case14
  samples: 100000
trainer:
  max_epochs: 8
  default_root_dir: runs/case14
