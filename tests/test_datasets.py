import json
from itertools import combinations

import numpy as np
import pytest

import gridgnn
from gridgnn.datasets import labels, solving, store
from gridgnn.datasets.recipe import Recipe
from gridgnn.datasets.sampling import Sampling, draw, is_held_out
from gridgnn.datasets.store import Dataset, cached, generate
from gridgnn.errors import DatasetError, OutputError
from tests.conftest import cli, error_of
from tests.grids import ring

SMALL = Recipe(samples=60)


@pytest.fixture(scope="module")
def dataset():
    return cached(gridgnn.load_grid("case14"), Recipe(samples=3000, generator_outages=0.2))


def test_splits_have_their_outage_counts_and_share_no_load(dataset):
    train, val, test = (dataset.splits[name][:] for name in ("train", "val", "test"))
    assert set((train["failed"] >= 0).sum(axis=0)) == {0, 1, 2}
    assert set((test["failed"] >= 0).sum(axis=0)) == set(range(6))
    loads = np.concatenate([split["p"][3] for split in (train, val, test)])
    assert len(np.unique(loads)) == len(loads)
    assert 0.15 < (train["failed_unit"] >= 0).mean() < 0.25


def test_islanded_scenarios_are_kept_and_masked(dataset):
    test = dataset.splits["test"][:]
    dead = test["role"] == 0
    assert test["islanded"].sum() > 100
    np.testing.assert_array_equal(dead.any(axis=0), test["islanded"])
    assert not (test["branch_on"] & dead[dataset.grid.branches.ends].any(axis=1)).any()
    assert dataset.counts["test"]["no_solution"] > 0
    assert dataset.counts["test"]["audited"] == labels.AUDIT_SIZE


def test_held_out_pairs_are_a_fifth_and_never_trained_on(dataset):
    def pairs(split, chosen):
        failed = split["failed"][:2, chosen & ((split["failed"] >= 0).sum(axis=0) == 2)]
        return set(map(frozenset, failed.T.tolist()))

    test = dataset.splits["test"][:]
    held_out = pairs(test, test["held_out"])
    assert len(held_out) > 10
    other_seed = cached(dataset.grid, Recipe(samples=2000, seed=5))
    for split in (dataset.splits["train"], dataset.splits["val"], other_seed.splits["train"]):
        assert not held_out & pairs(split[:], True)
    first, second = np.array(list(combinations(range(186), 2))).T
    assert is_held_out(gridgnn.load_grid("case118"), first, second).mean() == pytest.approx(0.2, abs=0.01)


def test_draws_follow_the_stated_distribution():
    grid = gridgnn.load_grid("case14")
    dispatch, contingencies, _, tags = draw(grid, Sampling(outages=(3, 3)), 20_000, np.random.default_rng(0))
    element_on = contingencies.in_service(grid)[0]
    assert ((~element_on).sum(axis=0) == 3).all()
    np.testing.assert_allclose((~element_on).mean(axis=1), 3 / 20, atol=0.01)
    load, held = grid.units.kind == "load", np.isfinite(grid.units.vm_pu)
    own_factor = dispatch.p_mw[load] / grid.units.p_mw[load, None] / tags["load_level"]
    for values, bounds in (
        (tags["load_level"], (0.8, 1.2)),
        (own_factor, (0.8, 1.2)),
        ((dispatch.vm_pu.T - grid.units.vm_pu).T[held], (-0.01, 0.01)),
    ):
        np.testing.assert_allclose([values.min(), values.max()], bounds, atol=1e-3)


def test_a_seed_gives_the_same_bytes_whatever_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "_VALUES_PER_CHUNK", 1000)
    grid = gridgnn.load_grid("case14")
    one, two, other = (
        generate(grid, Recipe(samples=600, seed=seed), tmp_path / f"{seed}-{threads}", threads).description["checksums"]
        for seed, threads in ((0, 1), (0, 2), (1, 1))
    )
    assert one == two
    assert one["train.npy"] != other["train.npy"]


def test_the_cache_follows_content_and_settings_and_mends_itself():
    net = ring()
    first = cached(gridgnn.load_grid(net), SMALL)
    assert cached(gridgnn.load_grid(net), SMALL).folder == first.folder
    assert cached(gridgnn.load_grid(net), Recipe(samples=60, spread=0.1)).folder != first.folder
    expected = first.splits["train"][:]["vm"]
    (first.folder / "train.npy").write_bytes(b"torn")
    np.testing.assert_array_equal(cached(gridgnn.load_grid(net), SMALL).splits["train"][:]["vm"], expected)
    net.load.loc[2, "p_mw"] += 1e-6
    assert cached(gridgnn.load_grid(net), SMALL).folder != first.folder


def test_a_failed_audit_stops_the_run_and_leaves_nothing(tmp_path, monkeypatch):
    solve = labels.solve_runpp
    monkeypatch.setattr(labels, "solve_runpp", lambda *arguments: solve(*arguments) * (1 + 3e-6))
    with pytest.raises(DatasetError, match="audit failed"):
        generate(gridgnn.load_grid("case14"), SMALL, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_labels_that_do_not_balance_are_never_stored(tmp_path, monkeypatch):
    solve = solving.solve_newton
    monkeypatch.setattr(solving, "solve_newton", lambda *arguments: np.array(solve(*arguments)) * (1 + 1e-8))
    with pytest.raises(DatasetError, match="Only 0 of"):
        generate(gridgnn.load_grid("case14"), SMALL, tmp_path / "data")


def test_another_dataset_is_never_replaced(tmp_path):
    grid = gridgnn.load_grid(ring())
    before = generate(grid, SMALL, tmp_path / "data").description
    with pytest.raises(OutputError, match="another dataset"):
        generate(grid, Recipe(samples=61), tmp_path / "data")
    assert Dataset(tmp_path / "data").description == before


def test_a_dataset_of_a_newer_format_is_neither_read_nor_replaced(tmp_path):
    folder = generate(gridgnn.load_grid(ring()), SMALL, tmp_path / "data").folder
    (folder / store.DESCRIPTION).write_text(json.dumps({"format_version": store.FORMAT_VERSION + 1}))
    assert "newer gridgnn" in error_of("fit", "--data.path", folder)
    assert "another dataset" in error_of("generate", "--grid", "case14", "--samples", 20, "--out", folder)


@pytest.mark.parametrize("name", ["train.npy", "grid.npz", "dataset.json"])
def test_damage_is_named(tmp_path, name):
    cli("generate", "--grid", "case9", "--samples", 40, "--out", "data")
    content = bytearray((tmp_path / "data" / name).read_bytes())
    content[-1] ^= 1
    (tmp_path / "data" / name).write_bytes(content)
    assert "damaged" in error_of("fit", "--data.path", "data")
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grid", "case15"], "Unknown grid 'case15'"),
        (["--grid", "case14", "--outages", 21], "Cannot take out 21"),
        (["--grid", "case14", "--outages", -1], "Cannot take out -1"),
        (["--grid", "case14", "--samples", 0], "samples must be above zero"),
        (["--grid", "case14", "--samples", 10**12], "at most"),
        (["--grid", "case14", "--samples", "many"], "samples"),
        (["--grid", "case14", "--load_range", "[30,40]"], "have a solution"),
        (["--grid", "case14", "--out", "/dev/null/data"], "Cannot write"),
    ],
)
def test_generate_refuses(arguments, cause):
    assert cause in error_of("generate", *arguments)
