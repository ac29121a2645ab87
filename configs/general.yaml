# The shipped model general, with wide.yaml and the batch size in data_prep/shipped_models.py.
# No form of case118 is among its grids: that measures transfer.
model:
  class_path: RefinerGNN
  init_args:
    learning_rate: 0.003
    tail: 0.25
data:
  grid: [case39, case14, case24_ieee_rts, case30, case33bw, case57, case89pegase, case_illinois200, case300, case1354pegase]
  siblings: 7
  samples: 960
  val_samples: 16
  test_samples: 48
trainer:
  max_epochs: 8
  default_root_dir: runs/general
