"""Runs a page of the manual as a reader would, but at a tiny size, and in this process where it can."""

import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
from torch.distributed.run import main as torchrun

from gridgnn.cli import main
from tests.conftest import ROOT, cli, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
_NO_CODE = ("text", "csv")
_PROGRAMS = ("python", "pip", "torchrun", "srun", "pre-commit", "source", "./run")
# As functions of the shell, the programs only print their arguments.
_PRINTING = "".join(f"function {name} {{ printf '%s\\0' {name} \"$@\"; echo; }}\n" for name in _PROGRAMS)
_TINY_FIT = ["--trainer.max_steps", "2", "--trainer.enable_progress_bar", "false"]
_TINY_PROCESS = [*_TINY_FIT, "--data.grid", "case14", "--data.samples", "16", "--data.test_samples", "16"]
_TINY_SCRIPTS = {
    "benchmarks": ["--quick"],
    "experiments.accuracy": ["--quick"],
}


def run_page(page, replacements):
    """Its Python snippets share their names. `replacements` fill in what stands for a reader's own things."""
    names = {"__name__": "__main__"}
    for language, code in _FENCE.findall(page.read_text("utf-8")):
        for placeholder, value in replacements.items():
            code = code.replace(placeholder, value)
        if language == "python":
            _run_snippet(code, names)
        elif language == "sh":
            _run_commands(code)
        else:
            assert language in _NO_CODE, f"{page.name} has a block of {language!r}, which nothing runs"


def _run_snippet(code, names):
    """One that starts with the name of a file is saved as that, too."""
    if named := re.match(r"# (\w+\.py)\n", code):
        Path(named[1]).write_text(code, "utf-8")
    exec(compile(code, "snippet", "exec"), names)


def _run_commands(code):
    """Line by line, as a pattern of files may need the results of the line before."""
    for line in code.replace("\\\n", " ").splitlines():
        called = subprocess.run(["bash", "-euc", _PRINTING + line], capture_output=True, text=True, check=True)
        for call in called.stdout.splitlines():
            _run_program(*call.split("\0")[:-1])


def _run_program(*words):
    match words:
        case ("./run", "tests"):  # which is what runs now
            assert "pytest" in _in_checkout(ROOT / "run", "tests", "--version")
        case ("./run", "gpu"):  # on a GPU, that is what runs its tests
            if not torch.cuda.is_available():
                done = subprocess.run([ROOT / "run", "gpu"], capture_output=True, text=True)
                assert done.returncode == 1 and "There is no CUDA device" in done.stderr
        case ("srun", "python", "-m", "gridgnn", *arguments):
            task = {"NTASKS": "1", "NTASKS_PER_NODE": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
            job = {f"SLURM_{name}": value for name, value in (task | {"JOB_ID": "7", "NODELIST": "localhost"}).items()}
            _in_a_fork(main, _on_one_node(arguments), **job, MASTER_PORT=_free_port())
        case ("torchrun", *options):
            _in_a_fork(torchrun, _on_one_node(options))
        case ("python", "-m", "gridgnn", *arguments) if "ddp" in arguments:
            _in_a_fork(main, _on_one_node(arguments))
        case ("python", "-m", "gridgnn", *arguments) | ("./run", *arguments):
            cli(*arguments, *_TINY_FIT * (arguments[0] == "fit"))
        case ("pip", "install", target) | ("python", "-m", "pip", "install", target):
            assert "does not provide" not in _resolved(target)
        case ("source", script):
            assert (ROOT / script).is_file()
        case ("pre-commit", *_):  # .ci/run runs its hooks' commands
            _in_checkout(sys.executable, "-m", "pre_commit", "validate-config", ".pre-commit-config.yaml")
        case ("python", "-m", module, *arguments):
            _run_script(runpy.run_module, module, *arguments, *_TINY_SCRIPTS[module])
        case ("python", script, *arguments):
            _run_script(runpy.run_path, str(ROOT / script), *arguments)
        case _:
            raise AssertionError(f"Nothing runs {words}")


def _on_one_node(arguments):
    """With one process. tests/test_training.py runs two."""
    one = dict.fromkeys(("--nnodes", "--nproc_per_node", "--trainer.num_nodes", "--trainer.devices"), "1")
    values = one | {"--master_addr": "127.0.0.1", "--master_port": _free_port()}
    return [values.get(option, word) for option, word in zip(["", *arguments], arguments, strict=False)] + _TINY_PROCESS


def _in_a_fork(program, arguments, **variables):
    """Which keeps its process group to itself, and needs no imports."""

    def run():
        os.environ.update(variables)
        program(arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def _run_script(run, name, *arguments):
    before, sys.argv = sys.argv, [name, *arguments]
    try:
        run(name, run_name="__main__")
    finally:
        sys.argv = before


@cache
def _resolved(target):
    """Against what is installed. tests/test_packaging.py installs the package itself."""
    return python("-m", "pip", "install", "--dry-run", "--no-index", "--no-build-isolation", "-e", target, cwd=ROOT)


def _in_checkout(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr
