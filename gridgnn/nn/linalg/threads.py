"""Kernels side by side, in as many threads as torch has."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import torch

_VALUES_PER_THREAD = 25_000  # fewer take less time than waking a thread
_reserved_thread_count: int | None = None


@contextmanager
def reserve_threads_for_kernels() -> Iterator[None]:
    """Run torch's operations in one thread, and give its threads to the kernels alone.

    After a parallel operation, torch's threads spin for about 10 ms on the cores that the next kernel needs.
    """
    global _reserved_thread_count
    thread_count = torch.get_num_threads()
    if thread_count == 1 or threading.current_thread() is not threading.main_thread():  # the setting is process-wide
        yield
        return
    try:
        _reserved_thread_count = thread_count
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(thread_count)
        _reserved_thread_count = None


def shares_of(count: int, values: int) -> list[tuple[int, int]]:
    """Ranges of `count` pieces of work on so many values in all: one for each thread that has enough to do."""
    threads = max(min(_reserved_thread_count or torch.get_num_threads(), values // _VALUES_PER_THREAD, count), 1)
    return list(pairwise(count * number // threads for number in range(threads + 1)))


def side_by_side(jobs: list[Callable[[], None]]) -> None:
    """What no other thread has begun is done here: torch's own threads keep their cores busy for a while after work."""
    others = {_pool(os.getpid()).submit(job): job for job in jobs[1:]}
    jobs[0]()
    for future, job in others.items():
        if future.cancel():
            job()
        else:
            future.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as a fork inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count())
