"""`PowerFlowDataset`, the batch that a user's network gets, and the mismatch on both."""

import numpy as np
import pandapower.networks as pn
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

import gridgnn
from gridgnn.models.batch import Voltages
from gridgnn.models.graphs import as_graphs, as_labelled_graphs
from gridgnn.models.power import mean_mismatch_mva
from gridgnn.nn.linalg.backend import plain_torch
from tests.conftest import cli
from tests.grids import AWKWARD, labelled_batch, runpp

pytestmark = pytest.mark.usefixtures("no_page", "quick_scenarios")
AS_STORED = {"samples": 4, "outages": 0, "load_range": (1, 1), "spread": 0, "setpoint_spread_pu": 0}


def test_a_graph_holds_pandapowers_solution_and_admittances():
    dataset, net = gridgnn.PowerFlowDataset("case14", **AS_STORED), runpp(pn.case14())
    data = dataset[0]
    assert type(data) is Data and data.validate()
    np.testing.assert_allclose(data.y, np.c_[net.res_bus.vm_pu, np.radians(net.res_bus.va_degree)], atol=1e-6)
    ybus = torch.sparse_coo_tensor(data.ybus_index, torch.view_as_complex(data.ybus), check_invariants=True)
    expected = net._ppc["internal"]["Ybus"].toarray()
    np.testing.assert_allclose(ybus.to_dense() / net.sn_mva, expected, atol=1e-9)
    assert (data.x.shape[1], data.edge_attr.shape[1]) == (len(dataset.node_features), len(dataset.edge_features))
    other, at = data.edge_index
    ratio = torch.complex(*data.edge_attr[:, :2].T).numpy() / expected[at, other]
    np.testing.assert_allclose(ratio, ratio[0].real, rtol=1e-5)


def test_features_do_not_depend_on_the_base_power():
    (net := pn.case14()).sn_mva = 7
    first, second = (gridgnn.PowerFlowDataset(grid, samples=20)[3] for grid in ("case14", net))
    torch.testing.assert_close(first.to_dict(), second.to_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("make", AWKWARD)
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_the_networks_batch_is_what_pyg_collates_on_both_backends(make, spread):
    batch = labelled_batch(make(), 60, outages=(0, 3), generator_outages=0.3, impedance_spread=spread)
    graphs, found = as_labelled_graphs(batch), as_graphs(batch)
    with plain_torch():
        torch.testing.assert_close(found.to_dict(), as_graphs(batch).to_dict())
    collated = Batch.from_data_list(graphs)
    torch.testing.assert_close(found.to_dict() | {"y": collated.y}, collated.to_dict())
    assert [graph.num_nodes for graph in graphs] == batch.node_mask.sum(0).tolist()
    assert gridgnn.mismatch_loss(collated.y, collated) < 1e-3 * gridgnn.mismatch_loss(collated.start, collated)
    start = batch.flat_start()
    guess = Voltages(
        *(own + 0.05 * torch.randn_like(own) * free for own, free in zip(start, batch.unknowns(), strict=True))
    )
    answer = torch.stack(guess, dim=-1)[found.n_id, found.batch].where(found.unknown, torch.nan)
    torch.testing.assert_close(
        gridgnn.mismatch_loss(answer, found), mean_mismatch_mva(batch, guess).mean(), rtol=1e-4, atol=0
    )


def test_labels_lie_within_half_a_turn_of_the_start():
    (data,) = DataLoader(gridgnn.PowerFlowDataset("example_multivoltage", "test", samples=50), 100)
    assert (data.y - data.start).abs().max() < 1 and data.start.abs().max() > 3


def test_the_mismatch_has_the_gradient_of_finite_differences():
    data = gridgnn.PowerFlowDataset("case9", samples=4, wide=True)[1]
    assert torch.autograd.gradcheck(lambda v: gridgnn.mismatch_loss(v, data), data.start.double().requires_grad_())


@pytest.mark.parametrize(
    "transform", [T.AddSelfLoops(attr="edge_attr"), T.ToUndirected(), T.NormalizeFeatures(), T.AddRandomWalkPE(3, None)]
)
def test_a_transform_changes_the_graph_and_leaves_the_mismatch(transform):
    plain, changed = (gridgnn.PowerFlowDataset("case14", "val", own, samples=200) for own in (None, transform))
    before, after = (next(iter(DataLoader(dataset[5:], 8))) for dataset in (plain, changed))
    torch.testing.assert_close(after[2].to_dict(), transform(plain[7]).to_dict())
    torch.testing.assert_close(*(gridgnn.mismatch_loss(own.start, own) for own in (before, after)))


def test_a_folder_a_name_and_workers_give_the_same_graphs():
    cli("generate", "--grid", "case14", "--samples", 30, "--wide", "true", "--out", "data")
    named, stored = gridgnn.PowerFlowDataset("case14", samples=30, wide=True), gridgnn.PowerFlowDataset("data")
    (whole,) = DataLoader(stored, 30, num_workers=1)
    torch.testing.assert_close(whole.to_dict(), Batch.from_data_list(list(named)).to_dict())
    torch.testing.assert_close(named[-1].y, named[29].y)


def test_another_tools_folder(reference):
    for folder in sorted((reference / "solved/datakit").iterdir())[:2]:
        data = gridgnn.PowerFlowDataset(folder, "test")[0]
        assert gridgnn.mismatch_loss(data.y, data) < 1e-2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "training"}, "split is one of"),
        ({"sample": 3}, "no option 'sample'"),
        ({"grid": "."}, "not a dataset"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(gridgnn.GridGNNError, match=cause):
        gridgnn.PowerFlowDataset(**{"grid": "case14"} | options)
