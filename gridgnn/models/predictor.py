"""A model made ready for one grid, from arrays to arrays."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import torch
from numpy import ndarray as Array

from gridgnn.caching import derived
from gridgnn.errors import require
from gridgnn.grid import Grid
from gridgnn.grid.scenarios import Scenarios
from gridgnn.models.baselines import FastDecoupled
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.checkpoint import SHIPPED_NAMES, ModelSource, best_shipped, load_model
from gridgnn.models.devices import best_device
from gridgnn.models.execution import bind_model
from gridgnn.models.feedback import FeedbackModel
from gridgnn.models.grid_tensors import GridTensors, tensors_of
from gridgnn.models.interface import PowerFlowModel
from gridgnn.models.own import NetworkSource, copy_of
from gridgnn.models.refiner import Refiner

_ONE_AT_A_TIME = threading.Lock()  # on a GPU, whose memory would not hold a job for each of many threads


@dataclass(frozen=True)
class Predictor:
    name: str
    tensors: GridTensors
    predict: Callable[..., Voltages]
    model: PowerFlowModel

    @classmethod
    def of(
        cls,
        source: ModelSource | None,
        grid: Grid,
        sweeps: int | None,
        passes: int | None,
        network: NetworkSource = None,
    ) -> Predictor:
        """Without a source, the best shipped model that takes what is asked for."""
        if source is None:
            source = best_shipped(grid) if passes is None else "rational-general"
        tensors = tensors_of(grid, best_device())
        if isinstance(source, str) and source in SHIPPED_NAMES:
            predictor = _shipped(tensors, source)
        else:
            predictor = _ready(source, _opened(source, tensors.device, network), tensors)
        name, model, predict = predictor.name, predictor.model, predictor.predict
        if sweeps is not None:
            takes_sweeps = isinstance(model, Refiner | FastDecoupled)
            require(takes_sweeps, f"Only the refiner and fast-decoupled take sweeps, and {name} is neither.")
            predict = partial(predict, sweeps=int(sweeps))
        if passes is not None:
            require(
                isinstance(model, FeedbackModel),
                f"Only a model with feedback takes passes, and {name} has no feedback.",
            )
            predict = partial(predict, passes=cast(FeedbackModel, model).checked(passes))
        return replace(predictor, predict=predict)

    @torch.inference_mode()
    def __call__(self, scenarios: Scenarios) -> tuple[Array, Array]:
        """vm and va."""
        with nullcontext() if self.tensors.device.type == "cpu" else _ONE_AT_A_TIME:
            vm, va = self.predict(GridBatch.of(self.tensors, scenarios.columns()))
            return vm.cpu().numpy(), va.cpu().numpy()


def _opened(source: ModelSource, device: torch.device, network: NetworkSource = None) -> PowerFlowModel:
    model = load_model(source, network)
    return (model if isinstance(source, str | Path) else copy_of(model)).to(device).eval()


@torch.no_grad()
def _ready(source: ModelSource, model: PowerFlowModel, tensors: GridTensors) -> Predictor:
    name = str(source) if isinstance(source, str | Path) else type(source).__name__
    return Predictor(name, tensors, bind_model(model, tensors), model)


_opened_shipped = lru_cache(maxsize=8)(_opened)


@derived
def _shipped(tensors: GridTensors, name: str) -> Predictor:
    return _ready(name, _opened_shipped(name, tensors.device), tensors)
