"""Datasets on disk: `dataset.json`, the grid, and one NumPy file of records per split."""

import hashlib
import io
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray as Array
from tqdm import tqdm

from gridgnn.cores import available_cores, in_order
from gridgnn.datasets.cache import DESCRIPTION, KEY_LENGTH, claim_if_cached, claiming
from gridgnn.datasets.imported import imported_splits
from gridgnn.datasets.labels import ScenarioColumns
from gridgnn.datasets.recipe import SPLITS, Recipe
from gridgnn.errors import DatasetError, OutputError, require
from gridgnn.formats.datakit import datakit_files, is_datakit_folder
from gridgnn.formats.profiles import read_profiles
from gridgnn.grid import Grid
from gridgnn.powerflow.plain import with_solvable_dispatch
from gridgnn.staging import staged_result

FORMAT_VERSION = 4  # earlier ones lack only optional fields and options, and what `Grid.from_bytes` completes
GRID_FILE = "grid.npz"
_TRANSPOSED_TOGETHER = 128  # scenarios, whose records stay in the cache
_DATA_FILES = (GRID_FILE, *(f"{split}.npy" for split in SPLITS))


class Split:
    """One split, mapped anew for each read so that the pages it touched do not pile up in memory."""

    def __init__(self, path: Path) -> None:
        records = np.load(path, mmap_mode="r", allow_pickle=False)
        self._path = path
        self._dtype = records.dtype
        self._offset = records.offset
        self._length = len(records)
        self.nbytes: int = records.nbytes

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice | Array) -> ScenarioColumns:
        records = np.asarray(np.memmap(self._path, self._dtype, "r", self._offset, (self._length,))[rows])
        return {name: np.array(np.moveaxis(records[name], 0, -1), order="C") for name in self._dtype.names}

    def column(self, name: str) -> Array:
        """One of the fields that have one value per scenario."""
        return np.array(np.load(self._path, mmap_mode="r")[name])

    def chunks(self, size: int) -> Iterator[ScenarioColumns]:
        return (self[start : start + size] for start in range(0, len(self), size))


class Dataset:
    """A folder that `generate` wrote. Opening it checks every file against its checksum."""

    def __init__(self, folder: str | Path, is_just_written: bool = False) -> None:
        self.folder = Path(folder)
        if not os.path.isfile(self.folder / DESCRIPTION):
            raise DatasetError(
                f"{folder} is not a dataset: it has no {DESCRIPTION}, and no bus_data.parquet of gridfm-datakit. "
                "Make one with `gridgnn generate`."
            )
        try:
            self.description = json.loads((self.folder / DESCRIPTION).read_bytes())
            if (version := self.description["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise DatasetError(f"{folder} has dataset format {version}, which needs a newer gridgnn.")
            for name in () if is_just_written else _DATA_FILES:
                if _checksum(self.folder / name) != self.description["checksums"][name]:
                    raise ValueError(f"{name} has changed since it was written")
            self.grid = Grid.from_bytes((self.folder / GRID_FILE).read_bytes())
            self.recipe = Recipe(**self.description["recipe"])
            self.origin: str | None = self.description.get("origin")  # the tool that solved it, unless we did
            self.counts: dict[str, dict[str, int]] = {split: self.description["counts"][split] for split in SPLITS}
            self.splits = {split: Split(self.folder / f"{split}.npy") for split in SPLITS}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DatasetError(f"The dataset {folder} is damaged: {error}. Generate it again.") from error

    def across_splits(self, rows: Array) -> ScenarioColumns:
        """For ascending rows, which count through one split after the other."""
        starts = np.cumsum([0, *map(len, self.splits.values())])
        bounds = zip(self.splits.values(), pairwise(starts), strict=True)
        parts = [split[rows[(first <= rows) & (rows < last)] - first] for split, (first, last) in bounds]
        return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}

    def fingerprints(self, *splits: str) -> Array:
        """Of another tool's scenarios. Ours have none: their test set is all that is ever evaluated."""
        return np.concatenate(
            [np.zeros(0, np.int64), *(self.splits[s].column("fingerprint") for s in splits if self.origin)]
        )

    def __str__(self) -> str:
        if self.origin:
            sizes = ", ".join(f"{len(own):,} in {split}" for split, own in self.splits.items())
            return f"{self.grid.name}, from {self.origin}: every label checked. Scenarios: {sizes}."
        lines = [
            f"  {split}: {c['kept']:,} scenarios; {c['no_solution']:,} more had no solution and {c['slack_lost']:,} "
            f"lost the slack; {c['audited']} audited against runpp"
            for split, c in self.counts.items()
        ]
        return "\n".join([f"{self.grid.name} in {self.folder}", *(f"  {note}" for note in self.grid.notes), *lines])


def open_dataset(folder: str | Path) -> Dataset:
    """One of ours, or gridfm-datakit's. That is checked and converted once, into the cache."""
    folder = Path(folder)
    if (folder / DESCRIPTION).exists() or not is_datakit_folder(folder):
        claim_if_cached(folder)
        return Dataset(folder)
    key = _digest([FORMAT_VERSION, [_checksum(path) for path in datakit_files(folder)]])
    return _from_cache(key, lambda target: _convert(folder, key, target))


def open_unchanged(folder: str | Path, recipe: Recipe) -> Dataset:
    """Refuses a recipe that asks for other scenarios than the stored ones."""
    dataset = open_dataset(folder)
    default, stored = Recipe().plain(), dataset.recipe.plain()
    for name, value in recipe.plain().items():
        is_same = value in (default[name], stored[name])
        require(is_same, f"{folder} is fixed: its scenarios are stored. Leave out {name}, which draws new ones.")
    return dataset


def _convert(source: Path, key: str, folder: Path) -> Dataset:
    grid, splits = imported_splits(source)
    sizes = {split: columns["vm"].shape[1] for split, columns in splits.items()}
    counts = {split: {"kept": size, "no_solution": 0, "slack_lost": 0, "audited": 0} for split, size in sizes.items()}
    chunks = {split: [columns] for split, columns in splits.items()}
    description = {"key": key, "origin": "gridfm-datakit", "recipe": {}, "counts": counts}
    return _write(folder, grid, description, sizes, chunks, f"Storing {grid.name}", threads=1)


def generate(grid: Grid, recipe: Recipe, folder: Path, threads: int | None = None) -> Dataset:
    """Write a dataset. Another dataset in the folder is never replaced; the same one is kept as it is."""
    sizes = recipe.sizes(grid)
    key = _key(grid, recipe)
    _refuse_another(folder, key)
    with suppress(DatasetError):
        return Dataset(folder)
    grid = with_solvable_dispatch(grid)
    labellers = {split: recipe.labeller(grid, split, threads) for split in SPLITS}
    per_branch = 9 if recipe.impedance_spread else 1
    needed = sum(sizes.values()) * (41 * len(grid.nodes) + per_branch * len(grid.branches))
    description = {"key": key, "recipe": recipe.plain(), "counts": {split: labellers[split].counts for split in SPLITS}}
    chunks = {split: labellers[split].chunks(size) for split, size in sizes.items()}
    return _write(folder, grid, description, sizes, chunks, f"Solving {grid.name}", threads, needed)


def _refuse_another(folder: Path, key: str) -> None:
    if _stored_key(folder) not in (None, key):
        raise OutputError(f"{folder} already holds another dataset. Choose a new folder, or remove that one.")


def _write(
    folder: Path,
    grid: Grid,
    description: dict[str, Any],
    sizes: dict[str, int],
    chunks: Mapping[str, Iterable[ScenarioColumns]],
    activity: str,
    threads: int | None,
    needed_bytes: int = 0,
) -> Dataset:
    """The description is written last, so it may hold counts that fill as the chunks are read."""
    with staged_result(folder, "dataset", (DESCRIPTION, *_DATA_FILES), mends=True) as stage:
        _refuse_another(folder, description["key"])  # which another run may have written by now
        if needed_bytes > (free := shutil.disk_usage(stage).free):
            raise OutputError(
                f"The dataset needs {needed_bytes / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free."
            )
        (stage / GRID_FILE).write_bytes(grid.to_bytes())
        checksums = {GRID_FILE: _checksum(stage / GRID_FILE)}
        with tqdm(total=sum(sizes.values()), desc=activity, unit=" scenarios", leave=False, disable=None) as progress:
            for split, size in sizes.items():
                name = f"{split}.npy"
                checksums[name] = _write_split(
                    stage / name, chunks[split], size, threads or available_cores(), progress
                )
        content = {"format_version": FORMAT_VERSION, "grid": grid.name, **description, "checksums": checksums}
        (stage / DESCRIPTION).write_text(json.dumps(content, indent=2), "ascii")
    return Dataset(folder, is_just_written=True)


def cached(grid: Grid, recipe: Recipe, threads: int | None = None) -> Dataset:
    """The dataset from the cache, generated first if it is missing or damaged."""
    return _from_cache(_key(grid, recipe), lambda folder: generate(grid, recipe, folder, threads))


def _from_cache(key: str, make: Callable[[Path], Dataset]) -> Dataset:
    with claiming(key) as folder:
        if _stored_key(folder) == key:
            with suppress(DatasetError):
                return Dataset(folder)
        shutil.rmtree(folder, ignore_errors=True)  # what is damaged, or what a killed run left
        return make(folder)


def _stored_key(folder: Path) -> str | None:
    try:
        return str(json.loads((folder / DESCRIPTION).read_bytes()).get("key"))
    except OSError, ValueError, AttributeError:
        return None


def _key(grid: Grid, recipe: Recipe) -> str:
    settings = recipe.plain()
    if recipe.load_profile is not None:
        read_profiles(grid, recipe.load_profile)  # which names what is wrong with the file
        settings["load_profile"] = [recipe.load_profile, _checksum(Path(recipe.load_profile))]
    return _digest([FORMAT_VERSION, grid.name, grid.content_hash, settings])


def _digest(content: list[Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def _write_split(path: Path, chunks: Iterable[ScenarioColumns], size: int, threads: int, progress: tqdm) -> int:
    """Returns the file's checksum. With more than one thread, the next chunk is made while one is written."""
    checksum = 0

    def write(chunk: ScenarioColumns) -> int:
        nonlocal checksum
        records = _as_records(chunk)
        for content in (b"" if file.tell() else _header(records.dtype, size), records.view(np.uint8).data):
            file.write(content)
            checksum = zlib.crc32(content, checksum)
        return len(records)

    with path.open("wb") as file, closing(in_order(write, chunks, workers=min(threads - 1, 1))) as written:
        for count in written:
            progress.update(count)
    return checksum


def _as_records(chunk: ScenarioColumns) -> Array:
    records = np.empty(chunk["vm"].shape[-1], [(name, array.dtype, array.shape[:-1]) for name, array in chunk.items()])
    for first in range(0, len(records), _TRANSPOSED_TOGETHER):
        rows = slice(first, first + _TRANSPOSED_TOGETHER)
        for name, array in chunk.items():
            records[name][rows] = np.moveaxis(array[..., rows], -1, 0)
    return records


def _header(dtype: np.dtype, size: int) -> bytes:
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": (size,)}
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
