"""Finding and opening trained models, without Lightning and without running anything that a file says."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from gridgnn.errors import ModelError
from gridgnn.grid import Grid
from gridgnn.models.baselines import BASELINES, baseline
from gridgnn.models.custom import CustomModel
from gridgnn.models.direct import DirectModel
from gridgnn.models.feedback import FeedbackModel
from gridgnn.models.hyperparameters import hyperparameters
from gridgnn.models.interface import PowerFlowModel
from gridgnn.models.own import GIVE_IT_MADE, NetworkSource, made_again, own_descriptions, renamed_for
from gridgnn.models.refiner import Refiner

FORMAT_VERSION = 5
_PACKAGE = Path(__file__).parents[1]
# Inside an installed package, and beside it in a checkout.
SHIPPED_FOLDER = (_PACKAGE if (_PACKAGE / "checkpoints").is_dir() else _PACKAGE.parent) / "checkpoints"
SHIPPED_REFINERS = ("case14", "case118", "general")
SHIPPED_NAMES = (*SHIPPED_REFINERS, "rational-general", "consensus-general")
RUN_NAME = re.compile(r"run_(\d+)")
ModelSource = str | Path | nn.Module
StorableModel = CustomModel | DirectModel | FeedbackModel | Refiner
_NETWORKS: dict[str, type[StorableModel]] = {kind.__name__: kind for kind in get_args(StorableModel)}


@dataclass(frozen=True)
class Checkpoint:
    """A Lightning checkpoint. docs/formats.md describes `record`, its entry `gridgnn`."""

    path: Path
    record: dict[str, Any]
    hyperparameters: dict[str, Any]
    weights: dict[str, Tensor]  # the plain model's
    other_weights: dict[str, Tensor]  # what a subclass of the LightningModule has added
    network: NetworkSource = None  # what the user gave to make their own network or block

    @classmethod
    def open(cls, source: str | Path, network: NetworkSource = None, to_resume: bool = False) -> Checkpoint:
        """From a file, a run folder, a folder of runs, or the name of a shipped model."""
        path = find_checkpoint(source, ("last", "best") if to_resume else ("best", "last"))
        with _naming_damage(path):
            with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's checksums
                if archive.testzip():
                    raise ValueError("its checksums do not match")
            content = torch.load(path, map_location="cpu", weights_only=True)
            if not isinstance(content, dict) or "gridgnn" not in content:
                raise ModelError(f"{path} is not a gridgnn checkpoint.")
            record = content["gridgnn"]
            if record["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise ModelError(
                    f"{path} has checkpoint format {record['format_version']}, which needs a newer gridgnn."
                )
            _migrate(record)
            settings = hyperparameters(record)
            weights = network_weights(content["state_dict"])
            others = {key: value for key, value in content["state_dict"].items() if not key.startswith("network.")}
        if to_resume and "optimizer_states" not in content:
            raise ModelError(f"{source} holds weights only. To train on from them, give it as --model.pretrained.")
        return cls(path, record, settings, weights, others, network)

    @cached_property
    def model(self) -> StorableModel:
        record = self.record
        settings = self.record["network_settings"]
        with torch.random.fork_rng(devices=[]):  # opening a model must not move the user's random numbers
            own = {role: made_again(one, self.network, self.path) for role, one in own_descriptions(settings).items()}
            with _naming_damage(self.path):
                model = _NETWORKS[record["network"]](**settings | own).float()
        with _naming_misfit(self.path) if own else _naming_damage(self.path):
            model.load_state_dict(renamed_for(model, self.weights))
        with _naming_damage(self.path):
            model.trained_on = frozenset(record["trained_on"])
            model.seen = record["seen"].numpy()
        model.hyperparameters = self.hyperparameters
        return model.eval()

    def grids(self) -> list[Grid | str]:
        """What it was trained on: pandapower's grids by name, and the others from the checkpoint itself."""
        with _naming_damage(self.path):
            return _grids(self.record)


def network_weights(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The plain model's among a LightningModule's."""
    return {key.removeprefix("network."): value for key, value in state_dict.items() if key.startswith("network.")}


def _grids(record: dict[str, Any]) -> list[Grid | str]:
    return [grid if isinstance(grid, str) else Grid.from_bytes(grid.numpy().tobytes()) for grid in record["grids"]]


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # each kind of damage raises another type
        cause = "it holds objects that are not plain data" if "Weights only" in str(error) else str(error)
        raise ModelError(
            f"The checkpoint {path} is damaged: {cause.splitlines()[0] if cause else repr(error)}"
        ) from error


@contextmanager
def _naming_misfit(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[:2][-1].strip()[:200]
        raise ModelError(f"The weights in {path} do not fit the given network: {cause} {GIVE_IT_MADE}") from error


def _migrate(record: dict[str, Any]) -> None:
    """`Grid.from_bytes` completes earlier formats' grids."""
    if record["format_version"] < 3:
        record["seen"] = torch.zeros(0, dtype=torch.int64)
        if record["network"] == "DirectModel":
            record["module_settings"] |= {"feedback": False}
        else:
            for settings in ("module_settings", "network_settings"):
                record[settings] |= {"magnitudes_first": False, "extrapolate": False}
    if record["format_version"] < 4:
        record |= {"subclass": None, "trainer": {}, "optimization": {}}
        record["grid_names"] = [grid if isinstance(grid, str) else grid.name for grid in _grids(record)]


def find_checkpoint(source: str | Path, preferred: tuple[str, ...]) -> Path:
    """A shipped name wins over a folder of that name, which `./name` still reaches."""
    if isinstance(source, str) and source in SHIPPED_NAMES:
        return _shipped_file(f"{source}.ckpt")
    if baseline(source):
        raise ModelError(f"{source} is a baseline, and has no checkpoint. `gridgnn evaluate` runs it.")
    path = Path(source)
    if os.path.isfile(path):
        return path
    if not os.path.isdir(path):
        names = ", ".join([*SHIPPED_NAMES, *BASELINES, "newton-N"])
        raise ModelError(
            f"There is no trained model {str(source)!r}. Give a checkpoint, a run folder or one of {names}."
        )
    for folder in (path, *reversed(run_folders(path).values())):
        for candidate in (place / f"{name}.ckpt" for place in (folder / "checkpoints", folder) for name in preferred):
            if candidate.is_file():
                return candidate
    raise ModelError(f"The folder {path} holds no checkpoint, and no run with one.")


def _shipped_file(name: str) -> Path:
    if not (SHIPPED_FOLDER / name).is_file():
        raise ModelError(f"This copy of gridgnn lacks its shipped models: there is no {SHIPPED_FOLDER / name}.")
    return SHIPPED_FOLDER / name


def run_folders(root: Path) -> dict[int, Path]:
    """The runs under a root folder by their numbers, oldest first."""
    return dict(sorted((int(match[1]), path) for path in root.iterdir() if (match := RUN_NAME.fullmatch(path.name))))


def load_model(source: ModelSource, network: NetworkSource = None) -> PowerFlowModel:
    """A trained model or a baseline, ready to predict.

    Args:
        source: A checkpoint, a run folder or a name. Or a module: one of ours, or a plain PyG network.
        network: For a checkpoint of your own network or block: its class, the module, or a function that makes it.
    """
    if isinstance(source, PowerFlowModel):
        return source
    if isinstance(inner := getattr(source, "network", None), PowerFlowModel):  # one of our LightningModules
        return inner
    if isinstance(source, nn.Module):
        return CustomModel(source)
    if not isinstance(source, str | Path):
        raise ModelError(f"A model is a name, a path or a torch module, not {type(source).__name__}.")
    return baseline(source) or Checkpoint.open(source, network).model


def best_shipped(grid: Grid) -> str:
    """The shipped refiner that was trained on this very grid, else `general`."""
    manifest = json.loads(_shipped_file("manifest.json").read_bytes())
    return next((name for name in SHIPPED_REFINERS if grid.signature in manifest[name]["trained_on"]), "general")
