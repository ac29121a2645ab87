"""Where models run."""

import torch


def best_device() -> torch.device:
    """A CUDA device if there is one. `CUDA_VISIBLE_DEVICES=""` keeps everything on the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
