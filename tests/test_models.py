"""One suite over all models."""

import copy
import hashlib
import json
from dataclasses import replace

import numpy as np
import pandapower as pp
import pandapower.networks as pn
import pytest
import torch

import gridgnn
from gridgnn.models import BASELINES, DirectModel, FeedbackModel, Refiner, load_model
from gridgnn.models.accuracy import scenario_errors
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.checkpoint import SHIPPED_FOLDER, SHIPPED_NAMES, SHIPPED_REFINERS, best_shipped
from gridgnn.models.encoder import Encoder
from gridgnn.models.extrapolation import extrapolated
from gridgnn.models.features import base_features
from gridgnn.models.grid_tensors import tensors_of
from gridgnn.models.power import edge_flows, mean_mismatch_mva, mismatch
from gridgnn.nn.linalg.backend import plain_torch
from gridgnn.powerflow.judge import surplus
from tests.grids import AWKWARD, every_element, labelled_batch, ring, runpp, shaken

pytestmark = pytest.mark.usefixtures("quick_scenarios")


class Unguarded(FeedbackModel):
    """With random weights, the guard would hand back the start and hide the network."""

    def forward(self, batch):
        return self.unguarded(batch, self.passes)[-1]


BLOCKS = ("standard", "residual", "consensus", "rational")
NETWORKS = {
    **{block: lambda block=block: DirectModel(block, 8, 2) for block in BLOCKS},
    **{f"{block} with feedback": lambda block=block: Unguarded(block, 16, 2, passes=2) for block in BLOCKS},
    "flat single read-out": lambda: Unguarded("consensus", 8, 2, feedback=False, passes=1),
    "feedback from the intact grid": lambda: Unguarded("rational", 8, 2, "intact", passes=2),
    "refiner": lambda: Refiner(width=8),
    "refiner with a bank": lambda: Refiner("rational", width=8, shifts=3, sweeps=2),
    "refiner per scenario": lambda: Refiner(width=8, context="scenario", sweeps=2),
}
each_network = pytest.mark.parametrize("name", NETWORKS)
COLUMNS = ("p", "q", "vm_set", "role", "branch_on", "impedance_factor")


@pytest.fixture(scope="module", params=[0.0, 0.2], ids=["stored impedances", "own impedances"])
def batch(request):
    return labelled_batch("case14", 150, outages=(0, 3), generator_outages=0.3, impedance_spread=request.param)


def close(a, b, mask, atol=2e-5):
    for one, other in zip(a, b, strict=True):
        torch.testing.assert_close(one[mask], other[mask], atol=atol, rtol=0)


@each_network
def test_a_scenario_does_not_depend_on_its_batch(name, batch):
    model, some = (
        shaken(NETWORKS[name]()),
        GridBatch.of(batch.tensors, {c: values[..., 5:8].copy() for c, values in batch.arrays(*COLUMNS).items()}),
    )
    close(model(some), (values[:, 5:8] for values in model(batch)), some.node_mask)


@each_network
def test_relabelling_buses_permutes_the_answer(name, batch):
    grid, order = batch.tensors.grid, np.random.default_rng(0).permutation(14)
    new = np.argsort(order)
    moved = replace(
        grid, nodes=grid.nodes.rows(order), branches=replace(grid.branches, ends=new[grid.branches.ends]),
        buses=replace(grid.buses, node=new[grid.buses.node]), units=replace(grid.units, node=new[grid.units.node]),
    )  # fmt: skip
    permuted = GridBatch.of(tensors_of(moved), batch.arrays(*COLUMNS) | {c: batch[c][order] for c in COLUMNS[:4]})
    model = shaken(NETWORKS[name]())
    close(model(permuted), (values[order] for values in model(batch)), permuted.node_mask, atol=1e-4)


@each_network
@pytest.mark.parametrize("with_gradients", [True, False])
def test_the_gpu_path_equals_the_cpu_kernels(name, batch, with_gradients):
    results, model = [], shaken(NETWORKS[name](), 0.05)
    for backend in (plain_torch, torch.enable_grad):
        with backend(), torch.set_grad_enabled(with_gradients):
            results.append(voltages := model(batch))
            if with_gradients:
                loss = mean_mismatch_mva(batch, voltages).sqrt().mean()
                results.append(
                    torch.cat(
                        [
                            g.flatten()
                            for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
                        ]
                    )
                )
    close(results[0], results[-1 - with_gradients], batch.node_mask)
    if with_gradients:
        assert (results[1] - results[3]).norm() < 0.01 * results[3].norm()


@each_network
def test_the_gpu_path_copies_nothing_to_the_host(name, batch):
    """The meta device has no values: reading one, or mixing in a CPU tensor, fails."""
    on_device = copy.copy(batch).to("meta")
    model = NETWORKS[name]().to("meta")
    errors = scenario_errors(on_device, model(on_device))
    errors.sum().backward()
    assert errors.shape == (4, batch.num_scenarios) and errors.device.type == "meta"


@each_network
def test_mixed_precision_stays_out_of_the_physics(name, batch, monkeypatch):
    from gridgnn.nn.linalg.factor import Factor

    seen, solve = set(), Factor.solve
    monkeypatch.setattr(
        Factor, "solve", lambda self, rhs: seen.update({rhs.dtype, self.multipliers.dtype}) or solve(self, rhs)
    )
    with torch.autocast("cpu", torch.bfloat16):
        voltages = shaken(NETWORKS[name](), 0.02)(batch)
        assert mismatch(batch, voltages).p.dtype == voltages.vm.dtype == torch.float64
    assert seen <= {torch.float32} and (seen or "feedback" in name or "flat" in name)
    assert voltages.va.isfinite().all()


@pytest.mark.parametrize("block", BLOCKS)
def test_the_encoder_ignores_what_is_masked(block, batch):
    encoder, features = shaken(Encoder(block, 8, 3, sees_scenarios=True)), torch.randn(14, batch.num_scenarios, 8)
    noisy = torch.where(batch.node_mask[..., None], features, 100 * features)
    assert batch.islanded.any()
    close([encoder(batch, features)], [encoder(batch, noisy)], batch.node_mask)


@pytest.mark.parametrize("make", AWKWARD)
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_mismatch_equals_scipys_on_both_backends(make, spread):
    batch = labelled_batch(make(), 240, generator_outages=0.3, impedance_spread=spread)
    guess = Voltages(1 + 0.1 * torch.randn_like(batch.p), 20 * torch.randn_like(batch.p))
    expected = -surplus(batch.tensors.grid, batch.scenarios(), torch.polar(*guess).numpy())
    role = batch.role.numpy()
    for backend in (plain_torch, torch.no_grad):
        with backend():
            p, q = mismatch(batch, guess)
            np.testing.assert_allclose(
                p + 1j * q, expected.real * np.isin(role, (1, 2)) + 1j * expected.imag * (role == 1), atol=1e-10
            )


@pytest.mark.parametrize("per_volt", [False, True])
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_mismatch_gradients_equal_autograds(per_volt, spread):
    batch, gradients = labelled_batch(every_element(), 240, impedance_spread=spread), []
    guess, weights = (1 + 0.1 * torch.randn_like(batch.p), torch.randn_like(batch.p)), torch.randn(2, *batch.p.shape)
    for backend in (plain_torch, torch.enable_grad):
        with backend():
            voltages = Voltages(*(values.clone().requires_grad_() for values in guess))
            gradients.append(
                torch.autograd.grad((torch.stack(mismatch(batch, voltages, per_volt)) * weights).sum(), voltages)
            )
    torch.testing.assert_close(*gradients)


def test_flows_equal_pandapowers():
    tensors, solved = tensors_of(gridgnn.load_grid(ring())), runpp(ring()).res_line
    flows = edge_flows(base_features(tensors).batch, Voltages(tensors.base_vm, tensors.base_va))[:, 0] * 10
    expected = np.r_[solved.p_from_mw + 1j * solved.q_from_mvar, solved.p_to_mw + 1j * solved.q_to_mvar]
    np.testing.assert_allclose(flows, expected, atol=1e-6)


def test_errors_count_unknowns_on_supplied_buses_only(batch):
    vm = torch.where(batch.role == 1, batch.vm + 0.01, 7.0)
    va = torch.where((batch.role == 1) | (batch.role == 2), batch.va + 2 * torch.pi + torch.pi / 180, 7.0)
    errors = scenario_errors(batch, Voltages(vm, va))
    np.testing.assert_allclose(errors[:2].T, np.tile([0.01, 1.0], (batch.num_scenarios, 1)))


def test_the_untrained_refiner_is_fast_decoupled_and_that_is_pypowers(batch):
    close(
        Refiner(magnitudes_first=False, extrapolate=False)(batch),
        BASELINES["fast-decoupled"]()(batch),
        batch.node_mask,
        atol=1e-6,
    )
    from pandapower.pypower.makeB import makeB

    from gridgnn.models.decoupled import ANGLE, MAGNITUDE, DecoupledSystems

    internal = runpp(pn.case14())._ppc["internal"]
    matrices = makeB(internal["baseMVA"], internal["bus"], internal["branch"].real, 2)
    systems = DecoupledSystems(base_features(batch.tensors).batch)
    for which, matrix in zip((ANGLE, MAGNITUDE), matrices, strict=True):
        free = systems.free[which][:, 0]
        inverse = systems.resolvent(which)(torch.eye(14)[..., None])[free][:, free, 0]
        np.testing.assert_allclose(inverse, np.linalg.inv(matrix.toarray()[free][:, free]), atol=1e-6)


def test_fast_decoupled_takes_each_scenarios_own_impedances():
    batch = labelled_batch("case14", 1, impedance_spread=0.5)
    grid, (r, x) = batch.tensors.grid, batch.impedance_factor.numpy()
    impedance = grid.branches.impedance.real * r + 1j * grid.branches.impedance.imag * x
    edited = tensors_of(replace(grid, branches=replace(grid.branches, impedance=impedance)))
    pair = batch, GridBatch.of(edited, batch.arrays(*COLUMNS[:5]))
    close(*(load_model("fast-decoupled")(own, 1, own.flat_start()) for own in pair), batch.node_mask, atol=1e-6)


@pytest.mark.parametrize("make", AWKWARD)
def test_the_solution_is_a_fixed_point_whatever_the_gates(make):
    batch = labelled_batch(make(), 40, generator_outages=0.3)
    start = Voltages(torch.where(batch.node_mask, batch.vm, 1), batch.va)
    close(shaken(Refiner(shifts=2, sweeps=2))(batch, start=start), start, batch.node_mask, atol=1e-6)


@pytest.mark.parametrize("make", [pn.case14, pn.case89pegase])
def test_the_dc_baseline_is_pandapowers(make):
    pp.rundcpp(net := make(), numba=False)
    np.testing.assert_allclose(
        gridgnn.solve(net, model="dc", verify=False).va_degree.iloc[0], net.res_bus.va_degree, atol=1e-4
    )


def test_the_no_outage_baseline_ignores_the_outage():
    result = gridgnn.solve(ring(), [[("line", 3)]], model="no-outage", verify=False)
    np.testing.assert_allclose(result.va_degree.iloc[0], runpp(ring()).res_bus.va_degree, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "grid", "outages", "most", "times_lower"),
    [
        ("case118", "case118", (0, 2), 2e-4, 10),
        ("case118", "case118", (4, 5), 1e-3, 3),
        ("case14", "case14", (0, 2), 1e-3, 10),
        ("general", "case118", (0, 2), 1e-3, 2),
    ],
)
@torch.no_grad()
def test_shipped_models_meet_their_targets(model, grid, outages, most, times_lower):
    batch = labelled_batch(grid, 10_000, seed=11, outages=outages)
    ours, classical = (
        mean_mismatch_mva(batch, load_model(m)(batch))[~batch.islanded].mean() for m in (model, "fast-decoupled")
    )
    assert ours < min(most, classical / times_lower)


@pytest.mark.parametrize("model", SHIPPED_REFINERS)
@pytest.mark.parametrize(
    "grid", ["case145", "create_cigre_network_lv", "mv_oberrhein", "example_multivoltage", "GBreducednetwork"]
)
@torch.no_grad()
def test_no_scenario_of_an_unlike_grid_is_worse_than_fast_decoupled(model, grid):
    batch = labelled_batch(grid, 60, load_range=(0.95, 1.05), spread=0.05)
    ours, classical = (mean_mismatch_mva(batch, load_model(m)(batch)) for m in (model, "fast-decoupled"))
    assert (ours <= classical)[classical.isfinite()].all() and classical.isfinite().any()


def test_the_manifest_describes_the_shipped_files():
    manifest = json.loads((SHIPPED_FOLDER / "manifest.json").read_text())
    for name in SHIPPED_NAMES:
        content = (SHIPPED_FOLDER / f"{name}.ckpt").read_bytes()
        assert hashlib.sha256(content).hexdigest() == manifest[name]["sha256"] and len(content) < 1e6
    assert [best_shipped(gridgnn.load_grid(g)) for g in ("case14", "case118", ring())] == list(SHIPPED_REFINERS)
    for name in ("general", "rational-general", "consensus-general"):
        assert manifest[name]["trained_on"] == manifest["general"]["trained_on"]
        assert gridgnn.load_grid("case118").signature not in load_model(name).trained_on


def test_extrapolation_ends_an_iteration_with_two_error_modes():
    batch = labelled_batch("case14", 20, generator_outages=0.5)
    exact, free = torch.stack(batch.labels()), torch.stack(batch.unknowns())
    slow, alternating = 1e-5 * torch.randn(2, *exact.shape, dtype=torch.float64) * free
    answers = [Voltages(*(exact + 0.9**step * slow + (-0.5) ** step * alternating)) for step in range(3)]
    close(extrapolated(batch, answers), batch.labels(), batch.node_mask, atol=1e-7)


def test_extrapolation_is_never_worse_than_the_last_answer():
    batch = labelled_batch("case14", 50)
    exact = torch.stack(batch.labels())
    wild, near = (Voltages(*(exact + size * torch.randn_like(exact))) for size in (1.0, 0.01))
    for answers in ([wild, near], [near, wild], [near, near, near], [Voltages(*exact * torch.nan), wild, near]):
        before, after = (mean_mismatch_mva(batch, own) for own in (answers[-1], extrapolated(batch, answers)))
        assert (after <= before).all()
