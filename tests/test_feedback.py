"""The flat start, the feedback's guard, and the Newton baselines."""

import copy
from dataclasses import replace

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import spsolve

import gridgnn
from gridgnn.datasets.recipe import WIDE
from gridgnn.grid.flat_start import flat_angles
from gridgnn.models import FeedbackModel, load_model
from gridgnn.models.batch import GridBatch
from gridgnn.models.bound_feedback import BoundFeedback
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.models.power import mean_mismatch_mva
from gridgnn.powerflow import judge
from gridgnn.training.soap import Soap
from tests.conftest import TINY, cli, error_of
from tests.grids import AWKWARD, labelled_batch, ring, runpp, shaken

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
GENERAL = ("rational-general", "consensus-general")


def very_short_lines():
    net = pn.case14()
    net.line.loc[[6, 7, 11], "length_km"] *= [1e-5, 1e-3, 1e-4]
    return net


UNLIKE = [*AWKWARD, very_short_lines, pn.create_cigre_network_lv, pn.example_multivoltage, pn.case145]


@pytest.fixture(scope="module", params=UNLIKE, ids=lambda make: make.__name__)
def unlike(request):
    return labelled_batch(request.param(), 24, load_range=(0.95, 1.05), spread=0.05, impedance_spread=0.1)


@torch.no_grad()
def test_no_answer_is_nan_or_worse_than_its_start(unlike):
    wild = [shaken(FeedbackModel(block, layers=2, passes=3), 3.0) for block in ("consensus", "rational")]
    at_start = mean_mismatch_mva(unlike, unlike.flat_start())
    for model in (*map(load_model, GENERAL), *wild):
        answer = model(unlike)
        assert torch.stack(answer).isfinite().all() and (mean_mismatch_mva(unlike, answer) <= at_start).all()


@pytest.mark.parametrize("make", [gridgnn.ConsensusGNN, gridgnn.RationalGNN])
def test_gradients_stay_finite(make, unlike):
    module = shaken(make(layers=2), 0.3)
    module.training_loss(unlike).backward()
    assert all(own.grad.isfinite().all() for own in module.parameters() if own.requires_grad)


@torch.no_grad()
def test_very_short_lines_do_not_stop_the_rational_model():
    batch = labelled_batch(very_short_lines(), 40)
    assert mean_mismatch_mva(batch, load_model("rational-general")(batch)).median() < 1e-5


@given(st.lists(st.sampled_from([0, 30, 150, -210, 330]), min_size=2, max_size=2), st.floats(-170, 170))
def test_the_flat_start_is_the_solution_without_load(shifts, reference):
    net = pp.create_empty_network()
    buses = [pp.create_bus(net, kv) for kv in (110, 20, 20, 0.4)]
    pp.create_ext_grid(net, buses[0], va_degree=reference)
    for high, low, shift in ((0, 1, shifts[0]), (0, 2, shifts[0] - 360), (2, 3, shifts[1])):
        pp.create_transformer_from_parameters(net, high, low, 1, *net.bus.vn_kv[[high, low]], 1, 6, 0, 0, shift)
    pp.create_line_from_parameters(net, 1, 2, 1, 0.1, 0.1, 0, 1)
    expected = np.radians(reference - np.array([0, shifts[0], shifts[0], sum(shifts)]))
    np.testing.assert_allclose(np.exp(1j * flat_angles(gridgnn.load_grid(net))), np.exp(1j * expected), atol=1e-9)


@torch.no_grad()
def test_an_answer_depends_on_the_scenario_alone():
    """Its impedances may as well be the grid's own, and the grid's stored dispatch need have no solution."""
    batch, model = labelled_batch("case14", 1, outages=(1, 1), impedance_spread=0.3), load_model("rational-general")
    grid, (r, x) = batch.tensors.grid, batch.impedance_factor.numpy()
    impedance = grid.branches.impedance.real * r + 1j * grid.branches.impedance.imag * x
    units = replace(grid.units, p_mw=100 * grid.units.p_mw)
    other = replace(grid, branches=replace(grid.branches, impedance=impedance), units=units)
    same = GridBatch.of(tensors_of(other), batch.arrays("p", "q", "vm_set", "role", "branch_on"))
    torch.testing.assert_close(model(same, passes=1), model(batch, passes=1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "grid", "sampling", "most"),
    [
        ("rational-general", "118", {}, 3e-3),
        ("rational-general", "118", {"near_collapse": 1.0}, 0.1),
        ("consensus-general", "118", {}, 0.1),
        ("consensus-general", "14", {}, 3e-3),
    ],
)
@torch.no_grad()
def test_shipped_models_on_wide_data(model, grid, sampling, most, reference):
    file = reference / f"grids/pglib_opf_case{grid}_ieee.m"
    batch = labelled_batch(file, 200, seed=11, **WIDE | {"near_collapse": 0.0} | sampling)
    assert mean_mismatch_mva(batch, load_model(model)(batch)).mean() < most


def test_more_passes_can_be_asked_for_everywhere(capsys):
    cli("fit", "--model", "ResidualGNN", "--model.passes", 1, *TINY, "--trainer.max_steps", 100)
    assert gridgnn.ResidualGNN.load_from_checkpoint("runs", passes=7).network.passes == 7
    assert gridgnn.ResidualGNN.load_from_checkpoint("runs").network.passes == 1
    reports = [gridgnn.evaluate(["runs"], samples=30, passes=passes).tables["models"] for passes in (None, 6)]
    once, often = (table.set_index("model").mismatch_mva["ResidualGNN"] for table in reports)
    assert often < 0.8 * once
    printed = []
    for more in ([], ["--model.passes", 6]):
        capsys.readouterr()
        cli("test", "--ckpt_path", "runs", "--trainer.enable_progress_bar", "false", *more)
        printed.append(float(capsys.readouterr().out.partition("k=0")[2].split()[3]))
    assert printed[1] < 0.8 * printed[0]
    exact = runpp(ring()).res_bus.va_degree
    raw = [gridgnn.solve(ring(), [[]], verify=False, passes=passes).va_degree.iloc[0] for passes in (1, 20)]
    assert (raw[1] - exact).abs().max() < 1e-6 < (raw[0] - exact).abs().max()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit --model RationalGNN --model.passes 0", "passes must be above zero"),
        ("fit --model RationalGNN --model.feedback false --model.passes 3", "Only a model with feedback"),
        ("fit --model RationalGNN --model.activation wiggle", "wiggle"),
        ("evaluate general --passes 3", "Only a model with feedback"),
        ("evaluate rational-general --passes 100000", "passes is 1 to"),
        ("evaluate newton-0 --grid case9", "newton-N takes 1 to"),
        ("screen case9 --model general --passes 3", "Only a model with feedback"),
    ],
)
def test_mistakes_get_one_message(arguments, cause):
    assert cause in error_of(*arguments.split())


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_newton_n_is_the_textbook_iteration(steps):
    batch = labelled_batch("case14", 19, generator_outages=0.5, impedance_spread=0.2)
    ours, (vm, va) = load_model(f"newton-{steps}")(batch), (values.numpy() for values in batch.flat_start())
    for column in np.flatnonzero(~batch.islanded):
        grid, one = batch.tensors.grid, batch.scenarios().take([column])
        magnitude, angle = copy.deepcopy((vm[:, column], va[:, column]))
        unknown = np.r_[batch.va_unknown[:, column], batch.vm_unknown[:, column]]
        for _ in range(steps):
            voltage, step = magnitude * np.exp(1j * angle), np.zeros(28)
            surplus = judge.surplus(grid, one, voltage[:, None])[:, 0]
            jacobian = judge.jacobian(judge.admittance_matrix(grid, one), voltage)[unknown][:, unknown]
            step[unknown] = -spsolve(jacobian, np.r_[surplus.real, surplus.imag][unknown])
            angle, magnitude = angle + step[:14], magnitude * (1 + step[14:])
        np.testing.assert_allclose([values[:, column] for values in ours], [magnitude, angle], atol=2e-5)


def test_soap_solves_an_ill_conditioned_regression_that_adam_does_not():
    inputs = torch.randn(200, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8))[0]
    wanted, errors = inputs @ torch.randn(8, 3), []
    for optimiser in (Soap, torch.optim.Adam):
        weights = torch.zeros(8, 3, requires_grad=True)
        own = optimiser([weights], 0.1)
        for step in range(400):
            own.param_groups[0]["lr"] = 0.1 * (1 - step / 400)
            own.zero_grad()
            (loss := (inputs @ weights - wanted).square().mean()).backward()
            own.step()
        errors.append(loss.item())
    assert errors[0] < errors[1] / 100


@torch.no_grad()
def test_finished_scenarios_take_no_more_passes_and_keep_their_accuracy(monkeypatch):
    model = gridgnn.load_model("rational-general")
    batch = gridgnn.make_batch("case14", [[("line", line)] for line in range(12)])
    batch.p[:, 5] *= 50  # which has no solution
    sizes = []
    one_pass = BoundFeedback.one_pass
    monkeypatch.setattr(BoundFeedback, "one_pass", lambda *own: sizes.append(len(own[2])) or one_pass(*own))
    answer = model(batch, passes=40)
    assert len(sizes) == 40 and sizes[0] == 12 and sum(sizes) < 40 * 12 / 2
    is_solvable = torch.arange(12) != 5
    assert (mean_mismatch_mva(batch, answer)[is_solvable] < 1e-12).all()
    monkeypatch.setattr("gridgnn.models.feedback._FEW", -1)
    for early, late in zip(answer, model(batch, passes=40), strict=True):
        torch.testing.assert_close(early[:, is_solvable], late[:, is_solvable], atol=1e-12, rtol=0)
