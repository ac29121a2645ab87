"""A grid's constants as tensors on one device."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray as Array
from scipy import sparse
from torch import Tensor

from gridgnn.caching import CacheOwner, derived
from gridgnn.grid import Grid
from gridgnn.grid.flat_start import flat_angles
from gridgnn.grid.topology import intact_role
from gridgnn.models.kernels import NO_CHANGES, Admittances
from gridgnn.nn.linalg.schedule import Schedule, analyse
from gridgnn.powerflow.judge import intact_admittances
from gridgnn.powerflow.plain import base_case

VERY_SHORT = 30.0  # times the typical admittance: a grid with such a branch has *short lines*


@dataclass(frozen=True, eq=False)
class GridTensors(CacheOwner):
    """*Edges* are branch ends: every branch's from end, then every to end. Edge e lies at node `edge_index[1, e]`.

    A last axis of 2 holds the real and the imaginary part, as `torch.compile` generates no complex kernels.
    """

    grid: Grid
    ends: Tensor  # [2, branches]
    edge_index: Tensor  # [2, edges]
    own_admittance: Tensor  # [edges, 1, 2]
    own_series_admittance: Tensor  # that without the charging
    mutual_admittance: Tensor  # [edges, 1, 2]
    shunt: Tensor  # [nodes, 1, 2]
    shift: Tensor  # [branches, 1]
    tap: Tensor  # [branches, 1]
    impedance: Tensor  # [edges, 1, 2] in series
    charging: Tensor  # [edges, 1] susceptance
    flat_va: Tensor  # [nodes, 1] the angles of the flat start
    intact_role: Tensor  # [nodes, 1]
    base_mva: float
    round_off_mva: float  # the mean mismatch that the last digit of the voltages can leave
    has_short_lines: bool
    schedule: Schedule
    admittances: Admittances  # for the CPU kernels
    adjoint_admittances: Admittances

    @property
    def device(self) -> torch.device:
        return self.ends.device

    @cached_property
    @torch.inference_mode(False)
    def base_vm(self) -> Tensor:
        """[nodes, 1] of the base case, which is solved only for the models that ask for it."""
        return self.tensor(np.abs(base_case(self.grid))[:, None], torch.float64)

    @cached_property
    @torch.inference_mode(False)
    def base_va(self) -> Tensor:
        return self.tensor(np.angle(base_case(self.grid))[:, None], torch.float64)

    @cached_property
    def edge_schedule(self) -> Schedule:
        """`schedule` for weights on edges, rather than on branches."""
        return replace(self.schedule, edge_entries=np.tile(self.schedule.edge_entries, 2))

    def to(self, device: torch.device | str, **_: object) -> GridTensors:
        return tensors_of(self.grid, device)

    def tensor(self, values: Array, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device)


def tensors_of(grid: Grid, device: torch.device | str = "cpu") -> GridTensors:
    return _tensors(grid, torch.empty(0, device=device).device)  # "cuda" and "cuda:0" are one


@derived
@torch.inference_mode(False)
def _tensors(grid: Grid, device: torch.device) -> GridTensors:
    branches = grid.branches
    at, other = branches.ends.T.ravel(), branches.ends[:, ::-1].T.ravel()
    own, mutual = branches.own_admittance.T.ravel(), branches.mutual_admittance.T.ravel()
    matrix = intact_admittances(grid)
    edge_index = np.stack([other, at])

    def compressed(rows: sparse.csr_array, own: Array, mutual: Array) -> Admittances:
        starts, columns = rows.indptr.astype(np.int64), rows.indices.astype(np.int64)
        return Admittances(starts, columns, rows.data, edge_index, own, mutual, NO_CHANGES)

    def tensor(values: Array) -> Tensor:
        return torch.from_numpy(values.copy()).to(device)

    def split_complex(values: Array) -> Tensor:
        return torch.view_as_real(torch.tensor(values.reshape(-1, 1))).clone().to(device)

    log_admittances = -np.log(np.abs(branches.impedance))
    schedule = analyse(torch.tensor(branches.ends.T), len(grid.nodes), any_fill=True)
    assert schedule is not None
    return GridTensors(
        grid=grid,
        ends=tensor(branches.ends.T),
        edge_index=tensor(edge_index),
        own_admittance=split_complex(own),
        own_series_admittance=split_complex(branches.own_series_admittance.T),
        mutual_admittance=split_complex(mutual),
        shunt=split_complex(grid.nodes.shunt),
        shift=tensor(branches.shift[:, None]),
        tap=tensor(branches.tap[:, None]),
        impedance=split_complex(branches.impedance.T),
        charging=tensor(branches.charging.imag.T.reshape(-1, 1)),
        flat_va=tensor(flat_angles(grid)[:, None]),
        intact_role=tensor(intact_role(grid)),
        base_mva=float(grid.base_mva),
        round_off_mva=float(np.finfo(float).eps * np.abs(own).sum() / len(grid.nodes) * grid.base_mva),
        has_short_lines=bool(log_admittances.max() > log_admittances.mean() + np.log(VERY_SHORT)),
        schedule=schedule,
        admittances=compressed(matrix, own, mutual),
        adjoint_admittances=compressed(matrix.conj().T.tocsr(), own.conj(), np.roll(mutual, len(branches)).conj()),
    )
