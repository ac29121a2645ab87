"""Compiles one form of the solver, which each test process would otherwise compile for itself."""

import gc
import sys

import numpy as np

import gridgnn
from gridgnn.powerflow import plain

if __name__ == "__main__":
    gc.disable()
    plain.precision_of = lambda _: getattr(np, sys.argv[1])
    gridgnn.solve("case14", "n-1")
