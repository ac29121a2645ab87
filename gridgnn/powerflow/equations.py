"""The AC equations in lanes, in float64."""

import math

import numpy as np

from gridgnn.compiled import inlined
from gridgnn.grid.topology import PQ, PV
from gridgnn.lanes import Lanes, as_lanes, double, larger, like, where
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.tile import Tile

# Their series up to a quarter of π, from the highest power. The C library's do not take lanes.
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(8)))
_COSINE = tuple((-1) ** k / math.factorial(2 * k + 2) for k in reversed(range(8)))  # of (1 − cos x) / x²


@inlined
def admittance(pattern: Pattern, tile: Tile, index: int) -> tuple[Lanes, Lanes]:
    """Its real and imaginary part in each lane."""
    slot = tile.slot[index]
    if slot < 0:
        value = pattern.admittances[index]
        return double(value.real), double(value.imag)
    changed = as_lanes(tile.changed)
    return changed[slot, 0], changed[slot, 1]


@inlined
def _series(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    total = double(coefficients[0])
    for power in range(1, len(coefficients)):
        total = total * x + coefficients[power]
    return total


@inlined
def wrapped(angle: Lanes) -> Lanes:
    return angle - 2 * np.pi * np.rint(angle * (0.5 / np.pi))


@inlined
def _rectangular(tile: Tile) -> None:
    vm, va, voltage = as_lanes(tile.state.vm), as_lanes(tile.state.va), as_lanes(tile.voltage)
    for node in range(len(vm)):
        quarter = 0.25 * wrapped(va[node])
        square = quarter * quarter
        sine = quarter * _series(_SINE, square)
        cosine = 1 - square * _series(_COSINE, square)
        half_sine = 2 * sine * cosine
        half_cosine = 1 - 2 * sine * sine
        twice = 2 * vm[node] * half_sine
        voltage[node, 0] = vm[node] - twice * half_sine
        voltage[node, 1] = twice * half_cosine


@inlined
def mismatch(pattern: Pattern, tile: Tile) -> Lanes:
    """Returns the largest |ΔP + jΔQ| of the equations, or NaN. Fills the residual, and the step with a copy of it."""
    _rectangular(tile)
    voltage, wanted, residual = as_lanes(tile.voltage), as_lanes(tile.wanted), as_lanes(tile.residual)
    role, step = as_lanes(tile.role), as_lanes(tile.step)
    largest = total = like(role, 0.0)
    for node in range(len(voltage)):
        real = imag = double(0.0)  # of the current
        for index in range(pattern.nodes[node].first_admittance, pattern.nodes[node + 1].first_admittance):
            g, b = admittance(pattern, tile, index)
            other = pattern.column[index]
            real = real + g * voltage[other, 0] - b * voltage[other, 1]
            imag = imag + g * voltage[other, 1] + b * voltage[other, 0]
        p = wanted[node, 0] - voltage[node, 0] * real - voltage[node, 1] * imag
        q = wanted[node, 1] - voltage[node, 1] * real + voltage[node, 0] * imag
        residual[node, 0] = p
        residual[node, 1] = q
        is_load = role[node] == PQ
        step[node, 0] = like(step, p)
        step[node, 1] = like(step, q)
        p_error = where(is_load | (role[node] == PV), like(role, p), 0.0)
        q_error = where(is_load, like(role, q), 0.0)
        square = p_error * p_error + q_error * q_error
        largest = larger(largest, square)
        total += square
    return double(np.sqrt(largest + 0 * total))
