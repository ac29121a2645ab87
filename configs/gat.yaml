# PyG's GATv2 in the place of our blocks, with the same feedback. Opening its runs takes --network GATv2Conv.
model:
  class_path: FeedbackGNN
  init_args:
    block:
      class_path: torch_geometric.nn.GATv2Conv
      init_args:
        in_channels: 16
        out_channels: 16
        edge_dim: 4
data:
  grid: case118
trainer:
  max_epochs: 4
  default_root_dir: runs/gat
