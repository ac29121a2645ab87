"""The folder of cached datasets: where it is, what it holds, and how it is cleared.

A dataset is read from disk for as long as it is trained on. So each process *claims* those that it opens, in a folder
whose lock it holds until it ends, and clearing passes over them.
"""

import atexit
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from gridgnn.errors import OutputError
from gridgnn.files import naming_failures, writable_folder

KEY_LENGTH = 20
DESCRIPTION = "dataset.json"
_KEY = re.compile(f"[0-9a-f]{{{KEY_LENGTH}}}")
_OUR_FILE = re.compile(r"dataset\.json|grid\.npz|(train|val|test)\.npy|\.gridgnn-dataset\.json|\.partial-[0-9a-f]+")
_CLAIMS = ".gridgnn-claims"


class CachedDataset(NamedTuple):
    folder: Path
    grid: str  # empty for what a killed run left
    scenarios: int
    megabytes: float
    last_used: datetime
    is_in_use: bool
    has_other_files: bool  # which gridgnn did not put there


def cache_folder() -> Path:
    """Where the home folder is read-only, as in a container, one that lasts as long as this process."""
    if chosen := os.environ.get("GRIDGNN_CACHE"):
        return writable_folder(Path(chosen))
    try:
        return writable_folder(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gridgnn")
    except OutputError, RuntimeError:
        return Path(_temporary_cache().name)


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    with naming_failures("write a dataset to the home or the temporary folder. Set GRIDGNN_CACHE to another"):
        return tempfile.TemporaryDirectory(prefix="gridgnn-")


@contextmanager
def claiming(key: str) -> Iterator[Path]:
    """The folder of this dataset, to open or to write. No other process does either meanwhile."""
    folder = cache_folder() / key
    with _lock_of(folder):
        (writable_folder(_own_claims(folder.parent.absolute(), os.getpid())) / key).touch()
        yield folder
        with suppress(PermissionError):  # another user's
            os.utime(folder)


def claim_if_cached(folder: Path) -> None:
    """For a dataset that is opened by its path."""
    folder = folder.resolve()
    if _KEY.fullmatch(folder.name) and folder.is_dir() and folder.parent == cache_folder().resolve():
        with claiming(folder.name):
            pass


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


@cache
def _own_claims(root: Path, process: int) -> Path:
    folder = root / f"{_CLAIMS}-{uuid.uuid4().hex}"
    lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire()

    @atexit.register
    def give_up() -> None:
        if os.getpid() == process:  # and not a fork of it
            lock.release()
            _remove(folder)

    return folder


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _claimed_keys(root: Path) -> set[str]:
    """Of living processes. The claims of dead ones go."""
    keys: set[str] = set()
    for claims in [path for path in root.glob(f"{_CLAIMS}-*") if path.is_dir()]:
        try:
            _lock_of(claims).acquire(timeout=0).lock.release()
        except Timeout, PermissionError:
            keys.update(path.name for path in claims.glob("*"))
        else:
            _remove(claims)
    return keys


def cached_datasets() -> list[CachedDataset]:
    """The most recently used first."""
    root = cache_folder()
    claimed = _claimed_keys(root)
    datasets = []
    for folder in root.iterdir():
        with suppress(FileNotFoundError, PermissionError):  # it has just gone, or is another user's
            if _is_ours(folder):
                datasets.append(_described(folder, folder.name in claimed))
    return sorted(datasets, key=lambda dataset: dataset.last_used, reverse=True)


def _is_ours(folder: Path) -> bool:
    if not _KEY.fullmatch(folder.name) or not folder.is_dir() or folder.is_symlink():
        return False
    return (folder / DESCRIPTION).is_file() or not _has_other_files(folder)


def _has_other_files(folder: Path) -> bool:
    return not all(_OUR_FILE.fullmatch(path.name) for path in folder.iterdir())


def _described(folder: Path, is_in_use: bool) -> CachedDataset:
    grid, scenarios = "", 0
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        description = json.loads((folder / DESCRIPTION).read_bytes())
        scenarios = sum(counts["kept"] for counts in description["counts"].values())
        grid = description["grid"]
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    last_used = datetime.fromtimestamp(folder.stat().st_mtime)
    return CachedDataset(folder, grid, scenarios, size / 1e6, last_used, is_in_use, _has_other_files(folder))


def clear_cache(unused_for: timedelta = timedelta()) -> list[CachedDataset]:
    """Removes the user's datasets that are not in use, and were last opened at least so long ago. Returns those."""
    removed = []
    for dataset in cached_datasets():
        is_recent = unused_for and datetime.now() - dataset.last_used < unused_for
        if is_recent or dataset.has_other_files:
            continue
        with suppress(Timeout, FileNotFoundError, PermissionError), _lock_of(dataset.folder).acquire(timeout=0):
            if dataset.folder.name not in _claimed_keys(dataset.folder.parent):
                shutil.rmtree(dataset.folder)
                removed.append(dataset)
    return removed
