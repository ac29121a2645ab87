"""The Jacobian's LU factors in lanes, in 2 × 2 blocks with fixed pivots.

A block is (∂P/∂θ, ∂P/∂ln V, ∂Q/∂θ, ∂Q/∂ln V). A node's role acts only in the inverse of its pivot, so slacks,
dead nodes and generators at their limits are masks. Each block is summed in registers, and stored once.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from gridgnn.compiled import inlined
from gridgnn.grid.topology import PQ, PV, SLACK
from gridgnn.lanes import Lanes, Mask, as_lanes, count_lanes, double, larger, like, no_lane, where
from gridgnn.powerflow.equations import admittance
from gridgnn.powerflow.pattern import Pattern
from gridgnn.powerflow.tile import GAIN, Tile

type JacobianBlock = tuple[Lanes, Lanes, Lanes, Lanes]

_FRAGILE = 1e-5  # of a node's stiffness: a smaller pivot has lost most of float32's digits
_LEAST_PIVOT = 1e-8  # where reactances cancel exactly, this stands in for pivoting


class Pivots(NamedTuple):
    """What a factor's pivots tell of each lane, beside those of the base case."""

    any_turned: Mask  # negative, which is rare on the high-voltage branch
    is_reversed: Mask  # so is their product, the determinant: the voltages lie beyond a collapse
    is_fragile: Mask


@inlined
def _get(blocks: Array, index: int) -> JacobianBlock:
    return blocks[index, 0], blocks[index, 1], blocks[index, 2], blocks[index, 3]


@inlined
def _put(blocks: Array, index: int, block: JacobianBlock) -> None:
    blocks[index, 0], blocks[index, 1], blocks[index, 2], blocks[index, 3] = block


@inlined
def _times(a: JacobianBlock, b: JacobianBlock) -> JacobianBlock:
    return a[0] * b[0] + a[1] * b[2], a[0] * b[1] + a[1] * b[3], a[2] * b[0] + a[3] * b[2], a[2] * b[1] + a[3] * b[3]


@inlined
def _less_product(total: JacobianBlock, a: JacobianBlock, b: JacobianBlock) -> JacobianBlock:
    return (
        total[0] - a[0] * b[0] - a[1] * b[2],
        total[1] - a[0] * b[1] - a[1] * b[3],
        total[2] - a[2] * b[0] - a[3] * b[2],
        total[3] - a[2] * b[1] - a[3] * b[3],
    )


@inlined
def coupling(pattern: Pattern, tile: Tile, index: int, node: int, other: int) -> tuple[Lanes, Lanes]:
    """V·conj(Y·V′), the part of a node's P and Q that is due to one admittance."""
    voltage, blocks = as_lanes(tile.voltage), as_lanes(tile.blocks)
    g, b = admittance(pattern, tile, index)
    g, b = like(blocks, g), like(blocks, b)
    e, f = like(blocks, voltage[other, 0]), like(blocks, voltage[other, 1])
    real = g * e - b * f
    imag = g * f + b * e
    e, f = like(blocks, voltage[node, 0]), like(blocks, voltage[node, 1])
    return e * real + f * imag, f * real - e * imag


@inlined
def _beside_diagonal(pattern: Pattern, tile: Tile, index: int, node: int, other: int) -> JacobianBlock:
    if index == len(pattern.column):
        zero = like(as_lanes(tile.blocks), 0.0)
        return zero, zero, zero, zero
    p, q = coupling(pattern, tile, index, node, other)
    return q, p, -p, q


@inlined
def _on_diagonal(pattern: Pattern, tile: Tile, node: int) -> JacobianBlock:
    wanted, residual, blocks = as_lanes(tile.wanted), as_lanes(tile.residual), as_lanes(tile.blocks)
    own_p, own_q = coupling(pattern, tile, pattern.nodes[node].first_admittance, node, node)
    p = like(blocks, wanted[node, 0] - residual[node, 0])
    q = like(blocks, wanted[node, 1] - residual[node, 1])
    return own_q - q, own_p + p, p - own_p, own_q + q


@inlined
def _inverse(
    pivot: JacobianBlock, role: Lanes, keeps_magnitude: Mask, stiffness: float
) -> tuple[JacobianBlock, Mask, Mask]:
    """On the node's unknowns, and zero on the rest. Also whether the pivot is negative, and whether it is fragile."""
    a, b, c, d = pivot
    is_free = (role == PQ) | (role == PV)
    is_load = (role == PQ) & ~keeps_magnitude
    scale = where(is_load, 0 * a + stiffness * stiffness, stiffness)
    determinant = where(is_load, a * d - b * c, a)
    is_fragile = is_free & (abs(determinant) < where(is_load, _FRAGILE * scale, scale) * _FRAGILE)
    if count_lanes(is_fragile):
        nudge = where(is_fragile, 0 * a + _LEAST_PIVOT * stiffness, 0.0)
        a, d = a + nudge, d + nudge
        determinant = where(is_fragile, where(is_load, a * d - b * c, a), determinant)
    reciprocal = where(is_free, 1 / determinant, 0.0)
    of_load = where(is_load, reciprocal, 0.0)
    inverse = where(is_load, d * reciprocal, reciprocal), -b * of_load, -c * of_load, a * of_load
    return inverse, reciprocal < 0, is_fragile


@inlined
def _as_regulator(pattern: Pattern, tile: Tile, node: int, pivot: JacobianBlock) -> tuple[JacobianBlock, Lanes, Mask]:
    """Its magnitude is unknown, as a load's. Returns the pivot, that role, and where its angle is given even so."""
    blocks = as_lanes(tile.blocks)
    role = as_lanes(tile.role)[node]
    gain = like(blocks, as_lanes(tile.regulators)[pattern.nodes[node].regulator, GAIN])
    keeps_angle = (gain > 0) & (role == SLACK)
    a, b, c, d = pivot
    a = where(keeps_angle, pattern.nodes[node].stiffness, a)
    d = d + gain if pattern.nodes[node].holds_itself else d
    return (a, where(keeps_angle, 0.0, b), where(keeps_angle, 0.0, c), d), where(gain > 0, PQ, role), keeps_angle


@inlined
def _add_links(pattern: Pattern, tile: Tile, node: int, inverse: JacobianBlock) -> None:
    """A regulator's reactive power depends on the voltage that it holds, by its gain."""
    blocks = as_lanes(tile.blocks)
    upper = np.uint64(len(tile.role))
    lower = upper + np.uint64(len(pattern.earlier))
    for place in range(pattern.nodes[node].first_link, pattern.nodes[node + 1].first_link):
        link = pattern.links[place]
        gain = like(blocks, as_lanes(tile.regulators)[link.regulator, GAIN])
        if link.is_upper:
            blocks[upper + link.entry, 3] += gain
        else:
            blocks[lower + link.entry, 2] += gain * inverse[2]
            blocks[lower + link.entry, 3] += gain * inverse[3]


@inlined
def factor(pattern: Pattern, tile: Tile, angles_only: Mask) -> Pivots:
    """At the voltages of the last mismatch."""
    blocks = as_lanes(tile.blocks)
    role = as_lanes(tile.role)
    nodes = pattern.nodes
    entries = pattern.entries
    upper = np.uint64(len(role))
    lower = upper + np.uint64(len(pattern.earlier))
    any_turned = is_reversed = is_fragile = no_lane()
    for node in range(len(role)):
        pivot = _on_diagonal(pattern, tile, node)
        for place in range(nodes[node].first_earlier, nodes[node + 1].first_earlier):
            entry = pattern.earlier[place]
            pivot = _less_product(pivot, _get(blocks, lower + entry), _get(blocks, upper + entry))
        keeps_magnitude = no_lane() if nodes[node].is_resistive else angles_only  # there, it is what moves power
        own_role = role[node]
        keeps_angle = no_lane()
        if len(tile.regulators) and nodes[node].regulator >= 0:
            pivot, own_role, keeps_angle = _as_regulator(pattern, tile, node, pivot)
        inverse, is_negative, is_small = _inverse(pivot, own_role, keeps_magnitude, nodes[node].stiffness)
        inverse = where(keeps_angle, 0.0, inverse[0]), inverse[1], inverse[2], inverse[3]
        _put(blocks, node, inverse)
        is_fragile |= is_small
        is_reversed ^= ~is_negative if nodes[node].may_turn else is_negative
        if not nodes[node].may_turn:
            any_turned |= is_negative
        for entry in range(nodes[node].first_entry, nodes[node + 1].first_entry):
            later = entries[entry].later
            right = _beside_diagonal(pattern, tile, entries[entry].upper_admittance, node, later)
            below = _beside_diagonal(pattern, tile, entries[entry].lower_admittance, later, node)
            for update in range(entries[entry].first_update, entries[entry + 1].first_update):
                to_node, to_later = pattern.updates[update, 0], pattern.updates[update, 1]
                right = _less_product(right, _get(blocks, lower + to_node), _get(blocks, upper + to_later))
                below = _less_product(below, _get(blocks, lower + to_later), _get(blocks, upper + to_node))
            _put(blocks, upper + np.uint64(entry), right)
            _put(blocks, lower + np.uint64(entry), _times(below, inverse))
        if len(tile.regulators):
            _add_links(pattern, tile, node, inverse)
    return Pivots(any_turned, any_turned & is_reversed, is_fragile)


@inlined
def substitute(pattern: Pattern, tile: Tile, x: Array) -> None:
    """Turns the powers x [nodes, 2] into the step that they call for."""
    blocks = as_lanes(tile.blocks)
    nodes = pattern.nodes
    upper = np.uint64(len(x))
    lower = upper + np.uint64(len(pattern.earlier))
    for node in range(len(x)):
        p, q = x[node, 0], x[node, 1]
        for entry in range(nodes[node].first_entry, nodes[node + 1].first_entry):
            a, b, c, d = _get(blocks, lower + np.uint64(entry))
            later = pattern.entries[entry].later
            x[later, 0] = x[later, 0] - a * p - b * q
            x[later, 1] = x[later, 1] - c * p - d * q
    for node in range(len(x) - 1, -1, -1):
        p, q = x[node, 0], x[node, 1]
        for entry in range(nodes[node].first_entry, nodes[node + 1].first_entry):
            a, b, c, d = _get(blocks, upper + np.uint64(entry))
            later = pattern.entries[entry].later
            p = p - a * x[later, 0] - b * x[later, 1]
            q = q - c * x[later, 0] - d * x[later, 1]
        a, b, c, d = _get(blocks, node)
        x[node, 0] = a * p + b * q
        x[node, 1] = c * p + d * q


@inlined
def step_sizes(step: Array) -> tuple[Lanes, Lanes]:
    """The largest relative change of a complex voltage, which keeps NaN; and of a magnitude."""
    largest = total = of_magnitude = like(step, 0.0)
    for node in range(len(step)):
        magnitude = step[node, 1] * step[node, 1]
        square = step[node, 0] * step[node, 0] + magnitude
        of_magnitude = larger(of_magnitude, magnitude)
        largest = larger(largest, square)
        total += square
    return double(np.sqrt(largest + 0 * total)), double(np.sqrt(of_magnitude))
