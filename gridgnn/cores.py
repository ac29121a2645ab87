"""Work side by side in threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def available_cores() -> int:
    return os.process_cpu_count() or 1


def in_order[Item, Outcome](work: Callable[[Item], Outcome], jobs: Iterable[Item], workers: int) -> Generator[Outcome]:
    """Like `map`, which it is without workers. Few jobs run ahead, so that memory does not grow with their number."""
    if not workers:
        yield from map(work, jobs)
        return
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Outcome]] = deque()
        for job in jobs:
            running.append(pool.submit(work, job))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
