"""The models under comparison. Runs that differ only in their seed count as one."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from gridgnn.errors import require
from gridgnn.models import BASELINES, Checkpoint, FeedbackModel, PowerFlowModel, load_model
from gridgnn.models.baselines import FastDecoupled, baseline
from gridgnn.models.checkpoint import RUN_NAME, SHIPPED_NAMES, ModelSource
from gridgnn.models.hyperparameters import own_settings
from gridgnn.models.own import NetworkSource, copy_of, short_name
from gridgnn.models.refiner import DEFAULT_SWEEPS

NEWTON_STEPS = (1, 2, 3, 4, 8)  # in every report; any other can be named
type Models = ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource | Sequence[ModelSource]]


@dataclass(frozen=True)
class Run:
    model_name: str
    source: str
    model: PowerFlowModel
    checkpoint: Checkpoint | None = None  # None for a baseline, or a module that was given as it is
    is_baseline: bool = False

    @property
    def seed(self) -> int | None:
        """-1 for a module that was trained elsewhere."""
        return None if self.is_baseline else self.model.hyperparameters.get("seed", -1)


def open_runs(models: Models, passes: int | None = None, network: NetworkSource = None) -> list[Run]:
    """The given models, and then the baselines. `fast-decoupled` takes as many sweeps as the refiners."""
    sources = [] if isinstance(models, Mapping) else _as_list(models)
    named = {str(source): model for source in sources if (model := baseline(source))}
    if isinstance(models, Mapping):
        runs = [run for name, own in models.items() for run in _named_runs(str(name), _as_list(own), network)]
    else:
        runs = _grouped_runs([source for source in sources if not baseline(source)], network)
    sweeps = max((run.model.settings.get("sweeps", 0) for run in runs), default=0) or DEFAULT_SWEEPS
    if passes is not None:
        _set_passes(runs, passes)
    usual = [*BASELINES, *(f"newton-{steps}" for steps in NEWTON_STEPS)]
    baselines = {name: load_model(name) for name in usual} | named | {"fast-decoupled": FastDecoupled(sweeps)}
    taken = {run.model_name for run in runs}
    return runs + [Run(name, name, model, is_baseline=True) for name, model in baselines.items() if name not in taken]


def _as_list(sources: ModelSource | Sequence[ModelSource]) -> list[ModelSource]:
    return [sources] if isinstance(sources, str | Path | nn.Module | type) else list(sources)


def _opened(name: str, source: ModelSource, network: NetworkSource) -> Run:
    if model := baseline(source):
        return Run(name, str(source), model, is_baseline=True)
    if isinstance(source, str | Path):
        checkpoint = Checkpoint.open(source, network)
        return Run(name, str(source), checkpoint.model, checkpoint)
    model = copy_of(load_model(source))  # the user's own keeps its mode and its device
    return Run(name, _kind(model), model)


def _kind(model: PowerFlowModel) -> str:
    """The class that tells most: the user's network, block or LightningModule, or else ours."""
    settings = {"module": type(model).__name__} | model.hyperparameters
    own = own_settings(model.settings)
    return short_name(own.get("network") or own.get("block") or settings["module"])


def _named_runs(name: str, sources: list[ModelSource], network: NetworkSource) -> list[Run]:
    """Several under one name count as its seeds."""
    require(sources, f"{name} has no model.")
    require(not baseline(name) or sources == [name], f"{name} is the name of a baseline. Choose another.")
    return [] if name == "fast-decoupled" else [_opened(name, source, network) for source in sources]


def _grouped_runs(sources: list[ModelSource], network: NetworkSource) -> list[Run]:
    """Each once. Stored runs that differ only in their seeds share a name."""
    opened: dict[object, Run] = {}
    for source in sources:
        run = _opened("", source, network)
        opened.setdefault(run.checkpoint.path.resolve() if run.checkpoint else id(source), run)
    groups: dict[object, list[Run]] = {}
    repeats: Counter[object] = Counter()
    for key, run in opened.items():
        recipe = _recipe_without_seeds(run.checkpoint) if run.checkpoint else key
        identity = recipe, run.seed, run.model.hyperparameters.get("data.seed")
        groups.setdefault((recipe, repeats[identity]), []).append(run)  # one seed counts once
        repeats[identity] += 1
    names = _distinct([_candidate_names(group[0], number) for number, group in enumerate(groups.values(), start=1)])
    return [replace(run, model_name=name) for name, group in zip(names, groups.values(), strict=True) for run in group]


def _set_passes(runs: list[Run], passes: int) -> None:
    models = [run.model for run in runs if isinstance(run.model, FeedbackModel) and run.model.settings["feedback"]]
    require(models, "Only a model with feedback takes passes, and none of these is one.")
    for model in models:
        model.passes = passes


def _recipe_without_seeds(checkpoint: Checkpoint) -> str:
    grids = [grid if isinstance(grid, str) else grid.content_hash for grid in checkpoint.grids()]
    settings = checkpoint.model.hyperparameters | dict.fromkeys(("seed", "data.seed", "grid", "path"))
    return json.dumps([settings, grids, zlib.crc32(checkpoint.model.seen.tobytes())], sort_keys=True, default=str)


def _candidate_names(run: Run, number: int) -> list[str]:
    """From short to long: the model's class, ever more of the folder that its runs share, and its first run."""
    if run.checkpoint is None:
        return [run.source, f"{run.source} {number}"]
    if run.source in SHIPPED_NAMES:
        return [run.source]
    parts = Path(run.source).parts
    parts = parts[:-1] if parts and RUN_NAME.fullmatch(parts[-1]) else parts
    endings = [str(Path(*parts[-length:])) for length in range(1, len(parts) + 1)]
    return [_kind(run.model), *endings, run.source, str(run.checkpoint.path)]


def _distinct(candidates: list[list[str]]) -> list[str]:
    """For each model, its first name that no other could have."""
    claims = Counter([*BASELINES, *(name for names in candidates for name in set(names))])
    claims.update(name for name in list(claims) if baseline(name))
    return [next((name for name in names if claims[name] == 1), names[-1]) for names in candidates]
