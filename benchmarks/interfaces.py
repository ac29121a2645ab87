"""Every command and public function on a small grid and a large one, neither of which anything was tuned to."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pandapower
import torch
from torch_geometric.loader import DataLoader

import gridgnn
from benchmarks.measuring import Cost, cost_of, duration, process_cost
from gridgnn.formats.loading import named_net
from gridgnn.reports.page import cell

SMALL, LARGE = "case39", "GBnetwork"
SCENARIOS = 16
Timings = Iterator[tuple[str, Cost]]


def _once(work: Callable[[], object]) -> Cost:
    started = time.perf_counter()
    work()
    return Cost(time.perf_counter() - started)


def _best(work: Callable[[], object]) -> Cost:
    return cost_of(work, at_least_seconds=0.2)


def _studies(name: str, folder: Path) -> Timings:
    net = named_net(name)
    pandapower.to_json(net, path := str(folder / "grid.json"))
    yield "`load_grid`, a pandapower network", _best(lambda: gridgnn.load_grid(net))
    yield "`load_grid`, its JSON file", _best(lambda: gridgnn.load_grid(path))
    grid = gridgnn.load_grid(net)
    yield "`solve`, the intact grid", _best(lambda: gridgnn.solve(grid))
    yield "`solve`, N-1", _best(lambda: gridgnn.solve(grid, "n-1"))
    result = gridgnn.solve(grid, "n-1")
    yield "Its `violations`", _once(lambda: result.violations)
    yield "Its flows and outputs", _once(lambda: result.p_from_mw)
    yield "Its `to_pandapower`", _best(lambda: result.to_pandapower(1))
    yield "`screen`, N-1", _best(lambda: gridgnn.screen(grid, folder / "screening"))


@torch.no_grad()
def _models(name: str, folder: Path) -> Timings:
    grid = gridgnn.load_grid(name)
    outages = [[("line", line)] for line in range(SCENARIOS)]
    yield f"`make_batch`, {SCENARIOS} outages", _best(lambda: gridgnn.make_batch(grid, outages))
    batch = gridgnn.make_batch(grid, outages)
    for source in ("rational-general", "consensus-general", "general"):
        model = gridgnn.load_model(source)
        yield f"`{source}` on that batch", _best(lambda model=model: model(batch))
    yield "`load_model`", _best(lambda: gridgnn.load_model("rational-general"))
    sizes = {"samples": 500, "val_samples": 50, "test_samples": 100}
    yield "`PowerFlowDataset`, 650 new scenarios", _once(lambda: gridgnn.PowerFlowDataset(grid, out=folder, **sizes))
    dataset = gridgnn.PowerFlowDataset(folder)
    yield "One of its graphs", _best(lambda: dataset[7])
    loader = DataLoader(dataset, SCENARIOS, shuffle=True)
    yield f"{SCENARIOS} through PyG's loader", _best(lambda: next(iter(loader)))
    data = next(iter(loader))
    yield "`power_mismatch` of those", _best(lambda: gridgnn.power_mismatch(data.y, data))
    yield "`mismatch_loss`", _best(lambda: gridgnn.mismatch_loss(data.y, data))
    yield "`evaluate`, `general` on 100", _once(lambda: gridgnn.evaluate("general", grid, folder / "report", 100))


def _commands(name: str, folder: Path) -> Timings:
    stored = "--ckpt_path", folder / "runs"
    fit = "--model", "RationalGNN", "--data.path", folder, "--trainer.max_steps", 10
    for work, *arguments in (
        ("`generate`, 2,000", "generate", "--grid", name, "--samples", 2000, "--test_samples", 100),
        ("`fit`, ten steps of `RationalGNN`", "fit", *fit, "--trainer.default_root_dir", folder / "runs"),
        ("`validate`, 50", "validate", *stored),
        ("`test`, 100", "test", *stored),
        ("`predict`, 100", "predict", *stored),
        ("`evaluate`, 100", "evaluate", folder / "runs", "--samples", 100),
        ("`screen`, N-1", "screen", name),
        ("`cache`", "cache"),
    ):
        yield f"The command {work}", process_cost("-m", "gridgnn", *arguments, threads=2)


def _timings(name: str, quick: bool) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        parts = (_studies,) if quick else (_studies, _models, _commands)
        return {work: cost for part in parts for work, cost in part(name, Path(folder))}


def _runpp_seconds(name: str, quick: bool) -> float:
    net = named_net(name)
    return _best(lambda: pandapower.runpp(net, lightsim2grid=False, numba=not quick)).seconds


def rows(quick: bool) -> Iterator[str]:
    names = (SMALL,) if quick else (SMALL, LARGE)
    torch.set_num_threads(1 if quick else 2)
    timings = [_timings(name, quick) for name in names]
    runpp = [_runpp_seconds(name, quick) for name in names]
    yield f"| Work | {' | '.join(names)} | In calls of `runpp` on that grid |\n{'|---' * (len(names) + 2)}|"
    for work in timings[0]:
        seconds = [timing[work].seconds for timing in timings]
        calls = " / ".join(cell(own / peer) for own, peer in zip(seconds, runpp, strict=True))
        yield f"| {work} | {' | '.join(map(duration, seconds))} | {calls} |"
