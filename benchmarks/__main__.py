"""Prints each measurement beside its peer's as Markdown. A ratio above one means that we are faster."""

import argparse

from benchmarks import (
    commands,
    ddp,
    first_run,
    graphs,
    interfaces,
    layers,
    operations,
    solving,
    training,
    verdicts,
    year,
)
from benchmarks.measuring import HEADER

PARTS = {
    "solving": solving,
    "commands": commands,
    "year": year,  # over an hour, and so only on request
    "training": training,
    "operations": operations,
    "first_run": first_run,
    "ddp": ddp,
    "graphs": graphs,
    "layers": layers,
    "verdicts": verdicts,
    "interfaces": interfaces,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small inputs, to see that everything runs")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=[name for name in PARTS if name != "year"])
    options = parser.parse_args()
    for name in options.only:
        print(
            f"\n### {name.capitalize()}\n" + ("" if name in ("verdicts", "interfaces", "operations") else f"\n{HEADER}")
        )
        for row in PARTS[name].rows(options.quick):
            print(row, flush=True)
