"""`gridgnn cache`."""

from datetime import timedelta
from typing import Literal

from gridgnn.cli.parser import Parser
from gridgnn.datasets.cache import CachedDataset, cache_folder, cached_datasets, clear_cache
from gridgnn.errors import require

_MOST_DAYS = 100_000


def run(arguments: list[str]) -> None:
    parser = Parser(prog="gridgnn cache", description="List or clear the cached datasets. Each can be generated again.")
    parser.add_argument("action", type=Literal["list", "clear"], nargs="?", default="list", help="What to do.")
    parser.add_argument("--unused_days", type=float, default=0.0, help="Clear only what was last used so long ago.")
    options = parser.options(arguments)
    days = options["unused_days"]
    require(0 <= days <= _MOST_DAYS, f"unused_days must be 0 to {_MOST_DAYS:,}, not {days:g}.")
    require(not days or options["action"] == "clear", "unused_days goes with `gridgnn cache clear`.")
    if options["action"] == "clear":
        print(f"Removed {_total(clear_cache(timedelta(days)))}.")
    datasets = cached_datasets()
    print(f"{cache_folder()} holds {_total(datasets)}.")
    if datasets:
        print("", *_table(datasets), sep="\n")


def _total(datasets: list[CachedDataset]) -> str:
    megabytes = sum(dataset.megabytes for dataset in datasets)
    return f"{len(datasets):,} {'dataset' if len(datasets) == 1 else 'datasets'}, {megabytes:,.1f} MB"


def _table(datasets: list[CachedDataset]) -> list[str]:
    rows = [("Grid", "Scenarios", "MB", "Last used", "Folder")]
    for dataset in datasets:
        last_used = "in use" if dataset.is_in_use else f"{dataset.last_used:%Y-%m-%d %H:%M}"
        sizes = f"{dataset.scenarios:,}", f"{dataset.megabytes:,.1f}"
        remark = " (kept: it holds other files too)" if dataset.has_other_files else ""
        rows.append((dataset.grid or "(unfinished)", *sizes, last_used, dataset.folder.name + remark))
    width = max(len(row[0]) for row in rows)
    return [f"{grid:{width}}  {count:>11}  {size:>9}  {used:16}  {folder}" for grid, count, size, used, folder in rows]
