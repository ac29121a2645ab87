import json
import sys

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pandas as pd
import pytest
from pandapower.control import ConstControl
from pandapower.converter.matpower import to_mpc
from scipy.io import loadmat, savemat

import gridgnn
from gridgnn.errors import GridError
from gridgnn.grid import Grid
from tests.grids import EXACT, assert_agrees, ring, runpp, switches_and_transformers

BUS = [[30, 3, 0, 0, 0, 0, 1, 1, 0, 0, 1, 1.1, 0.9], [10, 1, 50, 20, 0, 0, 1, 1, 0, 0, 1, 1.1, 0.9]]
GEN = [[30, 0, 0, 99, -99, 1, 100, 1, 80, 0]]
BRANCH = [
    [30, 10, 0, 0.2, 0, 40, 60, 0, 0, 0, 1],
    [10, 30, 0, 0.2, 0, 40, 0, 0, 0, 0, 1],
    [10, 30, 0, 9, 0, 0, 0, 0, 0, 0, 0],
]


def script(bus=BUS, gen=GEN, branch=BRANCH):
    def table(name, rows):
        return f"mpc.{name} = [\n" + "".join("\t" + "\t".join(map(str, row)) + ";\n" for row in rows) + "];\n"

    head = "function mpc = two\n% it's 100% made up\nmpc.version = '2';\nmpc.baseMVA = 100;\n"
    return head + table("bus", bus) + table("gen", gen) + table("branch", branch)


def two_bus_voltage(x, p=0.5, q=0.2):
    """The upper root of V⁴ + (2qx − 1)V² + x²(p² + q²) = 0."""
    return np.sqrt(0.5 - q * x + np.sqrt((0.5 - q * x) ** 2 - x**2 * (p**2 + q**2)))


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n\t", "\n").replace("\t", ", "),
        lambda text: text.replace(";\n\t", "; "),
        lambda text: text.replace("\t50\t", "\t50 ... more\n\t"),
        lambda text: text + "%{\nmpc.bus(:, 3) = 0;\n%}\n% mpc.bus = [1 2];\nend\n",
    ],
)
def test_matpower_script_against_the_two_bus_formula(tmp_path, respell):
    result = gridgnn.solve(write(tmp_path / "two.m", respell(script())), [[], [("branch", 2)]], tolerance_mva=1e-7)
    assert list(result.vm_pu.columns) == [30, 10]
    np.testing.assert_allclose(result.vm_pu[10], [two_bus_voltage(0.1), two_bus_voltage(0.2)], atol=1e-8)
    assert result.loading_percent["branch", 3].isna().all()


def test_emergency_ratings_apply_after_an_outage_and_default_to_rate_a(tmp_path):
    result = gridgnn.solve(write(tmp_path / "two.m", script()), "n-1-branches")
    assert list(result.summary.contingency) == ["branch 1 (30-10)", "branch 2 (10-30)"]
    assert list(result.summary.status) == ["violation", "secure"]  # 57 MVA against 40, and against 60
    assert list(result.violations.limit) == [100]


def test_matpower_binary(tmp_path):
    savemat(tmp_path / "two.mat", {"mpc": {"baseMVA": 100, "bus": BUS, "gen": GEN, "branch": BRANCH}})
    assert gridgnn.solve(tmp_path / "two.mat", tolerance_mva=1e-7).vm_pu[10][0] == pytest.approx(two_bus_voltage(0.1))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (script() + "for k = 1:2\n mpc.bus(k, 3) = 0;\nend\n", "line 17: a block of for.*savecase"),
        (script() + "mpc = scale_load(2, mpc);\n", "scale_load is not evaluated"),
        (script() + "system('ls');\n", "system is not evaluated"),
        (script() + "mpc.branch(3, :) = [];\n", "deleting part of mpc.branch"),
        (script() + "mpc.bus(3, 3) = 1;\n", "outside 1 to 2"),
        (script() + "mpc.bus = mpc.bus * mpc.bus';\n", "between matrices"),
        (script() + "end\nmpc.baseMVA = 10;\n", "line 18"),
        (script() + "a = 1:1e12;\n", "limit"),
        (script() + "a = " + "(" * 5000, "nested too deeply"),
        (script() + "mpc.bus3p = [1 2 3];\n", "three-phase part .mpc.bus3p"),
        (script().replace("\t50\t", "\t"), "line 7: this row has 12 values"),
        (script().replace("\t50\t", "\tNaN\t"), "row 2 of mpc.bus has an impossible PD"),
        (script() + "if 1\n a = 1;", "an if has no end"),
        (script() + "mpc.branch(1, 11) = 2;", "impossible BR_STATUS"),
        (script()[:-4], "ends too early"),
        (script(bus=[BUS[0], BUS[1], BUS[1]]), "bus 10 stands twice"),
        (script(gen=[[31, *GEN[0][1:]]]), "gen 1 is at bus 31"),
        (script().replace("mpc.gen ", "mpc.other "), "no mpc.gen"),
        (script(bus=[row[:9] for row in BUS]), "9 columns"),
        ("", "not a MATPOWER case"),
    ],
)
def test_unreadable_scripts_are_refused(tmp_path, text, cause):
    with pytest.raises(GridError, match=cause):
        gridgnn.load_grid(write(tmp_path / "bad.m", text))


@pytest.mark.parametrize("name", ["bad.json", "bad.mat", "bad.m", "bad.p", "bad.xlsx"])
def test_damaged_and_foreign_files_are_named(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(GridError, match=name):
        gridgnn.load_grid(tmp_path / name)


def test_json_with_controllers_and_odd_names(tmp_path):
    net = switches_and_transformers()
    net.bus.loc[7, "name"] = '{"Süd" <b>'
    ConstControl(net, "load", "p_mw", 2)
    pp.to_json(net, str(tmp_path / "net.json"))
    assert_agrees(gridgnn.solve(tmp_path / "net.json", **EXACT), 0, runpp(net))
    assert '{"Süd" <b>' in gridgnn.load_grid(tmp_path / "net.json").buses.name


def test_json_of_an_older_pandapower_keeps_its_taps(tmp_path):
    net, old = switches_and_transformers(), switches_and_transformers()
    old.version = old.format_version = "2.14.0"
    old.trafo = old.trafo.drop(columns="tap_changer_type").assign(tap_phase_shifter=False)
    old.trafo3w = old.trafo3w.drop(columns="tap_changer_type")
    pp.to_json(old, str(tmp_path / "old.json"))
    assert_agrees(gridgnn.solve(tmp_path / "old.json", **EXACT), 0, runpp(net))


@pytest.mark.parametrize("place", ["top", "cell", "escaped cell"])
def test_json_imports_nothing(tmp_path, monkeypatch, place):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    content, planted = json.loads(pp.to_json(ring())), {"_module": "planted", "_class": "Thing", "_object": "{}"}
    table = json.loads(content["_object"]["bus"]["_object"])
    if place == "top":
        content["_object"]["extra"] = planted
    else:
        table["data"][0][0] = planted
    text = json.dumps(table)
    content["_object"]["bus"]["_object"] = text.replace("_module", "\\u005fmodule") if "escaped" in place else text
    with pytest.raises(GridError, match=r"planted\.Thing"):
        gridgnn.load_grid(write(tmp_path / "net.json", json.dumps(content)))
    assert "planted" not in sys.modules


def test_json_reads_no_other_file(tmp_path):
    content = json.loads(pp.to_json(ring()))
    content["_object"]["bus"]["_object"] = str(write(tmp_path / "other.json", content["_object"]["bus"]["_object"]))
    with pytest.raises(GridError, match="another file"):
        gridgnn.load_grid(write(tmp_path / "net.json", json.dumps(content)))


def test_a_grid_survives_its_archive():
    grid = gridgnn.load_grid(switches_and_transformers())
    assert Grid.from_bytes(grid.to_bytes()).content_hash == grid.content_hash


def test_matpowers_own_solution(reference):
    solution = loadmat(reference / "solved/soln9_pf.mat")
    result = gridgnn.solve(reference / "solved/t_case9_pfv2.m", **EXACT)
    np.testing.assert_allclose(result.vm_pu.iloc[0], solution["bus_soln"][:, 7], atol=1e-6)
    np.testing.assert_allclose(result.va_degree.iloc[0], solution["bus_soln"][:, 8], atol=1e-5)
    branch = solution["branch_soln"]
    mva = np.maximum(np.hypot(branch[:, 13], branch[:, 14]), np.hypot(branch[:, 15], branch[:, 16]))
    np.testing.assert_allclose(
        result.loading_percent.iloc[0], 100 * mva / np.where(branch[:, 5], branch[:, 5], np.nan), atol=1e-4
    )


def test_another_tools_solved_states(reference, tmp_path):
    tables = [
        pd.read_parquet(reference / f"solved/case24_ieee_rts/{name}_data.parquet") for name in ("bus", "gen", "branch")
    ]
    for scenario in tables[0].scenario.unique():
        bus, gen, branch = (table[table.scenario == scenario] for table in tables)
        kind, vm = 1 + bus.PV + 2 * bus.REF, bus.set_index("bus").Vm
        bus_rest, gen_zeros = np.tile([1, 1, 0, 1, 1, 2, 0], (24, 1)), np.zeros((len(gen), 2))
        ends, ratings = branch[["from_bus", "to_bus"]] + 1, np.zeros((len(branch), 3))
        case = {
            "baseMVA": 100,
            "bus": np.c_[bus.bus + 1, kind, bus.Pd, bus.Qd, 100 * bus.GS, 100 * bus.BS, bus_rest],
            "gen": np.c_[
                gen.bus + 1, gen.p_mw, gen.q_mvar, gen_zeros, vm[gen.bus], gen.p_mw, gen.in_service, gen_zeros
            ],
            "branch": np.c_[ends, branch[["r", "x", "b"]], ratings, branch[["tap", "shift", "br_status"]]],
        }
        savemat(tmp_path / "state.mat", {"mpc": case})
        result = gridgnn.solve(tmp_path / "state.mat", **EXACT)
        np.testing.assert_allclose(result.vm_pu.iloc[0], bus.Vm, atol=1e-6)
        np.testing.assert_allclose(result.va_degree.iloc[0], bus.Va, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "pglib_opf_case14_ieee.m",
        "pglib_opf_case118_ieee.m",
        "pglib_opf_case1354_pegase.m",
        "case_ACTIVSg200.m",
        "case_ACTIVSg2000.m",
        "ieee14.mat",
    ],
)
def test_public_grids_balance_in_pypowers_equations(reference, name):
    """PYPOWER's admittance matrix, from the raw tables, must accept our voltages."""
    from matpowercaseframes import CaseFrames
    from pandapower.pypower.makeYbus import makeYbus

    path = reference / "grids" / name
    case = loadmat(path, simplify_cells=True)["mpc"] if name.endswith(".mat") else CaseFrames(str(path)).to_dict()
    bus, gen, branch = (np.array(case[key], dtype=float) for key in ("bus", "gen", "branch"))
    row_of, gen = pd.Index(bus[:, 0]).get_indexer, gen[gen[:, 7] > 0]
    branch = np.c_[row_of(branch[:, 0]), row_of(branch[:, 1]), branch[:, 2:13], np.zeros((len(branch), 13))]
    result = gridgnn.solve(path, **EXACT)
    v = (result.vm_pu.iloc[0] * np.exp(1j * np.radians(result.va_degree.iloc[0]))).to_numpy()
    error = v * (makeYbus(100, bus, branch)[0] @ v).conj() * 100 + bus[:, 2] + 1j * bus[:, 3]
    np.subtract.at(error, row_of(gen[:, 0]), gen[:, 1] + 1j * gen[:, 2])
    held = np.isin(bus[:, 0], gen[:, 0]) & (bus[:, 1] > 1)  # a generator bus without a generator is a load bus
    assert max(np.abs(error.real[bus[:, 1] != 3]).max(), np.abs(error.imag[~held]).max()) < 1e-5
    np.testing.assert_allclose(np.abs(v)[row_of(gen[:, 0])], gen[:, 5], atol=1e-9)


@pytest.mark.parametrize("name", ["pglib_opf_case300_ieee.m", "pglib_opf_case500_goc.m"])
@pytest.mark.filterwarnings("ignore:.*so bus 272 is the slack")
def test_a_stored_dispatch_without_a_solution_is_shared_first(name, reference):
    grid = gridgnn.load_grid(reference / "grids" / name)
    assert gridgnn.solve(grid, **EXACT).summary.status[0] == "diverged"
    shared = gridgnn.solve(grid).summary.iloc[0]
    assert shared.status == "violation" and shared.redispatch_mw > 1000 and shared.max_mismatch_mva < 0.1


def test_the_steps_that_have_a_solution_are_solved_when_the_stored_one_has_none(tmp_path):
    heavy = write(tmp_path / "heavy.m", script().replace("\t50\t20\t", "\t5000\t2000\t"))
    result = gridgnn.solve(heavy, profiles=pd.Series([1, 0.01]), **EXACT)
    assert result.summary.status[0] == "diverged" and result.vm_pu[10][1] == pytest.approx(two_bus_voltage(0.1))


@pytest.mark.parametrize(
    ("name", "lowest"),
    [
        ("case33bw", 0.9131),
        ("case141", 0.9279),
        ("case533mt_hi", 0.9587),
        ("case_RTS_GMLC", 0.9506),
        ("t_case9_pf", 0.9576),
    ],
)
@pytest.mark.filterwarnings("ignore:.*DC lines")
def test_matpowers_own_cases_have_matpowers_lowest_voltage(name, lowest, reference):
    assert gridgnn.solve(reference / f"grids/{name}.m", **EXACT).vm_pu.min(axis=None) == pytest.approx(lowest, abs=5e-5)


@pytest.mark.parametrize(
    "text",
    [
        script().replace("\t50\t", "\t100/2\t"),
        script().replace("\t50\t20", "\t60 - 10 +20"),
        script().replace("\t50\t20", "\t(-2^2 + 54), 2^-1*40"),
        script().replace("\t50\t20", "\t5e4\t2e4")
        + "define_constants;\nmpc.bus(:, [PD QD]) = mpc.bus(:, PD:QD) / 1e3;",
        script().replace("\t20\t", "\t0\t")
        + "[~, ~, ~, ~, ~, ~, P, Q] = idx_bus; mpc.bus(end, Q) = mpc.bus(2, P) * tan(atan(0.4));",
        script() + "fixed = 0;\nif fixed\n for k = 1:2, x(end) = f(k); end\nelseif ~fixed\n a = 1;\nelse\n g();\nend",
        script().replace("\t50\t", "\t1\t") + "k = mpc.bus(:, 2) == 1; mpc.bus(k, 3) = 50; return\nmpc.baseMVA = 1;",
        script() + 'mpc.bus_name = {\'A{1}\'; "B""s %"};\nmpc.name = "demo";\n# a comment\nendfunction\n',
        script() + "%{\n%{\n%}\nmpc.baseMVA = 1;\n%}\n",
        script().replace("mpc", "grid"),
        script().replace("function mpc", "function [baseMVA, bus, gen, branch]").replace("mpc.", ""),
    ],
)
def test_arithmetic_is_evaluated_as_in_matlab(tmp_path, text):
    result = gridgnn.solve(write(tmp_path / "two.m", text), **EXACT)
    assert result.vm_pu[10][0] == pytest.approx(two_bus_voltage(0.1))


def test_a_dc_line_carries_its_power_and_holds_its_voltage(tmp_path):
    dcline = "mpc.dcline = [30 10 1 32 0 0 0 1 0.99 0 50 -99 99 -99 99 0.4 0.05];"
    with pytest.warns(UserWarning, match="DC lines carry"):
        result = gridgnn.solve(write(tmp_path / "dc.m", script() + dcline), **EXACT)
    assert result.summary.slack_p_mw[0] == pytest.approx(52) and result.vm_pu[10][0] == pytest.approx(0.99)
    assert result.va_degree[10][0] == pytest.approx(-np.degrees(np.arcsin(0.2 * 0.1 / 0.99)))


def test_pandapowers_export_keeps_its_iron_losses_and_refuses_its_svc(tmp_path):
    net = pn.simple_four_bus_system()
    net.trafo["pfe_kw"], net.trafo["i0_percent"] = 20.0, 9.0
    to_mpc(net, str(tmp_path / "net.mat"), init="flat")
    result = gridgnn.solve(tmp_path / "net.mat", **EXACT)
    assert result.summary.slack_p_mw[0] == pytest.approx(runpp(net).res_ext_grid.p_mw[0])
    pp.create_svc(net, 3, 1, -10, 1.0, 90)
    to_mpc(net, str(tmp_path / "net.mat"), init="flat")
    with pytest.raises(GridError, match=r"mpc\.svc"):
        gridgnn.load_grid(tmp_path / "net.mat")


def test_an_old_file_with_a_controller_and_an_odd_name_is_read(tmp_path):
    net = ring()
    ConstControl(net, "load", "p_mw", net.load.index[0])
    net.line.loc[30, "name"] = name = r'[old] "Nord" C:\user\x'
    net.format_version = net.version = "3.0.0"
    pp.to_json(net, str(tmp_path / "old.json"))
    with pytest.warns(UserWarning, match="Controllers in service are ignored"):
        grid = gridgnn.load_grid(tmp_path / "old.json")
    assert name in grid.elements.name
    assert_agrees(gridgnn.solve(grid, **EXACT), 0, runpp(ring()))


def test_files_of_another_kind_say_what_they_are(tmp_path):
    (tmp_path / "new.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM" + bytes(400))
    for path, cause in ((tmp_path / "new.mat", "format 7.3"), (write(tmp_path / "a.json", "[1]"), "not a pandapower")):
        with pytest.raises(GridError, match=cause):
            gridgnn.load_grid(path)
