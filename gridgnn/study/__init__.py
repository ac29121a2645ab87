"""Verified power flows for a user's own contingencies and profiles."""

from gridgnn.study.in_memory import Result, solve
from gridgnn.study.screening.streaming import Screening, screen

__all__ = ["Result", "Screening", "screen", "solve"]
