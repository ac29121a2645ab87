"""Where a study's jobs run: in threads, or on any executor."""

import pickle
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

from gridgnn.cores import available_cores, in_order
from gridgnn.errors import SettingError, WorkerError, require
from gridgnn.study.study import Job, Study

_STUDIES_PER_WORKER = 2
_CONNECT_SECONDS = 15
_studies: OrderedDict[str, Study] = OrderedDict()  # in a worker's process, by their tokens
_studies_lock = Lock()


def run_jobs[Outcome](work: Callable[[Study, Job], Outcome], study: Study, jobs: Iterable[Job]) -> Generator[Outcome]:
    """In order. `work` is a module's function, or a `partial` of one, and returns anything but None."""
    options = study.options
    if not options.has_executor:
        yield from in_order(partial(work, study), jobs, study.workers)
        return
    with _executor(options.executor, options.scheduler) as (executor, workers):
        yield from _on_executor(executor, work, study, jobs, ahead=2 * (options.threads or workers))


@contextmanager
def _executor(given: Any, scheduler: str | None) -> Iterator[tuple[Executor, int]]:
    """And how many workers it has, as far as it tells."""
    if isinstance(given, Executor):
        client = getattr(given, "_client", None)
        workers = getattr(given, "_max_workers", None) if client is None else sum(client.nthreads().values())
        yield given, workers or available_cores()
    elif given is not None:
        require(hasattr(given, "get_executor"), f"executor is an Executor or a Dask Client, not {given!r}.")
        yield given.get_executor(pure=False), sum(given.nthreads().values()) or available_cores()
    else:
        with _connected(str(scheduler)) as client, _executor(client, None) as found:
            yield found


def _connected(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise SettingError('A scheduler needs Dask. In a clone of gridgnn, run: pip install ".[dask]"') from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SettingError(f"No Dask scheduler answers at {address}: {error}") from None


def _on_executor[Outcome](
    executor: Executor, work: Callable[[Study, Job], Outcome], study: Study, jobs: Iterable[Job], ahead: int
) -> Iterator[Outcome]:
    """A job goes out without its study. A worker that lacks that says so, and the job goes out again with it."""
    token = uuid.uuid4().hex
    shares_memory = isinstance(executor, ThreadPoolExecutor)
    pickled = b"" if shares_memory else pickle.dumps(study.portable())
    running: deque[tuple[Job, Future[Any]]] = deque()

    def submit(job: Job, content: bytes | None = None) -> tuple[Job, Future[Any]]:
        return job, executor.submit(*(work, study) if shares_memory else (_at_worker, work, token, content), job)

    def next_outcome() -> Outcome:
        while running[0][1].result() is None:
            for place, (job, future) in enumerate(list(running)):
                if future.done() and future.result() is None:
                    running[place] = submit(job, pickled)
        return running.popleft()[1].result()

    try:
        for job in jobs:
            running.append(submit(job))
            if len(running) > ahead:
                yield next_outcome()
        while running:
            yield next_outcome()
    except Exception as error:
        is_dasks = type(error).__module__.startswith("distributed")
        if is_dasks or isinstance(error, BrokenExecutor | CancelledError | ImportError):
            raise WorkerError(f"The workers could not finish the study. Each needs this gridgnn. {error!r}") from error
        raise
    finally:
        for _, future in running:
            future.cancel()


def _at_worker[Outcome](
    work: Callable[[Study, Job], Outcome], token: str, content: bytes | None, job: Job
) -> Outcome | None:
    with _studies_lock:
        if token not in _studies and content is not None:
            _studies[token] = pickle.loads(content)
        if (study := _studies.get(token)) is None:
            return None
        _studies.move_to_end(token)
        while len(_studies) > _STUDIES_PER_WORKER:
            _studies.popitem(last=False)
    return work(study, job)
