"""The package as users install it."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT, TINY, python


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(way, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("gridgnn", "checkpoints"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        python("-m", "build", "--no-isolation", source)  # by way of the source distribution
        package = next(source.glob("dist/*.whl"))
    else:
        for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, package)
    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert str(site) in python("-c", "import gridgnn; print(gridgnn.__file__)", env=environment)
    shipped = [
        {path.name for path in folder.iterdir()} for folder in (site / "gridgnn/checkpoints", ROOT / "checkpoints")
    ]
    assert shipped[0] == shipped[1]
    assert (site / "gridgnn/cli/option_index.json").is_file()
    if way == "git":  # which has built the same wheel
        return
    for folder in list(site.glob("gridgnn/**/__pycache__")):  # as good as read-only, also for root
        shutil.rmtree(folder)
        folder.touch()
    # But for the solver's folder, which gets this checkout's compiled kernel. numba knows it by its source's time.
    (site / "gridgnn/powerflow/__pycache__").unlink()
    shutil.copytree(
        ROOT / "gridgnn/powerflow/__pycache__",
        site / "gridgnn/powerflow/__pycache__",
        ignore=shutil.ignore_patterns("*.pyc"),
    )
    shutil.copystat(ROOT / "gridgnn/powerflow/tiling.py", site / "gridgnn/powerflow/tiling.py")
    python(
        site / "bin/gridgnn", "fit", *TINY, "--model.pretrained", "general", "--trainer.max_steps", 2, env=environment
    )
    assert (tmp_path / "runs/run_1/report.html").exists()
    assert sys.platform != "linux" or list((tmp_path / "cache").rglob("kernels.mismatch*.nbi"))


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("gridgnn.cli", "numpy"),
        ("gridgnn.cli.generate", "torch"),
        ("gridgnn.cli.screen", "lightning"),
        ("gridgnn.study", "matplotlib"),
        ("gridgnn.nn", "pandapower"),
    ],
)
def test_a_command_imports_only_what_it_uses(module, unwanted):
    assert python("-c", f"import sys, {module}; print('loaded:', {unwanted!r} in sys.modules)").startswith(
        "loaded: False"
    )


def test_a_refused_command_prints_its_message_alone():
    command = sys.executable, "-m", "gridgnn", "fit", "--data.grid", "case15"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: Unknown grid") and done.stderr.count("\n") == 1


def test_solve_and_screen_run_without_torch():
    script = """
import sys, gridgnn
from gridgnn.cli import main
gridgnn.solve("case14", "n-1")
main(["screen", "case14"])
print("torch loaded:", "torch" in sys.modules)
"""
    assert "torch loaded: False" in python("-c", script)
