"""`gridgnn cache`: what it shows, and that clearing takes nothing that is in use or not ours."""

import os
import shutil
import subprocess
import sys
import time

import pytest

import gridgnn
from gridgnn.datasets.cache import cached_datasets
from tests.conftest import cli, error_of

SIZES = {"samples": 20, "val_samples": 10, "test_samples": 10}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDGNN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def in_use(cache):
    return gridgnn.PowerFlowDataset("case14", **SIZES)


def copy_of_the_first(cache, digit, days_ago=0):
    """As a process that has ended leaves it."""
    folder = shutil.copytree(cached_datasets()[0].folder, cache / (digit * 20))
    os.utime(folder, (time.time() - days_ago * 86_400,) * 2)
    return folder


def test_the_list_has_each_datasets_size(cache, in_use, capsys):
    folder = copy_of_the_first(cache, "a", days_ago=3)
    cli("cache")
    lines = capsys.readouterr().out.splitlines()
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    assert lines[0] == f"{cache} holds 2 datasets, {2 * megabytes:.1f} MB."
    assert lines[3].split()[:5] == ["case14", "40", f"{megabytes:.1f}", "in", "use"]
    assert time.strftime("%Y-%m-%d", time.localtime(time.time() - 3 * 86_400)) in lines[4]


def test_clearing_spares_what_is_in_use_recent_or_not_ours(cache, in_use, capsys):
    old, recent, annotated = (copy_of_the_first(cache, *own) for own in (("a", 40), ("b", 2), ("c", 40)))
    (annotated / "notes.txt").write_text("mine")
    named = shutil.copytree(old, cache / "my dataset")
    by_its_path = gridgnn.PowerFlowDataset(copy_of_the_first(cache, "e", 40))
    (unfinished := cache / ("d" * 20) / ".partial-0123abcd").mkdir(parents=True)
    cli("cache", "clear", "--unused-days", 30)
    assert not old.exists() and recent.exists() and unfinished.exists()
    cli("cache", "clear")
    printed = capsys.readouterr().out
    assert "Removed 2 datasets" in printed and f"{annotated.name} (kept: it holds other files too)" in printed
    assert not recent.exists() and not unfinished.parent.exists()
    assert (annotated / "train.npy").exists() and (named / "train.npy").exists()
    assert in_use[19].num_nodes == by_its_path[19].num_nodes > 0


def test_a_claim_ends_with_its_process_even_if_that_is_killed(cache, in_use):
    folder = copy_of_the_first(cache, "a")
    script = f"from gridgnn.datasets.cache import claiming\nwith claiming({folder.name!r}): pass\nprint()\ninput()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        cli("cache", "clear")
        assert folder.exists()
        user.kill()
    cli("cache", "clear")
    assert not folder.exists()


def test_mistakes_are_named(cache):
    assert "unused_days must be 0 to" in error_of("cache", "clear", "--unused_days", -1)
    assert "goes with `gridgnn cache clear`" in error_of("cache", "--unused_days", 3)
    assert "Expected one of 'list', 'clear'" in error_of("cache", "purge")
    assert "Expected a number" in error_of("cache", "clear", "--unused_days", "abc")
