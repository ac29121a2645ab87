"""The AC equations as CPU kernels. Every inner loop runs over scenarios, which the compiler vectorises.

They multiply by the intact admittance matrix, and then take out the currents of the few branches that are off.
Scenarios with impedances of their own also add the currents of their differences.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import kernel
from gridgnn.grid.topology import PQ, PV

_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8))
_TILE = 192  # scenarios whose voltages stay in the cache together

Phasors = tuple[Array, Array]  # the real and the imaginary parts, each [nodes, a tile's scenarios]


class Admittances(NamedTuple):
    """A matrix in compressed rows, and the branch ends that it is the sum of."""

    starts: Array  # [nodes + 1]
    column: Array
    value: Array  # complex
    edge_index: Array  # [2, edges]
    own: Array  # [edges] complex
    mutual: Array
    changes: Array  # [edges or 0, own or mutual, real or imaginary, scenarios] what each scenario adds to those

    def take(self, scenarios: slice) -> Admittances:
        return self._replace(changes=np.ascontiguousarray(self.changes[..., scenarios]))


NO_CHANGES = np.zeros((0, 2, 2, 0))


@kernel
def off_edges(on: Array) -> tuple[Array, Array, Array]:
    """The (edge, scenario) pairs that are off, by tile: each tile's start, the edges and the scenarios."""
    branches, scenarios = on.shape
    count = 0
    for branch in range(branches):
        for s in range(scenarios):
            count += on[branch, s] == 0
    starts = np.zeros(-(-scenarios // _TILE) + 1, np.int64)
    edge = np.empty(2 * count, np.int64)
    scenario = np.empty(2 * count, np.int64)
    found = 0
    for tile in range(len(starts) - 1):
        for branch in range(branches):
            for first in range(tile * _TILE, min((tile + 1) * _TILE, scenarios), 32):
                part = on[branch, first : first + 32]
                all_on = np.uint8(1)
                for s in range(len(part)):
                    all_on = np.uint8(all_on & part[s])
                for s in range(0 if all_on else len(part)):
                    if not part[s]:
                        edge[found] = branch
                        edge[found + 1] = branch + branches
                        scenario[found] = scenario[found + 1] = first + s - tile * _TILE
                        found += 2
        starts[tile + 1] = found
    return starts, edge, scenario


@kernel
def _tile_like(vm: Array) -> Phasors:
    shape = len(vm), min(vm.shape[1], _TILE)
    return np.empty(shape), np.empty(shape)


@kernel
def _rectangular(vm: Array, va: Array, first: int, width: int, v: Phasors) -> None:
    """A tile of vm·cos(va) and vm·sin(va), from the sine's series at a quarter of the angle.

    The C library's sine does not vectorise. Three short loops keep the processor busier than one long chain.
    """
    c = _SINE
    for i in range(len(vm)):
        magnitude, angle, real, imag = vm[i, first : first + width], va[i, first : first + width], v[0][i], v[1][i]
        for s in range(width):
            real[s] = angle[s] / 4 - np.pi / 2 * np.rint(angle[s] * (0.5 / np.pi))
        for s in range(width):
            x = real[s] * real[s]
            low, high = c[0] + c[1] * x + (c[2] + c[3] * x) * (x * x), c[4] + c[5] * x + (c[6] + c[7] * x) * (x * x)
            real[s] *= low + high * ((x * x) * (x * x))
        for s in range(width):
            square = real[s] * real[s]
            half_sine = 2 * real[s] * np.sqrt(1 - square)
            half_cosine = 1 - 2 * square
            twice = 2 * magnitude[s] * half_sine
            real[s] = magnitude[s] - twice * half_sine
            imag[s] = twice * half_cosine


@kernel
def _currents(
    y: Admittances, off: tuple[Array, Array, Array], tile: int, width: int, v: Phasors, current: Phasors
) -> None:
    """Y·V for one tile."""
    for i in range(len(v[0])):
        a, last = y.starts[i], y.starts[i + 1]
        j, value = y.column[a], y.value[a]
        for s in range(width):
            total = value * complex(v[0][j, s], v[1][j, s])
            current[0][i, s], current[1][i, s] = total.real, total.imag
        for a in range(y.starts[i] + 1, last, 2):
            b = min(a + 1, last - 1)
            j = y.column[a]
            k = y.column[b]
            one = y.value[a]
            two = y.value[b] if b > a else 0j
            for s in range(width):
                re, im, re2, im2 = v[0][j, s], v[1][j, s], v[0][k, s], v[1][k, s]
                current[0][i, s] = current[0][i, s] + one.real * re - one.imag * im + two.real * re2 - two.imag * im2
                current[1][i, s] = current[1][i, s] + one.real * im + one.imag * re + two.real * im2 + two.imag * re2
    starts, edges, scenarios = off
    for entry in range(starts[tile], starts[tile + 1]):
        edge, s = edges[entry], scenarios[entry]
        j, i = y.edge_index[0, edge], y.edge_index[1, edge]
        absent = _edge_current(y.own[edge], y.mutual[edge], v, i, j, s)
        current[0][i, s] -= absent.real
        current[1][i, s] -= absent.imag
    for edge in range(len(y.changes)):
        _add_changes(y.changes[edge], tile * _TILE, width, v, y.edge_index[1, edge], y.edge_index[0, edge], current)


@kernel
def _add_changes(changes: Array, first: int, width: int, v: Phasors, i: int, j: int, current: Phasors) -> None:
    real, imag = current[0][i], current[1][i]
    for which, node in enumerate((i, j)):
        g, b, e, f = changes[which, 0, first:], changes[which, 1, first:], v[0][node], v[1][node]
        for s in range(width):
            real[s] += g[s] * e[s] - b[s] * f[s]
            imag[s] += g[s] * f[s] + b[s] * e[s]


@kernel
def _edge_current(own: complex, mutual: complex, v: Phasors, i: int, j: int, s: int) -> complex:
    return own * complex(v[0][i, s], v[1][i, s]) + mutual * complex(v[0][j, s], v[1][j, s])


@kernel
def _power(v: Phasors, current: Phasors, i: int, s: int) -> complex:
    return complex(v[0][i, s], v[1][i, s]) * complex(current[0][i, s], -current[1][i, s])


@kernel
def _unknown(role: int, value: complex) -> complex:
    """The parts of a power that the equations fix."""
    return complex(value.real if (role == PQ) | (role == PV) else 0.0, value.imag if role == PQ else 0.0)


@kernel
def mismatch(
    y: Admittances,
    off: tuple[Array, Array, Array],
    role: Array,
    p: Array,
    q: Array,
    vm: Array,
    va: Array,
    per_volt: bool,
    out: Array,
) -> None:
    v, current = _tile_like(vm), _tile_like(vm)
    for tile, first in enumerate(range(0, vm.shape[1], _TILE)):
        last = min(first + _TILE, vm.shape[1])
        _rectangular(vm, va, first, last - first, v)
        _currents(y, off, tile, last - first, v, current)
        for i in range(len(vm)):
            roles, p_i, q_i, vm_i = role[i, first:last], p[i, first:last], q[i, first:last], vm[i, first:last]
            out_p, out_q = out[0, i, first:last], out[1, i, first:last]
            for s in range(last - first):
                scale = 1 / vm_i[s]
                error = _unknown(roles[s], complex(p_i[s], q_i[s]) - _power(v, current, i, s))
                out_p[s] = error.real * scale if per_volt else error.real
                out_q[s] = error.imag * scale if per_volt else error.imag


@kernel
def mismatch_gradients(
    y: Admittances,
    off: tuple[Array, Array, Array],
    role: Array,
    p: Array,
    q: Array,
    vm: Array,
    va: Array,
    per_volt: bool,
    adjoint: Admittances,
    by_p: Array,
    by_q: Array,
) -> tuple[Array, Array]:
    """With G the gradient by the computed power S = V·conj(Y·V), the gradient by V is G·I + Yᴴ·(conj(G)·V)."""
    v, current, back = _tile_like(vm), _tile_like(vm), _tile_like(vm)
    by_vm, by_va = np.empty_like(vm), np.empty_like(vm)
    for tile, first in enumerate(range(0, vm.shape[1], _TILE)):
        width = min(_TILE, vm.shape[1] - first)
        _rectangular(vm, va, first, width, v)
        _currents(y, off, tile, width, v, current)
        for i in range(len(vm)):
            for s in range(width):
                at = i, first + s
                g = _unknown(role[at], complex(by_p[at], by_q[at])).conjugate() * (-1 / vm[at] if per_volt else -1.0)
                own = g * _power(v, current, i, s)
                sent = g * complex(v[0][i, s], v[1][i, s])
                by_vm[at] = (g * complex(p[at], q[at])).real if per_volt else own.real
                by_va[at] = -own.imag
                back[0][i, s], back[1][i, s] = sent.real, sent.imag
        _currents(adjoint, off, tile, width, back, current)
        for i in range(len(vm)):
            for s in range(width):
                at = (i, first + s)
                others = _power(v, current, i, s)
                by_vm[at] = (by_vm[at] + others.real) / vm[at]
                by_va[at] -= others.imag
    return by_vm, by_va


@kernel
def _angle_across(va: Array, i: int, j: int, s: int, shift: float) -> float:
    angle = va[i, s] - va[j, s] - shift
    return angle - 2 * np.pi * np.rint(angle * (0.5 / np.pi))


@kernel
def squared_angles(ends: Array, shift: Array, on: Array, va: Array) -> Array:
    """[branches, scenarios] in float32; zero for a branch that is off."""
    squares = np.empty(on.shape, np.float32)
    for branch in range(len(on)):
        i, j, offset = ends[0, branch], ends[1, branch], shift[branch, 0]
        for s in range(on.shape[1]):
            angle = _angle_across(va, i, j, s, offset)
            squares[branch, s] = angle * angle if on[branch, s] else 0.0
    return squares


@kernel
def branch_weights(weight: Array, constant: Array, slope: Array, squares: Array, least: float, on: Array) -> Array:
    out = np.empty(on.shape, np.float32)
    floor = np.float32(least)
    zero = np.float32(0)
    for branch in range(len(on)):
        w, c, k = weight[branch, 0], constant[branch, 0], slope[branch, 0]
        for s in range(on.shape[1]):
            scale = c + k * squares[branch, s]
            out[branch, s] = w * (floor if scale < floor else scale) if on[branch, s] else zero
    return out


@kernel
def node_grounds(
    constant: Array, slope: Array, q: Array, edge_ground: Array, at: Array, off: tuple[Array, Array, Array]
) -> Array:
    out = np.empty(q.shape, np.float32)
    for i in range(len(q)):
        c, k = constant[i, 0], slope[i, 0]
        for s in range(q.shape[1]):
            out[i, s] = c + k * np.float32(q[i, s])
    starts, edges, scenarios = off
    for tile in range(len(starts) - 1):
        for entry in range(starts[tile], starts[tile + 1]):
            out[at[edges[entry]], tile * _TILE + scenarios[entry]] -= edge_ground[edges[entry], 0]
    return out
