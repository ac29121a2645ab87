"""Rebuild the two standard datasets: python data_prep/standard_datasets.py [FOLDER]"""

import argparse
from pathlib import Path

from gridgnn.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("data"))
    folder = parser.parse_args().folder
    for grid in ("case14", "case118"):
        main(["generate", "--grid", grid, "--out", str(folder / grid)])
