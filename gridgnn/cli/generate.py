"""`gridgnn generate`."""

from pathlib import Path

from gridgnn.cli.parser import Parser
from gridgnn.datasets.recipe import WIDE, Recipe
from gridgnn.datasets.store import generate
from gridgnn.errors import require_positive
from gridgnn.formats import load_grid


def run(arguments: list[str]) -> None:
    parser = Parser(prog="gridgnn generate", description="Write a dataset of solved outage scenarios.")
    parser.add_argument("--grid", type=str, default="case118", help="A pandapower.networks name, or a grid file.")
    parser.add_argument("--out", type=str | None, help="The dataset's folder. Default: data/<grid>.")
    parser.add_argument("--threads", type=int | None, help="Default: all cores.")
    parser.add_argument("--wide", type=bool, default=False, help="Take the defaults from configs/wide.yaml.")
    parser.add_class_arguments(Recipe)
    if parser.options(arguments)["wide"]:
        parser.set_defaults(WIDE)
    options = parser.options(arguments)
    del options["wide"]
    source, out, threads = options.pop("grid"), options.pop("out"), options.pop("threads")
    require_positive(threads=threads)
    grid = load_grid(source)
    folder = Path(out or f"data/{Path(source).stem}")
    print(generate(grid, Recipe(**options), folder, threads), *grid.notes_on_unused, sep="\n")
