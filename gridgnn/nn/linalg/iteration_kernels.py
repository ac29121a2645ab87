"""Conjugate gradients as CPU kernels, with channels across lanes. Each connected component has its own steps.

The preconditioner is an incomplete Cholesky factor that keeps the matrix's own weights, and so differs from it in the
pivots alone. To that it adds the exact solution among constant vectors, along which a small shift barely holds x.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import inlined, kernel_keyed_on
from gridgnn.lanes import Lanes, as_lanes, count_lanes, double, larger, like, where
from gridgnn.nn.linalg.adjacency import Adjacency

_kernel = kernel_keyed_on("nn/linalg/iteration_kernels.py", "nn/linalg/adjacency.py", "lanes.py")


class System(NamedTuple):
    """One grounded Laplacian, by the rows and entries of an `Adjacency`."""

    weight: Array  # [entries + 1]
    ground: Array  # [rows]
    free: Array  # [rows] 1 or 0
    inverse_pivots: Array  # [rows] zero where a node is held
    inverse_total_ground: Array  # [components] one over 1ᵀ·A·1


class Vectors(NamedTuple):
    """Each [rows, WIDTH]."""

    x: Array
    residual: Array
    direction: Array
    work: Array  # A·direction, and then the preconditioned residual


class _Sums(NamedTuple):
    """Over a component, in float64."""

    squared_residual: Lanes
    energy: Lanes  # the residual times the preconditioned one
    level: Lanes  # the constant that the preconditioner adds


@_kernel
def fill_system(graph: Adjacency, weight: Array, ground: Array, free: Array, system: System) -> None:
    """From one system's weight [edges], ground and free [nodes]. `system` starts as zeros."""
    for edge in range(len(weight)):
        system.weight[graph.edge_entries[0, edge]] += weight[edge]
        system.weight[graph.edge_entries[1, edge]] += weight[edge]
    for row, node in enumerate(graph.order):
        system.ground[row] = ground[node]
        system.free[row] = free[node]
    for component in range(len(system.inverse_total_ground)):
        total_ground = 0.0
        for row in range(graph.component_starts[component], graph.component_starts[component + 1]):
            if system.free[row]:
                system.inverse_pivots[row] = 1 / _pivot(graph, system, row)
                total_ground += _to_ground(graph, system, row)
        system.inverse_total_ground[component] = 1 / total_ground if total_ground else 0.0


@inlined
def _pivot(graph: Adjacency, system: System, row: int) -> float:
    """A sum of positive terms, as in `Factor`, so that rounding cannot turn it negative."""
    pivot = np.float64(system.ground[row])
    for entry in range(graph.starts[row], graph.first_later[row]):
        weight = system.weight[entry]
        pivot += weight * max(1 - weight * system.inverse_pivots[graph.neighbours[entry]], 0.0)
    for entry in range(graph.first_later[row], graph.starts[row + 1]):
        pivot += system.weight[entry]
    return pivot


@inlined
def _to_ground(graph: Adjacency, system: System, row: int) -> float:
    """Its own, and its weights to held nodes."""
    total = np.float64(system.ground[row])
    for entry in range(graph.starts[row], graph.starts[row + 1]):
        total += system.weight[entry] * (1 - system.free[graph.neighbours[entry]])
    return total


@_kernel
def solve_lanes(graph: Adjacency, system: System, vectors: Vectors, tolerance: float, limit: int) -> int:
    """The residual starts as the right-hand side, and the other vectors as zeros.

    Returns the most iterations that a component took, which is `limit` + 1 if those were not enough.
    """
    most = 0
    for component in range(len(system.inverse_total_ground)):
        most = max(most, _solve_component(graph, system, vectors, component, tolerance, limit))
    return most


@inlined
def _solve_component(
    graph: Adjacency, system: System, vectors: Vectors, component: int, tolerance: float, limit: int
) -> int:
    rows = range(graph.component_starts[component], graph.component_starts[component + 1])
    inverse_total_ground = system.inverse_total_ground[component]
    scale = _scale_to_one(system, vectors, rows)
    step = last_energy = goal = double(0.0)
    iterations = 0
    while iterations <= limit:
        sums = _step_and_substitute(graph, system, vectors, rows, step, inverse_total_ground)
        if iterations == 0:
            goal = tolerance * tolerance * sums.squared_residual
        is_going = sums.squared_residual > goal
        if not count_lanes(is_going):
            break
        kept = where(is_going & (last_energy > 0), sums.energy / last_energy, 0.0)
        _turn_direction(graph, system, vectors, rows, sums.level, kept)
        step = where(is_going, sums.energy / _multiply(graph, system, vectors, rows), 0.0)
        last_energy = sums.energy
        iterations += 1
    x = as_lanes(vectors.x)
    for row in rows:
        x[row] *= scale
    return iterations


@inlined
def _scale_to_one(system: System, vectors: Vectors, rows: range) -> Lanes:
    """So that a tiny right-hand side, as gradients are, does not underflow when squared. NaN stays in the scale."""
    residual = as_lanes(vectors.residual)
    largest = total = like(residual, 0.0)
    for row in rows:
        residual[row] *= system.free[row]
        largest = larger(largest, abs(residual[row]))
        total += 0 * residual[row]
    for row in rows:
        residual[row] = where(largest > 0, residual[row] / largest, 0.0)
    return largest + total


@inlined
def _step_and_substitute(
    graph: Adjacency, system: System, vectors: Vectors, rows: range, step: Lanes, inverse_total_ground: float
) -> _Sums:
    """Moves x along the direction, and takes the new residual through the factor's lower half."""
    x, residual = as_lanes(vectors.x), as_lanes(vectors.residual)
    direction, work = as_lanes(vectors.direction), as_lanes(vectors.work)
    step = like(x, step)
    squares = energy = total = double(0.0)
    for row in rows:
        x[row] += step * direction[row]
        residual[row] = gathered = residual[row] - step * work[row]
        squares += gathered * gathered
        total += gathered
        for entry in range(graph.starts[row], graph.first_later[row]):
            gathered += system.weight[entry] * work[graph.neighbours[entry]]
        work[row] = gathered * system.inverse_pivots[row]
        energy += gathered * work[row]
    level = total * inverse_total_ground
    return _Sums(squares, energy + total * level, level)


@inlined
def _turn_direction(graph: Adjacency, system: System, vectors: Vectors, rows: range, level: Lanes, kept: Lanes) -> None:
    """The factor's upper half completes the preconditioned residual, which joins what is `kept` of the direction."""
    direction, work = as_lanes(vectors.direction), as_lanes(vectors.work)
    level, kept = like(work, level), like(work, kept)
    for row in range(np.int64(rows.stop) - 1, np.int64(rows.start) - 1, -1):
        gathered = like(work, 0.0)
        for entry in range(graph.first_later[row], graph.starts[row + 1]):
            gathered += system.weight[entry] * work[graph.neighbours[entry]]
        work[row] += gathered * system.inverse_pivots[row]
        direction[row] = work[row] + system.free[row] * level + kept * direction[row]


@inlined
def _multiply(graph: Adjacency, system: System, vectors: Vectors, rows: range) -> Lanes:
    """work ← A·direction, from differences, in which a small shift is not lost. Returns directionᵀ·A·direction."""
    direction, work = as_lanes(vectors.direction), as_lanes(vectors.work)
    curvature = double(0.0)
    for row in rows:
        own = direction[row]
        image = system.ground[row] * own
        for entry in range(graph.starts[row], graph.starts[row + 1]):
            image += system.weight[entry] * (own - direction[graph.neighbours[entry]])
        work[row] = system.free[row] * image
        curvature += own * image
    return curvature
