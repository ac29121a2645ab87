"""Compiles a model's CPU kernels in a subprocess, while `fit` compiles the solver and generates its data."""

import gc
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from numba.core import event

from gridgnn.cores import available_cores
from gridgnn.models import load_model
from gridgnn.models.inputs import make_batch
from gridgnn.powerflow import plain
from gridgnn.powerflow.tiling import solve_tasks
from gridgnn.training import MODULES


class _SolverCompilationListener(event.Listener):
    """Starts `command` when numba begins to compile the solver, which it does only on a cache miss."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.process: subprocess.Popen[bytes] | None = None

    def on_start(self, compilation: event.Event) -> None:
        if compilation.data["dispatcher"] is not solve_tasks or self.process is not None:
            return
        has_cache = solve_tasks.stats.cache_path is not None  # type: ignore[attr-defined]
        if available_cores() == 1 or not has_cache:
            return
        with suppress(OSError):  # this process then compiles every kernel itself
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )

    def on_end(self, compilation: event.Event) -> None:
        """Leave the subprocess running."""


@contextmanager
def precompile_in_background(model_name: str) -> Iterator[None]:
    """If the block compiles the solver, compile the kernels of `MODULES[model_name]` in a subprocess meanwhile.

    numba does not lock its cache, so the block must not call a model, and the subprocess is killed at its end.
    Kernels that are finished by then are in the cache. This process compiles the others on first use.
    """
    listener = _SolverCompilationListener([sys.executable, "-m", __name__, model_name])
    try:
        with event.install_listener("numba:compile", listener):
            yield
    finally:
        if listener.process is not None:
            listener.process.kill()
            listener.process.communicate()


def compile_kernels(model_name: str) -> None:
    """Run a training step, a prediction and the report's baselines on a small unlabelled batch."""
    batch = make_batch("case14", "n-1-branches")
    del batch.impedance_factor
    batch.vm, batch.va = batch.flat_start()  # any values serve as labels
    module = MODULES[model_name]()  # type: ignore[call-arg]
    module.training_loss(batch).backward()
    with torch.no_grad():
        module.eval()(batch)
        for name in ("newton-1", "dc", "fast-decoupled"):
            load_model(name)(batch)


def _exit_with_parent() -> None:
    """Block until standard input closes, which it does even if the parent process is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()
    torch.set_num_threads(1)
    plain.stored_solution = lambda grid: grid.nodes.stored_voltage  # solving the base case would compile the solver
    compile_kernels(sys.argv[1])
