"""Retrain a shipped model, and write it and its manifest entry: python data_prep/shipped_models.py NAME"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import torch

import gridgnn
from gridgnn.cli import main
from gridgnn.models.checkpoint import SHIPPED_FOLDER, SHIPPED_NAMES, Checkpoint

ROOT = Path(__file__).parents[1]
FRESH = {"samples": 6_000, "seed": 1, "wide": True}  # training and its test set use seed 0
BATCH_SIZES = {"case14": 128, "case118": 128, "general": 32, "consensus-general": 16, "rational-general": 16}


def ship(name: str, run: Path) -> None:
    checkpoint = Checkpoint.open(run)
    path = SHIPPED_FOLDER / f"{name}.ckpt"
    content = torch.load(checkpoint.path, weights_only=True)
    torch.save({key: content[key] for key in ("gridgnn", "state_dict", "pytorch-lightning_version")}, path)
    grid = "case14" if name == "case14" else "case118"
    with tempfile.TemporaryDirectory() as folder:
        table = gridgnn.evaluate([name], grid, folder, **FRESH).tables["breakdowns"]
    table = table[(table.breakdown == "outages") & (table.quantity == "mismatch_mva")]
    manifest_path = SHIPPED_FOLDER / "manifest.json"
    manifest = json.loads(manifest_path.read_text()) if manifest_path.exists() else {}
    manifest[name] = {
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "recipe": f"configs/{name}.yaml, then configs/wide.yaml, at batch size {BATCH_SIZES[name]}",
        "retrain": f"python data_prep/shipped_models.py {name}",
        "parameters": checkpoint.model.parameter_count(),
        "measured_on": {"grid": grid, **FRESH},
        "mean_mismatch_mva_by_outages": {
            model: {row.group: float(f"{row.mean:.3g}") for row in table[table.model == model].itertuples()}
            for model in (name, "fast-decoupled")
        },
        "trained_on": [gridgnn.load_grid(grid).signature for grid in checkpoint.grids()],
    }
    manifest_path.write_text(json.dumps(dict(sorted(manifest.items())), indent=2) + "\n")
    print(json.dumps(manifest[name], indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHIPPED_NAMES)
    parser.add_argument("--run", type=Path, help="Ship this finished run of the recipe, instead of training again.")
    options = parser.parse_args()
    if options.run is None:
        configs = [f"--config={ROOT / 'configs' / name}.yaml" for name in (options.name, "wide")]
        main(["fit", *configs, f"--data.batch_size={BATCH_SIZES[options.name]}"])
    ship(options.name, options.run or Path("runs") / options.name)
