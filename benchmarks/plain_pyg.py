"""`ConsensusGNN` with its feedback, written the plain PyG way: collated graphs, and an MLP over each edge's inputs."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MessagePassing, global_mean_pool
from torch_geometric.utils import scatter

from gridgnn.models.batch import GridBatch
from gridgnn.models.coupling_kernels import FEEDBACK_FEATURES
from gridgnn.models.power import edge_admittances
from gridgnn.models.stack import mlp
from gridgnn.models.surroundings import EDGE_FEATURES, NODE_FEATURES, Surroundings
from gridgnn.nn.linalg.laplacian import Graphs, largest_eigenvalue


def as_data_objects(batch: GridBatch) -> list[Data]:
    """With the features and admittances ready made, which our side computes in every step."""
    around = Surroundings.of(batch)
    start = torch.stack(batch.flat_start(), dim=1)
    admittances = torch.view_as_complex(torch.stack(edge_admittances(batch), dim=1)).expand(-1, -1, batch.num_scenarios)
    by_node = {
        "x": around.nodes.transpose(1, 2),
        "y": torch.stack(batch.labels(), dim=1),
        "start": start,
        "power": torch.complex(batch.p, batch.q),
        "shunt": torch.view_as_complex(batch.tensors.shunt).expand_as(batch.p),
        "typical": around.typical.expand_as(batch.p).unsqueeze(1),
    } | {name: getattr(around, name) for name in ("stiffness", "free", "along", "across")}
    return [
        Data(
            edge_index=batch.edge_index[:, on],
            edge_attr=around.edges[on, s],
            admittance=admittances[on, :, s],
            **{name: values[..., s].clone() for name, values in by_node.items()},
        )
        for s, on in enumerate(batch.edge_mask.T)
    ]


class PlainConsensus(MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__(aggr="sum")
        self.phi = nn.Sequential(nn.Linear(2 * width + EDGE_FEATURES, width), nn.ReLU(), nn.Linear(width, width))
        self.gate = nn.Linear(2 * width, 1)
        self.norm = nn.LayerNorm(width)
        self.w_m, self.w_c = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.alpha = nn.Parameter(torch.tensor(-3.0))

    def forward(self, h: Tensor, data: Batch, clip: Tensor) -> Tensor:
        m = self.propagate(data.edge_index, h=h, e=data.edge_attr)
        correction = self.w_c(global_mean_pool(h, data.batch)[data.batch] - h)
        alpha = torch.minimum(nn.functional.softplus(self.alpha), clip)
        return self.norm(h + self.gate(torch.cat([h, m], dim=1)).sigmoid() * self.w_m(m) + alpha * correction)

    def message(self, h_i: Tensor, h_j: Tensor, e: Tensor) -> Tensor:
        return self.phi(torch.cat([h_i, h_j, e], dim=1))


class PlainFeedback(nn.Module):
    def __init__(self, width: int, layers: int, passes: int) -> None:
        super().__init__()
        self.passes = passes
        self.embed_nodes = mlp(NODE_FEATURES, width, width)
        self.embeddings = nn.ModuleList(nn.Linear(FEEDBACK_FEATURES, width, bias=False) for _ in range(layers))
        self.blocks = nn.ModuleList(PlainConsensus(width) for _ in range(layers))
        self.heads = nn.ModuleList(nn.Linear(width, 6) for _ in range(layers))
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def loss(self, data: Batch) -> Tensor:
        ones = torch.ones(data.num_edges, 1)
        clip = 0.9 / largest_eigenvalue(data.edge_index, ones, data.num_nodes, Graphs.of(data.batch), 5)[data.batch]
        embedding = self.embed_nodes(data.x)
        longest = torch.tensor([1.0, 0.1])
        vm, va = data.start.unbind(1)
        last = torch.zeros(data.num_nodes, 2)
        total = 0.0
        for _ in range(self.passes):
            h = embedding
            for embed, block, head in zip(self.embeddings, self.blocks, self.heads, strict=True):
                error = (_mismatch(data, vm, va) / vm.unsqueeze(1)).float() / data.typical
                strain = error / data.stiffness
                magnitude = vm.float().unsqueeze(1)
                own = strain * data.along + strain.flip(1) * data.across
                size = global_mean_pool((error * strain).sum(1, keepdim=True), data.batch).sqrt()[data.batch]
                momentum = 0.3 * last / size
                softened = momentum * torch.rsqrt(1 + momentum.abs())
                features = torch.cat([error / size, own / size, softened, 10 * (magnitude - 1), (3 * size).tanh()], 1)
                h = block(h + embed(features), data, clip)
                direct, own_gate, last_gate = head(h).chunk(3, dim=1)
                last = ((3 * size * direct + own_gate * own + last_gate * last) / longest).tanh() * longest * data.free
                vm = vm * (1 + last[:, 1])
                va = va + last[:, 0]
            errors = 500 * (vm - data.y[:, 0]).abs() + (va - data.y[:, 1]).abs().rad2deg()
            errors = errors + 2 * _mismatch(data, vm, va).norm(dim=1)
            total = total / 2 + (global_mean_pool(errors.unsqueeze(1), data.batch) ** 0.35).mean().log()
        return total


def _mismatch(data: Batch, vm: Tensor, va: Tensor) -> Tensor:
    voltage = torch.polar(vm, va)
    other, at = data.edge_index
    by_edge = data.admittance[:, 0] * voltage[at] + data.admittance[:, 1] * voltage[other]
    current = torch.view_as_complex(scatter(torch.view_as_real(by_edge), at, dim_size=len(vm))) + data.shunt * voltage
    return torch.view_as_real(data.power - voltage * current.conj()) * data.free
