"""Clocks, peak memory, and the row that every benchmark reports."""

import ctypes
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

_TURN_SECONDS = 0.4


class Cost(NamedTuple):
    seconds: float
    megabytes: float = float("nan")

    def per(self, count: float) -> Cost:
        return Cost(self.seconds / count, self.megabytes)


class Row(NamedTuple):
    work: str
    threads: int
    ours: Cost
    peer_name: str
    peer: Cost
    target: float | None = None  # the peer's time over ours
    note: str = ""

    def __str__(self) -> str:
        ratio = self.peer.seconds / self.ours.seconds
        target = "" if self.target is None else f"{self.target:.3g}: {'met' if ratio >= self.target else '**missed**'}"
        memory = " / ".join(f"{cost.megabytes:.0f}" if cost.megabytes >= 0 else "–" for cost in (self.ours, self.peer))
        peer = f"{self.peer_name}: {duration(self.peer.seconds)}"
        cells = self.work, self.threads, duration(self.ours.seconds), peer, f"{ratio:.2f}", target, memory, self.note
        return "| " + " | ".join(map(str, cells)) + " |"


HEADER = "| Work | Threads | Ours | Peer | Ratio | Target | Peak MB, ours / peer | Note |\n" + "|---" * 8 + "|"


def duration(seconds: float) -> str:
    size, unit = next((size, unit) for size, unit in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= size)
    return f"{seconds / (size or 1e-6):.3g} {unit}"


def _status_mb(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _first_cost(work: Callable[[], object]) -> Cost:
    """With the peak memory that the call adds, on Linux."""
    if sys.platform != "linux":
        return Cost(_seconds(work))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = _status_mb("VmRSS")
    return Cost(_seconds(work), _status_mb("VmHWM") - before)


def cost_of(work: Callable[[], object], at_least_seconds: float = 1.0) -> Cost:
    """The best of three calls or more; of two, if they are slow."""
    first = _first_cost(work)
    times = [first.seconds]
    while len(times) < (2 if sum(times) > 4 else 3) or sum(times[1:]) < at_least_seconds:
        times.append(_seconds(work))
    return first._replace(seconds=min(times))


def costs_in_turn(works: Sequence[Callable[[], object]], at_least_seconds: float) -> list[Cost]:
    """The best time of each. They take turns, so that a slow spell of the machine does not hit one alone."""
    costs = [_first_cost(work) for work in works]
    started = time.perf_counter()
    while True:
        for place, work in enumerate(works):
            times = [_seconds(work)]
            while sum(times) < _TURN_SECONDS:
                times.append(_seconds(work))
            costs[place] = costs[place]._replace(seconds=min(costs[place].seconds, *times))
        if time.perf_counter() - started >= at_least_seconds:
            return costs


# A child's peak starts at its parent's size, so a small process in between starts it and reads the peak.
_LAUNCHER = (
    "import resource, subprocess, sys, time; started = time.perf_counter();"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)"
)


def process_cost(*arguments: object, threads: int, **variables: str) -> Cost:
    """Of a whole Python process, in an empty folder and with an empty dataset cache."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "GRIDGNN_CACHE": folder} | variables
        command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return Cost(*map(float, done.stdout.split()))


def export_commit(commit: str, directory: Path) -> Path:
    """Write the files of `commit` into `directory`, and return that."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return directory


def reference_grid(name: str) -> Path | None:
    """A public grid file, if GRIDGNN_REFERENCE_DATA has it."""
    path = Path(os.environ.get("GRIDGNN_REFERENCE_DATA", "")).resolve() / "grids" / name
    if not path.is_file():
        print(f"Skipping {name}: it is not under $GRIDGNN_REFERENCE_DATA/grids.", file=sys.stderr)
    return path if path.is_file() else None
