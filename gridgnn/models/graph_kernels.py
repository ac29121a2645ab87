"""`graphs.py`'s fields in one pass, as a CPU kernel."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import inlined, kernel
from gridgnn.grid.topology import DEAD, PQ, PV, SLACK

GAIN = 10.0  # brings typical powers and magnitudes near one


class Fields(NamedTuple):
    """Arrays inside the kernel, and tensors outside."""

    x: Any
    edge_index: Any
    edge_attr: Any
    start: Any
    unknown: Any
    n_id: Any
    power: Any
    ybus_index: Any
    ybus: Any
    batch: Any
    node_starts: Any  # [scenarios + 1]
    edge_starts: Any

    def of_each_graph(self) -> dict[str, Any]:
        return dict(zip(self._fields[: self._fields.index("batch")], self, strict=False))


class Constants(NamedTuple):
    """Rows by edge are real, and indices unsigned, so that the loops over them vectorise.

    With a series admittance y, an edge's mutual admittance is turn·y, and its own is share·y + charging.
    """

    edge_index: Array
    admittance: Array  # [4, edges] in the order of `edge_attr`, in p.u.
    impedance: Array  # [2, edges] real and imaginary parts, as the next two
    turn: Array
    charging: Array
    share: Array
    shunt: Array  # [nodes, 2]
    typical: float  # the geometric mean of the branches' admittances
    base_mva: float


class _Work(NamedTuple):
    """One scenario's, and then two of the fields as flat arrays."""

    place: Array  # each node's row in the batch
    admittance: Array
    series: Array  # [2, edges]
    diagonal: Array  # [nodes, 2]
    edge_attr: Array
    ybus: Array


@kernel
def fields(
    constants: tuple[Any, ...], role: Array, p: Array, q: Array, vm_set: Array, va: Array, on: Array, factor: Any
) -> tuple[Array, ...]:
    """`va` is the flat start's, [nodes, scenarios or 1], and `factor` is `impedance_factor` or None.

    numba takes and returns plain tuples faster than named ones.
    """
    grid = Constants(*constants)
    out = _new_fields(_starts(role), 2 * _starts(on))
    work = _Work(
        place=np.zeros(len(role), np.int64),
        admittance=grid.admittance.copy(),
        series=np.empty_like(grid.impedance),
        diagonal=np.empty_like(grid.shunt),
        edge_attr=out.edge_attr.ravel(),
        ybus=out.ybus.ravel(),
    )
    for s in range(role.shape[1]):
        _fill_nodes(grid, role[:, s], p[:, s], q[:, s], vm_set[:, s], va[:, min(s, va.shape[1] - 1)], s, work, out)
        if factor is not None:
            _fill_series(grid, factor[:, :, s], work.series)
            _fill_admittances(grid, work.series, work.admittance)
        row = out.edge_starts[s]
        first = 0
        to_ends = (out.edge_starts[s + 1] - row) // 2
        for last in range(len(on) + 1):
            if last == len(on) or not on[last, s]:
                for end in range(2):
                    _fill_edges(grid, first + end * len(on), last + end * len(on), row + end * to_ends, s, work, out)
                row += last - first
                first = last + 1
        _fill_diagonal(grid, s, work.diagonal, out)
    return out[:]


@kernel
def _starts(is_active: Array) -> Array:
    counts = np.zeros(is_active.shape[1] + 1, np.int64)
    for row in is_active:
        for s in range(len(row)):
            counts[s + 1] += row[s] != 0
    return counts.cumsum()


@kernel
def _new_fields(node_starts: Array, edge_starts: Array) -> Fields:
    nodes, edges = node_starts[-1], edge_starts[-1]
    return Fields(
        x=np.empty((nodes, 9), np.float32),
        edge_index=np.empty((2, edges), np.int64),
        edge_attr=np.empty((edges, 4), np.float32),
        start=np.empty((nodes, 2), np.float32),
        unknown=np.empty((nodes, 2), np.bool_),
        n_id=np.empty(nodes, np.int64),
        power=np.empty((nodes, 2)),
        ybus_index=np.empty((2, edges + nodes), np.int64),
        ybus=np.empty((edges + nodes, 2)),
        batch=np.empty(nodes, np.int64),
        node_starts=node_starts,
        edge_starts=edge_starts,
    )


@inlined
def _fill_nodes(
    grid: Constants, role: Array, p: Array, q: Array, vm_set: Array, va: Array, s: int, work: _Work, out: Fields
) -> None:
    row = np.uint64(out.node_starts[s])
    scale = GAIN / grid.typical
    x = out.x
    for node in range(len(role)):
        if role[node] == DEAD:
            continue
        is_load, is_slack = role[node] == PQ, role[node] == SLACK
        given_p = 0.0 if is_slack else p[node]
        given_q = q[node] if is_load else 0.0
        vm = 1.0 if is_load else vm_set[node]
        angle = va[node]
        x[row, 0] = is_load
        x[row, 1] = role[node] == PV
        x[row, 2] = is_slack
        x[row, 3], x[row, 4] = scale * given_p, scale * given_q
        x[row, 5] = GAIN * (vm - 1)
        x[row, 6] = angle
        x[row, 7], x[row, 8] = scale * grid.shunt[node, 0], scale * grid.shunt[node, 1]
        out.start[row, 0], out.start[row, 1] = vm, angle
        out.unknown[row, 0] = is_load
        out.unknown[row, 1] = not is_slack
        out.power[row, 0], out.power[row, 1] = grid.base_mva * given_p, grid.base_mva * given_q
        out.n_id[row] = node
        out.batch[row] = s
        work.place[node] = row
        work.diagonal[node, 0], work.diagonal[node, 1] = grid.shunt[node, 0], grid.shunt[node, 1]
        row += np.uint64(1)


@inlined
def _fill_series(grid: Constants, factor: Array, series: Array) -> None:
    branches = factor.shape[1]
    for part in range(2):
        from_ends, to_ends = series[part, :branches], series[part, branches:]
        for branch in range(branches):
            from_ends[branch] = to_ends[branch] = factor[part, branch]
    g, b, stored_r, stored_x = series[0], series[1], grid.impedance[0], grid.impedance[1]
    for edge in range(len(g)):
        r, x = stored_r[edge] * g[edge], stored_x[edge] * b[edge]
        inverse_square = 1 / (r * r + x * x)
        g[edge] = r * inverse_square
        b[edge] = -x * inverse_square


@inlined
def _fill_admittances(grid: Constants, series: Array, out: Array) -> None:
    g, b, cosine, sine = series[0], series[1], grid.turn[0], grid.turn[1]
    for edge in range(len(g)):
        out[0, edge] = g[edge] * cosine[edge] - b[edge] * sine[edge]
        out[1, edge] = g[edge] * sine[edge] + b[edge] * cosine[edge]
    for part in range(2):
        for edge in range(len(g)):
            out[2 + part, edge] = grid.share[edge] * series[part, edge] + grid.charging[part, edge]


@inlined
def _fill_edges(grid: Constants, first: int, last: int, row: int, s: int, work: _Work, out: Fields) -> None:
    """The edges between two outages, from this row on."""
    entry = row + out.node_starts[s]
    y = work.admittance
    scale = 1 / grid.typical
    for end in range(2):
        nodes = grid.edge_index[end, first:last]
        rows, places = out.edge_index[end, row:], out.ybus_index[1 - end, entry:]
        for i in range(len(nodes)):
            rows[i] = work.place[nodes[i]]
        for i in range(len(nodes)):
            places[i] = rows[i]
    g_mutual, b_mutual, g_own, b_own = y[0, first:last], y[1, first:last], y[2, first:last], y[3, first:last]
    edge_attr, ybus, at = work.edge_attr[4 * row :], work.ybus[2 * entry :], grid.edge_index[1, first:last]
    for i in range(len(at)):
        edge_attr[4 * i], edge_attr[4 * i + 1] = scale * g_mutual[i], scale * b_mutual[i]
        edge_attr[4 * i + 2], edge_attr[4 * i + 3] = scale * g_own[i], scale * b_own[i]
    for i in range(len(at)):
        ybus[2 * i], ybus[2 * i + 1] = grid.base_mva * g_mutual[i], grid.base_mva * b_mutual[i]
    for i in range(len(at)):
        work.diagonal[at[i], 0] += g_own[i]
        work.diagonal[at[i], 1] += b_own[i]


@inlined
def _fill_diagonal(grid: Constants, s: int, diagonal: Array, out: Fields) -> None:
    for row in range(np.uint64(out.node_starts[s]), np.uint64(out.node_starts[s + 1])):
        entry = row + np.uint64(out.edge_starts[s + 1])
        node = np.uint64(out.n_id[row])
        out.ybus_index[0, entry] = out.ybus_index[1, entry] = row
        out.ybus[entry, 0], out.ybus[entry, 1] = grid.base_mva * diagonal[node, 0], grid.base_mva * diagonal[node, 1]
