"""gridfm-datakit's folders: its own samples, and folders that pandapower solves here."""

import numpy as np
import pandapower as pp
import pandas as pd
import pytest
from pandapower.converter.pypower import from_ppc

import gridgnn
from gridgnn.datasets.store import open_dataset
from gridgnn.errors import DatasetError
from tests.conftest import cli, error_of

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
ENDS = np.array([[0, 1], [1, 2], [2, 3], [3, 0], [1, 3]])
SAMPLES = {  # with GENCO's published mismatch in MVA
    "datakit/case14_ieee": (2, 3.2e-3),
    "datakit/case57_ieee": (2, 1.5e-2),
    "datakit/case118_ieee": (2, 0.11),
    "datakit/case500_goc": (2, 0.62),
    "graphkit_case14": (72, 3.2e-3),
    "case24_ieee_rts": (10, 3.2e-3),
}


def solved_scenario(number, rng):
    """Four buses, with generators at 0 and 2. In every fifth scenario the second is the slack, at another angle."""
    slack, load = 2 * (number % 5 == 4), np.random.default_rng(number // 2).uniform(10, 40, 4)
    r, x, status = 0.02 * rng.uniform(0.8, 1.2, 5), 0.1 * rng.uniform(0.8, 1.2, 5), np.arange(5) != number % 7
    kind = np.where(np.arange(4) == slack, 3, [2, 1, 2, 1])
    bus = [[i, kind[i], load[i], 5, 0, 4 * (i == 1), 1, 1, 5 * slack, 110, 1, 1.1, 0.9] for i in range(4)]
    gen = [[at, 30, 0, 99, -99, 1.02, 100, 1, 200, 0] for at in (0, 2)]
    branch = [[*ENDS[i], r[i], x[i], 0.03, 90, 0, 0, 0, 0, status[i], -360, 360] for i in range(5)]
    net = from_ppc(
        {"baseMVA": 100.0, "bus": np.array(bus, float), "gen": np.array(gen, float), "branch": np.array(branch, float)}
    )
    pp.runpp(net, lightsim2grid=False, numba=False, tolerance_mva=1e-11)
    is_held, own = kind > 1, {"scenario": number, "load_scenario_idx": number // 2}
    p_gen, q_gen = (load - net.res_bus.p_mw) * is_held, (5 - net.res_bus.q_mvar) * is_held
    buses = {"bus": range(4), "Pd": load, "Qd": 5.0, "Pg": p_gen, "Qg": q_gen, "GS": 0.0, "BS": [0, 0.04, 0, 0]}
    buses |= {"Vm": net.res_bus.vm_pu, "Va": net.res_bus.va_degree, "PQ": kind == 1, "PV": kind == 2, "REF": kind == 3}
    branches = {"idx": range(5), "from_bus": ENDS[:, 0], "to_bus": ENDS[:, 1], "r": r, "x": x, "b": 0.03}
    branches |= {"tap": 1.0, "shift": 0.0, "br_status": status}
    generators = {"idx": [0, 1], "bus": [0, 2], "p_mw": p_gen[is_held].to_numpy(), "in_service": 1}
    return [pd.DataFrame(own | columns) for columns in (buses, generators, branches)]


@pytest.fixture(scope="module")
def solved():
    rng = np.random.default_rng(0)
    tables = zip(*(solved_scenario(number, rng) for number in range(20)), strict=True)
    return dict(zip(("bus", "gen", "branch"), (pd.concat(parts, ignore_index=True) for parts in tables), strict=True))


def written(folder, tables):
    folder.mkdir()
    for name, table in tables.items():
        table.sample(frac=1, random_state=0).to_parquet(folder / f"{name}_data.parquet")
    return folder


def count(report):
    return pd.read_csv(report.folder / "scenarios.csv").query("model == 'dc'").shape[0]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_shipped_model_is_ten_times_below_genco_on_datakits_samples(name, reference):
    report = gridgnn.evaluate(["rational-general"], data=reference / "solved" / name)
    models, (scenarios, published) = report.tables["models"].set_index("model"), SAMPLES[name]
    assert count(report) == scenarios
    assert models.mismatch_mva["rational-general"] < published / 10
    assert models.va_error_degree["newton-8"] < 1e-5


def test_every_method_finds_pandapowers_answer_whichever_bus_is_the_slack(solved, tmp_path):
    report = gridgnn.evaluate(["rational-general", "general"], data=written(tmp_path / "mine", solved))
    errors = report.tables["models"].set_index("model").va_error_degree
    assert (errors[["rational-general", "general", "fast-decoupled", "newton-4"]] < 1e-4).all() and errors["dc"] < 0.5
    breakdowns = report.tables["breakdowns"].set_index(["breakdown", "group", "model", "quantity"])["mean"]
    assert breakdowns["outages", "0", "no-outage", "va_error_degree"] < 1e-6


def test_a_model_is_never_evaluated_on_what_it_was_trained_on(solved, tmp_path):
    first = written(tmp_path / "first", {name: table[table.scenario < 12] for name, table in solved.items()})
    loads = [set(split[:]["p"][1]) for split in open_dataset(first).splits.values()]
    assert list(map(len, loads)) == [4, 1, 1] and len(set.union(*loads)) == 6
    options = "--model RationalGNN --model.layers 1 --trainer.max_steps 2 --trainer.enable_progress_bar false"
    cli("fit", "--data.path", first, *options.split())
    cli("fit", "--data.grid", "case9", "--data.samples", 20, "--model.pretrained", "runs/run_1", *options.split())
    report = gridgnn.evaluate(["runs/run_1"], data=first)
    assert count(report) == 2 and "2 of 12 gridfm-datakit scenarios: those that no model" in str(report)
    assert count(gridgnn.evaluate(["runs/run_2"], data=written(tmp_path / "all", solved))) == 10
    cli("predict", "--ckpt_path", "runs/run_1", "--out", "voltages.csv")
    joined = pd.read_csv("voltages.csv").merge(solved["bus"], on=["scenario", "bus"])
    assert len(joined) == 2 * 4 and np.allclose(joined.true_va_degree, joined.Va)


def test_one_load_scenario_cannot_be_split(solved, tmp_path):
    folder = written(tmp_path / "few", {name: table[table.scenario < 2] for name, table in solved.items()})
    assert "too few load scenarios" in error_of("fit", "--data.path", folder)


@pytest.mark.parametrize(
    ("table", "damage", "cause"),
    [
        ("bus", lambda t: t.assign(Va=t.Va + 0.1 * (t.index == 13)), "scenario 3 do not solve"),
        ("bus", lambda t: t.assign(Va=np.radians(t.Va)), "do not solve"),
        ("bus", lambda t: t.assign(Vm=t.Vm.mask(t.index == 9)), "scenario 2 has a value of Vm"),
        ("bus", lambda t: t.assign(REF=t.REF & (t.scenario != 6)), "scenario 6 has no bus marked REF"),
        ("bus", lambda t: t.drop(columns="Qd"), "no column Qd"),
        ("bus", lambda t: t.assign(Pd="much"), "table of numbers"),
        ("bus", lambda t: pd.concat([t, t[:1]]), "scenario 0 has bus 0 twice"),
        ("branch", lambda t: t[t.br_status], "must keep its row"),
        ("branch", lambda t: t.assign(tap=1 + t.scenario / 100), "tap of idx 0 differs"),
        ("gen", lambda t: t[t.scenario != 4], "scenario 4 is in only one"),
        ("bus", lambda t: t.assign(PV=t.PV | (t.index == 5)), "bus 1 of scenario 1 is marked as more than one"),
        ("gen", lambda t: t.assign(p_mw=t.p_mw / 100), "another Pg than its generators"),
        ("gen", lambda t: t[:0], "has no rows"),
    ],
)
def test_damage_is_named(solved, tmp_path, table, damage, cause):
    with pytest.raises(DatasetError, match=cause):
        open_dataset(written(tmp_path / "damaged", solved | {table: damage(solved[table])}))


def test_a_missing_or_torn_file_is_named(solved, tmp_path):
    folder = written(tmp_path / "torn", solved)
    (folder / "gen_data.parquet").write_bytes(b"PAR1")
    assert "gen_data.parquet cannot be read" in error_of("evaluate", "--data", folder)
    (folder / "gen_data.parquet").unlink()
    assert "no gen_data.parquet" in error_of("evaluate", "--data", folder)
