# The shipped model consensus-general, with wide.yaml and the batch size in data_prep/shipped_models.py.
# Its grids are those of general.yaml.
model: ConsensusGNN
data:
  grid: [case39, case14, case24_ieee_rts, case30, case33bw, case57, case89pegase, case_illinois200, case300, case1354pegase]
  siblings: 7
  samples: 960
  val_samples: 16
  test_samples: 48
trainer:
  max_epochs: 2
  default_root_dir: runs/consensus-general
