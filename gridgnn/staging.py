"""Replacing a result in the user's folder: whole or not at all, and never a file that we did not write.

A result is written into `new` of a locked *stage*. The earlier one then moves into `earlier`, and the new one moves
out, its manifest last. While that manifest is still in the stage, any run can take every move back.
"""

import json
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gridgnn.errors import OutputError
from gridgnn.files import naming_failures, staged_file, writable_folder

_STAGE = re.compile(r"\.partial-[0-9a-f]{8,16}")
_MANIFESTS = ".gridgnn-*.json"
_STAMPED_BYTES = 4_000_000


@contextmanager
def staged_result(folder: Path, name: str, patterns: Sequence[str], mends: bool = False) -> Iterator[Path]:
    """An empty folder, whose files replace the earlier result of this name once the block has ended well.

    `patterns` cover every file that such a result can have. The first is its main file, which leaves first and
    arrives last, so that it never stands beside part of a result. A file that has changed since we wrote it is the
    user's, unless the new result `mends` a damaged one.
    """
    with naming_failures(f"write to the folder {folder}"), ExitStack() as stack:
        if not folder.exists():
            stack.callback(_remove_if_empty, folder)
        prefix = f".partial-{zlib.crc32(name.encode(errors='replace')):08x}"
        stage = writable_folder(writable_folder(folder) / f"{prefix}{uuid.uuid4().hex[:8]}")
        stack.enter_context(_settling(stage))
        for other in folder.iterdir():
            if other != stage and _is_at_work(other) and other.name.startswith(prefix):
                raise OutputError(
                    f"Another run is writing its {name} to {folder}. Wait for it, or choose another place."
                )
        manifest = _MANIFESTS.replace("*", name)
        _earlier_files(folder, manifest, patterns, mends)  # to refuse before the work, and not after it
        yield writable_folder(stage / "new")
        _swap(stage, manifest, _earlier_files(folder, manifest, patterns, mends), patterns[0])


@contextmanager
def _settling(stage: Path) -> Iterator[None]:
    """Holds the stage's lock. Then takes back a swap that has not ended, and removes the stage."""
    is_settled = False
    try:
        with FileLock(stage / "lock", timeout=0):
            try:
                yield
            finally:
                _take_back(stage)
                is_settled = True
    finally:
        if is_settled:
            shutil.rmtree(stage, ignore_errors=True)


def _is_at_work(path: Path) -> bool:
    """Whether this is a living run's stage. A dead run's is settled."""
    if not (_STAGE.fullmatch(path.name) and path.is_dir()):
        return False
    try:
        with _settling(path):
            return False
    except Timeout:
        return True


def _listed(manifest: Path, entry: str = "files") -> dict[str, str]:
    """Each file's stamp, by its name."""
    try:
        stamps = json.loads(manifest.read_bytes())[entry]
        return {name: own for name, own in stamps.items() if not Path(name).anchor and ".." not in Path(name).parts}
    except FileNotFoundError, ValueError, KeyError, TypeError, AttributeError:
        return {}


def _stamp(path: Path) -> str:
    """Its size, and a checksum of its two ends: all of it can be gigabytes. A copy has the same."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_STAMPED_BYTES)
        file.seek(max(size - _STAMPED_BYTES, 0))
        return f"{size} bytes, {zlib.crc32(head + file.read()):08x}"


def _earlier_files(folder: Path, manifest: str, patterns: Sequence[str], mends: bool) -> list[str]:
    for inner in {folder / Path(pattern).parent for pattern in patterns}:
        if inner.is_file():
            raise OutputError(f"Cannot write into {inner}: a file has that name.")
    ours = _listed(folder / manifest)
    present = [path.relative_to(folder).as_posix() for pattern in patterns for path in sorted(folder.glob(pattern))]
    for name in present:
        if (folder / name).is_dir():
            raise OutputError(f"Cannot write {folder / name}: a folder has that name.")
        if name not in ours:
            raise OutputError(f"{folder / name} is no earlier result, and would be overwritten. Choose another place.")
        if not mends and ours[name] != _stamp(folder / name):
            raise OutputError(f"{folder / name} has changed since gridgnn wrote it. Move it, or choose another place.")
    return [*dict.fromkeys(present), *[manifest] * (folder / manifest).exists()]


def _swap(stage: Path, manifest: str, earlier: list[str], main: str) -> None:
    folder = stage.parent
    new = stage / "new"
    files = sorted((path for path in new.rglob("*") if path.is_file()), key=lambda path: path.match(main))
    stamps = {path.relative_to(new).as_posix(): _stamp(path) for path in files}
    with staged_file(new / manifest) as partial:
        partial.write_text(json.dumps({"files": stamps, "replaced": dict.fromkeys(earlier)}, indent=1), "ascii")
    for name in earlier:
        _move(folder / name, stage / "earlier" / name)
    for name in (*stamps, manifest):
        _move(new / name, folder / name)


def _take_back(stage: Path) -> None:
    """Every step can be repeated, so this may be interrupted too."""
    folder = stage.parent
    new = stage / "new"
    for manifest in new.glob(_MANIFESTS):
        for name in reversed(_listed(manifest)):
            if not (new / name).exists() and (folder / name).exists():
                _move(folder / name, new / name)
        for name in reversed(_listed(manifest, "replaced")):
            if (stage / "earlier" / name).exists():
                _move(stage / "earlier" / name, folder / name)
        manifest.unlink()


def _move(source: Path, target: Path) -> None:
    with naming_failures(f"replace {source.name}, which another program may have open"):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
