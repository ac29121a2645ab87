"""Train and trust graph neural networks on power grids."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from gridgnn.errors import GridGNNError

if TYPE_CHECKING:
    from gridgnn.evaluation import evaluate
    from gridgnn.formats import load_grid
    from gridgnn.models import load_model
    from gridgnn.models.dataset import PowerFlowDataset
    from gridgnn.models.graphs import mismatch_loss, power_mismatch
    from gridgnn.models.inputs import make_batch
    from gridgnn.study import screen, solve
    from gridgnn.training import (
        ConsensusGNN,
        CustomGNN,
        FeedbackGNN,
        GridDataModule,
        RationalGNN,
        RefinerGNN,
        ResidualGNN,
        StandardGNN,
    )

__all__ = [
    "ConsensusGNN",
    "CustomGNN",
    "FeedbackGNN",
    "GridDataModule",
    "GridGNNError",
    "PowerFlowDataset",
    "RationalGNN",
    "RefinerGNN",
    "ResidualGNN",
    "StandardGNN",
    "evaluate",
    "load_grid",
    "load_model",
    "make_batch",
    "mismatch_loss",
    "power_mismatch",
    "screen",
    "solve",
]

_PACKAGES = {
    "PowerFlowDataset": "models.dataset",
    "evaluate": "evaluation",
    "load_grid": "formats",
    "load_model": "models",
    "make_batch": "models.inputs",
    "mismatch_loss": "models.graphs",
    "power_mismatch": "models.graphs",
    "screen": "study",
    "solve": "study",
}


def __getattr__(name: str) -> Any:
    """Import on first use: torch, PyG and Lightning take seconds."""
    if name == "__version__":
        return version("gridgnn")
    if name not in __all__:
        raise AttributeError(f"module 'gridgnn' has no attribute {name!r}")
    return getattr(import_module(f"gridgnn.{_PACKAGES.get(name, 'training')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
