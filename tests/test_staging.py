"""Results are replaced whole or not at all, and nothing else is."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import gridgnn
from gridgnn.datasets import store
from gridgnn.errors import OutputError
from gridgnn.staging import staged_result
from tests.conftest import TINY_REFINER, cli, error_of

PATTERNS = ("main.csv", "a.csv", "b.csv", "figures/*.svg")
OLD = dict.fromkeys(("main.csv", "a.csv", "figures/gone.svg"), "old")
NEW = dict.fromkeys(("main.csv", "a.csv", "b.csv", "figures/new.svg"), "new")
MINE = {"notes.txt": "mine"}


def write(folder, files):
    with staged_result(folder, "result", PATTERNS) as stage:
        for name, text in files.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_text(text)


def visible(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".")}


def with_old_result(folder):
    write(folder, OLD)
    (folder / "notes.txt").write_text("mine")
    return folder


def failing_at(step, fail, patch):
    """Counts every change to the file system."""
    steps = itertools.count()
    for name in ("replace", "unlink", "mkdir", "rmdir"):
        real = getattr(os, name)
        patch(os, name, lambda *given, real=real, **named: fail() if next(steps) == step else real(*given, **named))
    return steps


@pytest.mark.parametrize("error", [KeyboardInterrupt, PermissionError])
def test_an_interruption_at_any_step_leaves_one_whole_result(error, tmp_path, monkeypatch):
    def fail():
        raise error

    outcomes = []
    for step in itertools.count():
        folder = with_old_result(tmp_path / str(step))
        with monkeypatch.context() as patched, suppress(KeyboardInterrupt, OutputError):
            steps = failing_at(step, fail, patched.setattr)
            write(folder, NEW)
        outcomes.append(visible(folder))
        write(folder, NEW)
        assert visible(folder) == NEW | MINE and not list(folder.glob(".partial*"))
        if next(steps) <= step:
            break
    assert all(outcome in (OLD | MINE, NEW | MINE) for outcome in outcomes) and outcomes.count(OLD | MINE) > 10


def dies_at(step, folder, files):
    def run():
        failing_at(step, lambda: os._exit(9), setattr)
        with suppress(TypeError):  # without files, it only settles what it finds
            write(folder, files) if files else write(folder, {"x": None})

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    return process.exitcode == 9


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_kill_at_any_step_the_next_run_finds_one_whole_result(tmp_path):
    for step in itertools.count():
        folder = with_old_result(tmp_path / str(step))
        if not dies_at(step, folder, NEW):
            break
        left = visible(folder)
        assert left in (OLD | MINE, NEW | MINE) or ("main.csv" not in left and len(set(left.values())) <= 2)
        dies_at(3 + step % 7, folder, None)  # a second kill, while the first is being taken back
        dies_at(-1, folder, None)
        assert visible(folder) in (OLD | MINE, NEW | MINE) and not list(folder.glob(".partial*"))
    assert step > 20


def test_a_second_writer_is_refused_and_another_result_is_not(tmp_path):
    with staged_result(tmp_path, "result", PATTERNS) as stage:
        with pytest.raises(OutputError, match="Another run"):
            write(tmp_path, NEW)
        with staged_result(tmp_path, "other", ["other.csv"]) as other:
            (other / "other.csv").write_text("other")
        (stage / "main.csv").write_text("first")
    assert visible(tmp_path) == {"main.csv": "first", "other.csv": "other"}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with (
        pytest.raises(OutputError, match=r"a\.csv is no earlier result"),
        staged_result(tmp_path, "r", PATTERNS) as stage,
    ):
        (stage / "a.csv").write_text("ours")
        (tmp_path / "a.csv").write_text("mine")
    assert visible(tmp_path) == {"a.csv": "mine"}


def test_a_file_that_the_user_has_changed_is_kept(tmp_path):
    (with_old_result(tmp_path) / "a.csv").write_text("own")
    with pytest.raises(OutputError, match=r"a\.csv has changed"):
        write(tmp_path, NEW)
    (tmp_path / "a.csv").rename(tmp_path / "kept.csv")
    write(tmp_path, NEW)
    assert visible(tmp_path) == NEW | MINE | {"kept.csv": "own"}


def test_a_dataset_that_another_run_has_just_finished_is_kept(monkeypatch):
    real = store.with_solvable_dispatch

    def meanwhile(grid):
        monkeypatch.setattr(store, "with_solvable_dispatch", real)
        cli("generate", "--grid", "case9", "--samples", 20, "--seed", 2, "--out", "data")
        return real(grid)

    monkeypatch.setattr(store, "with_solvable_dispatch", meanwhile)
    assert "another dataset" in error_of("generate", "--grid", "case9", "--samples", 20, "--seed", 1, "--out", "data")
    assert store.Dataset("data").recipe.seed == 2


def test_commands_overwrite_only_their_own_results(runs):
    Path("mine/figures").mkdir(parents=True)
    mine = {"figures/plot.svg": "mine", "grid.json": "mine", "summary.csv": "time,contingency,status,solved_by,mine"}
    for name, text in mine.items():
        Path("mine", name).write_text(text)
    predict = ["predict", "--ckpt_path", runs, "--trainer.enable_progress_bar", "false", "--out"]
    for command in (
        [*predict, "mine/grid.json"],
        ["evaluate", runs, "--out", "mine"],
        ["screen", "case9", "--out", "mine"],
    ):
        assert "is no earlier result" in error_of(*command)
    assert visible(Path("mine")) == mine
    for _ in range(2):
        cli(*predict, "mine/v[1].csv")


@pytest.mark.parametrize(
    "command",
    ["screen case9 --out", "generate --grid case9 --out", "evaluate dc --grid case9 --out", "screen", "evaluate"],
)
def test_a_name_that_is_too_long(command):
    assert "x" * 300 in error_of(*command.split(), "x" * 300 + ".json")
    with pytest.raises(gridgnn.GridGNNError):
        gridgnn.screen("case9", out="x" * 300)


def test_a_full_disk_at_the_config(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(
        Path,
        "write_text",
        lambda path, *given, real=Path.write_text: (full if "config" in path.name else real)(path, *given),
    )
    assert "config.yaml: No space left" in error_of("fit", *TINY_REFINER)


@pytest.mark.parametrize(
    ("command", "awaited", "number", "status"),
    [
        ("screen case300 --outages n-2 --threads 1", "screening/.partial-*/new/*", signal.SIGTERM, 143),
        (
            f"fit {' '.join(TINY_REFINER)} --trainer.max_epochs 9999",
            "runs/run_1/checkpoints/last.ckpt",
            signal.SIGINT,
            130,
        ),
    ],
)
def test_a_signal_ends_a_command_cleanly(command, awaited, number, status):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = [sys.executable, "-m", "gridgnn", *command.split()]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        while process.poll() is None and not list(Path().glob(awaited)):
            time.sleep(0.01)
        process.send_signal(number)
        printed = process.communicate()[1]
    assert process.returncode == status and "Traceback" not in printed and not list(Path().glob("*/.partial*"))
    assert ("Interrupted" in printed) == (number == signal.SIGINT)


@pytest.mark.parametrize(("raised", "status"), [(KeyboardInterrupt(), 130), (SystemExit(143), 143)])
def test_a_signal_counts_though_a_library_turns_it_into_an_error(raised, status, monkeypatch):
    def as_in_numba(_):
        try:
            raise raised
        except BaseException as error:
            raise SystemError("returned a result with an exception set") from error

    monkeypatch.setattr("gridgnn.cli.screen.run", as_in_numba)
    with pytest.raises(SystemExit) as stop:
        cli("screen", "case14")
    assert stop.value.code == status
