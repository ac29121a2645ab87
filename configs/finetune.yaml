# Two minutes on your own grid, starting from `general`. Add --data.grid.
model:
  class_path: RefinerGNN
  init_args:
    pretrained: general
    learning_rate: 0.005
trainer:
  max_time: "00:00:02:00"
  default_root_dir: runs/finetune
