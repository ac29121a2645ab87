# ConsensusGNN on case118, in under ten minutes on two cores.
model: ConsensusGNN
data:
  grid: case118
trainer:
  max_epochs: 8
  default_root_dir: runs/consensus
