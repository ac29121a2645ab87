"""What models take and give."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from numpy import ndarray as Array
from torch import Tensor
from torch_geometric.data import Data

from gridgnn.errors import UnsupportedError
from gridgnn.grid.scenarios import Scenarios
from gridgnn.grid.topology import DEAD, PQ, PV, SLACK
from gridgnn.models.grid_tensors import GridTensors
from gridgnn.models.kernels import off_edges
from gridgnn.nn.linalg.backend import array, needs_grad

DIFFERENTIABLE = ("p", "q", "vm_set", "va_set", "impedance_factor")
INPUT_FIELDS = ("role", "branch_on", *DIFFERENTIABLE)
LABEL_FIELDS = ("vm", "va")


class Voltages(NamedTuple):
    """Each [nodes, scenarios] in float64. Values at nodes without supply mean nothing."""

    vm: Tensor  # p.u.
    va: Tensor  # radians

    def where(self, is_kept: Tensor, other: Voltages) -> Voltages:
        """These in the scenarios that `is_kept` marks, and `other` in the rest."""
        return Voltages(self.vm.where(is_kept, other.vm), self.va.where(is_kept, other.va))

    def take(self, scenarios: Tensor) -> Voltages:
        return Voltages(self.vm[:, scenarios], self.va[:, scenarios])


class GridBatch(Data):
    """Many scenarios on one topology, as PyG data. Scenarios are the last axis of every tensor but `edge_index`."""

    tensors: GridTensors
    edge_index: Tensor  # [2, edges]
    edge_mask: Tensor  # [edges, scenarios]
    node_mask: Tensor  # [nodes, scenarios]
    vm_unknown: Tensor
    va_unknown: Tensor
    vm_held: Tensor
    # The fields of `Scenarios`.
    p: Tensor
    q: Tensor
    vm_set: Tensor
    role: Tensor
    branch_on: Tensor  # and, where scenarios have their own, `impedance_factor`
    # In a dataset, also the labels and the tags of `Labeller`.
    vm: Tensor
    va: Tensor
    failed: Tensor
    failed_unit: Tensor
    islanded: Tensor

    @classmethod
    def of(cls, tensors: GridTensors, columns: Mapping[str, Array | Tensor]) -> GridBatch:
        role = columns["role"]  # compared before it becomes a tensor, as NumPy does that many times faster
        masks = {"node_mask": role != DEAD, "vm_unknown": role == PQ, "va_unknown": (role == PQ) | (role == PV)}
        given = {**columns, **masks, "vm_held": role >= PV}
        on_device = {name: torch.as_tensor(values, device=tensors.device) for name, values in given.items()}
        return cls(
            tensors=tensors,
            edge_index=tensors.edge_index,
            edge_mask=torch.cat([on_device["branch_on"]] * 2),
            num_nodes=len(tensors.flat_va),
            **on_device,
        )

    @property
    def num_scenarios(self) -> int:
        return self.role.shape[1]

    def __repr__(self) -> str:
        sizes = f"{self.num_nodes:,} nodes, {len(self.branch_on):,} branches, {self.num_scenarios:,} scenarios"
        return f"GridBatch({self.tensors.grid.name}: {sizes})"

    def takes_gradient(self) -> bool:
        """Whether autograd follows the injections, the set-points or the impedances."""
        given = self.to_dict()
        tensors = given["tensors"]
        constants = tensors.own_admittance, tensors.mutual_admittance, tensors.shunt, tensors.impedance
        if needs_grad(*constants):
            raise UnsupportedError(
                "A grid's own tensors are shared constants. Differentiate by batch.impedance_factor."
            )
        return needs_grad(*(given[name] for name in DIFFERENTIABLE if name in given))

    def detached(self, is_chosen: Tensor) -> GridBatch:
        """A copy through which these scenarios pass no gradient."""
        batch = copy(self)
        are_all = bool(is_chosen.all())
        for name in filter(self.__contains__, DIFFERENTIABLE):
            batch[name] = self[name].detach() if are_all else self[name].detach().where(is_chosen, self[name])
        return batch

    def cached[Value](self, function: Callable[[GridBatch], Value]) -> Value:
        """A function of the branches, computed again only if they changed. It is no attribute of the graph."""
        if torch.compiler.is_compiling():
            return function(self)
        sources = [source for source in (self["branch_on"], self.get("impedance_factor")) if source is not None]
        if any(source.requires_grad for source in sources):  # a result would outlive its autograd graph
            return function(self)
        state = [(id(source), source.is_inference() or source._version) for source in sources]
        known: dict[Any, Any] = self.__dict__.setdefault("_cached", {})
        if function not in known or known[function][0] != state:
            known[function] = state, function(self), sources  # kept, so that no other tensor gets their ids
        return known[function][1]

    def off_edges(self) -> tuple[Array, Array, Array]:
        """The outages as the CPU kernels take them."""
        return self.cached(_off_edges)

    def impedance(self) -> Tensor:
        """[edges, scenarios or 1, 2] the series resistance and reactance."""
        return self.cached(_impedance)

    def unknowns(self) -> tuple[Tensor, Tensor]:
        """Where the magnitude, and where the angle, is to be found."""
        return self.vm_unknown, self.va_unknown

    def labels(self) -> Voltages:
        return Voltages(self.vm, self.va)

    def arrays(self, *names: str) -> dict[str, Array]:
        """Those of these fields that the batch has."""
        return {name: self[name].detach().cpu().numpy() for name in names if name in self}

    def scenarios(self) -> Scenarios:
        return Scenarios(**self.arrays(*Scenarios.__dataclass_fields__))

    def get_columns(self, fields: Sequence[str]) -> dict[str, Tensor]:
        """Return those of `fields` that the batch has."""
        values = self.to_dict()
        return {name: values[name] for name in fields if name in values}

    def take(self, scenarios: Tensor | slice, fields: Sequence[str] = INPUT_FIELDS) -> GridBatch:
        """Return a batch of these scenarios, by default without labels."""
        columns = self.get_columns(fields)
        return GridBatch.of(
            self.tensors, {name: values[..., scenarios].contiguous() for name, values in columns.items()}
        )

    def split(self, size: int) -> Iterator[GridBatch]:
        return (self.take(slice(first, first + size)) for first in range(0, self.num_scenarios, size))

    def without_outages(self) -> GridBatch:
        """The same injections and impedances on the intact topology. A generator that failed stays out."""
        columns = {name: self[name] for name in ("p", "q", "vm_set", "impedance_factor", "va_set") if name in self}
        columns["role"] = torch.where(self.role == DEAD, self.tensors.intact_role, self.role)
        return GridBatch.of(self.tensors, columns | {"branch_on": torch.ones_like(self.branch_on)})

    def start(self, vm: Tensor, va: Tensor) -> Voltages:
        """A first guess from magnitudes and angles [nodes, 1], with the set-points in place.

        `va_set` [nodes, scenarios] is there if the slacks or their angles differ between scenarios.
        """
        if "va_set" in self:
            is_slack = self.role == SLACK
            turned = va + ((self.va_set - va) * is_slack).sum(0) / is_slack.sum(0)
            va = torch.where(is_slack, self.va_set, turned)
        return Voltages(torch.where(self.vm_held, self.vm_set, vm), va.expand_as(self.p).contiguous())

    def base_start(self) -> Voltages:
        return self.start(self.tensors.base_vm, self.tensors.base_va)

    def flat_start(self) -> Voltages:
        return self.start(torch.ones_like(self.tensors.flat_va), self.tensors.flat_va)


def _off_edges(batch: GridBatch) -> tuple[Array, Array, Array]:
    return off_edges(array(batch.branch_on))


def _impedance(batch: GridBatch) -> Tensor:
    stored = batch.tensors.impedance
    if batch.get("impedance_factor") is None:  # `in` would make compiled code depend on every other field
        return stored
    return (stored * batch.impedance_factor.permute(1, 2, 0).repeat(2, 1, 1)).contiguous()
