"""Brings the shipped models from `checkpoints/` into the package. pyproject.toml has all else."""

import json
from pathlib import Path

from setuptools import find_packages, setup

folder = Path(__file__).parent / "checkpoints"
manifest = folder / "manifest.json"
needed = [folder / f"{name}.ckpt" for name in json.loads(manifest.read_bytes())] if manifest.is_file() else [manifest]
if missing := [path.name for path in needed if not path.is_file()]:
    raise SystemExit(f"The shipped models are missing: checkpoints/ lacks {', '.join(missing)}.")

setup(
    packages=[*find_packages(include=["gridgnn*"]), "gridgnn.checkpoints", "gridgnn.reports.templates"],
    package_dir={"gridgnn.checkpoints": "checkpoints"},
)
