"""A user's own scenarios as a batch, for calling a model directly."""

import numpy as np

from gridgnn.errors import SettingError, require
from gridgnn.formats import GridSource, load_grid
from gridgnn.formats.contingency_lists import OutageSource, read_contingencies
from gridgnn.grid.scenarios import Dispatch, Scenarios
from gridgnn.grid.topology import SLACK
from gridgnn.models.batch import GridBatch
from gridgnn.models.grid_tensors import tensors_of

MAX_VALUES = 20_000_000  # nodes times scenarios


def make_batch(net: GridSource, outages: OutageSource = None) -> GridBatch:
    """The stored dispatch, with a scenario for each outage. Without any, the intact grid.

    A model takes this batch. Its `p`, `q`, `vm_set` and `impedance_factor` are its own, and can take gradients.

    Args:
        net: Any grid that `load_grid` takes.
        outages: As in `Options`, but for shunts and the loss of the slack.
    """
    grid = load_grid(net)
    contingencies = read_contingencies(grid, outages)
    count = len(contingencies)
    most = MAX_VALUES // len(grid.nodes)
    require(count <= most, f"That is {count:,} scenarios, and a batch of {grid.name} holds at most {most:,}.")
    require(not len(contingencies.failed_shunts(grid)[0]), "A batch cannot hold the outage of a shunt. Use `solve`.")
    scenarios = Scenarios.of(grid, Dispatch.stored(grid).take(np.zeros(count, int)), contingencies)
    for name in contingencies.names(grid)[~(scenarios.role == SLACK).any(axis=0)][:1]:
        raise SettingError(f"Without {name}, {grid.name} has no slack. Leave that outage out, or use `solve`.")
    factors = {"impedance_factor": np.ones((2, len(grid.branches), count))}
    return GridBatch.of(tensors_of(grid), scenarios.columns() | factors)
