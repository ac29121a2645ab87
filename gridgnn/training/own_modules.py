"""The two models that train a user's own PyG module."""

from typing import Any

from torch import nn

from gridgnn.errors import require
from gridgnn.models.custom import CustomModel
from gridgnn.models.own import as_module
from gridgnn.training.modules import DirectTask, SupervisedTask


class CustomGNN(SupervisedTask):
    """Your own network, trained on the absolute errors of magnitude and angle.

    Args:
        network: A module whose forward takes a PyG batch, and returns [nodes, 2] with vm_pu and va in radians.
        mismatch_weight: The weight of the mean AC mismatch in MVA in the loss.
        learning_rate: Adam's peak rate.
        pretrained: A trained model of the same network to start from.
        compile_step: Compile the network with `torch.compile`. Default: on a GPU, unless the run is short.
    """

    def __init__(
        self,
        network: nn.Module | None = None,
        mismatch_weight: float = 0.02,
        learning_rate: float = 3e-3,
        pretrained: str | None = None,
        compile_step: bool | None = None,
    ) -> None:
        require(network is not None, "CustomGNN needs a network: give --model.network mine.MyNet, or a module.")
        settings = {"compile_step": compile_step}
        super().__init__(CustomModel(as_module(network)), mismatch_weight, learning_rate, pretrained, settings)


class FeedbackGNN(DirectTask):
    """Any PyG convolution in the place of our blocks: h ← LayerNorm(h + σ(block(h))), with mismatch feedback.

    Args:
        block: A convolution from `width` to `width` channels. Each layer gets a copy, with its parameters reset.
        activation: σ, by its name in `torch.nn`, or None.
        residual: Whether h is added back.
        norm: Whether LayerNorm ends each block.
        **options: The arguments of `DirectTask`.
    """

    def __init__(
        self,
        block: nn.Module | None = None,
        activation: str | None = "silu",
        residual: bool = True,
        norm: bool = True,
        **options: Any,
    ) -> None:
        require(block is not None, "FeedbackGNN needs a block: give --model.block, such as GATv2Conv, or a module.")
        self.block_options = {"activation": activation, "residual": residual, "norm": norm}
        vars(self)["block"] = as_module(block)  # only a pattern, and so no part of this module
        super().__init__(**options)
