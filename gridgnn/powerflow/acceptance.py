"""When an answer is accepted. Every threshold stands here.

An answer passes on its mismatch and on its error. The error is measured, as the correction that one more
substitution would make. While each correction is at most CONTRACTION of the one before, those that would follow
add up to a quarter of it; SAFETY covers that, and voltages above 1 p.u.
"""

import numpy as np

from gridgnn.caching import derived
from gridgnn.grid import Grid

VOLTAGE_ERROR_PU = 1e-5  # of the complex voltage, at any node
LOADING_ERROR_PERCENT = 0.05
CONTRACTION = 0.2  # at voltage collapse itself the ratio is 0.25, and the sum above does not hold
SAFETY = 2.0

# A value closer to a limit than its error is solved further, until the error is this small, or stops falling.
EXACT_PU = 1e-11
MOST_DOUBTS = 10

# On the low-voltage branch, the Jacobian's determinant has changed its sign. Negative reactances can do that too,
# so on a grid that has them, an answer is refused only if it also shows one of these.
SUSPECT_VM_PU = 0.75
SUSPECT_ANGLE = np.pi / 2


@derived
def default_tolerance_mva(grid: Grid) -> float:
    return max(min(0.1, 2.5e-5 * grid.load_mw), 2 * rounding_floor_mva(grid))


@derived
def rounding_floor_mva(grid: Grid) -> float:
    """The mismatch that float64's rounding can leave at the stiffest branch."""
    return float(50 * np.finfo(float).eps * np.abs(grid.branches.own_admittance).max() * grid.base_mva)


def finest_tolerance_mva(grid: Grid) -> float:
    """For labels and the base case: well below any use."""
    return max(min(1e-7, 1e-9 * grid.load_mw), rounding_floor_mva(grid))
