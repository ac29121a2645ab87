"""A topology with its masks, in one layout whichever of the two the caller uses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import eigsh
from torch import Tensor

from gridgnn.caching import CacheOwner
from gridgnn.errors import SettingError, UnsupportedError, require
from gridgnn.nn.linalg.laplacian import Graphs, largest_eigenvalue, scatter_sum
from gridgnn.nn.linalg.operators import require_plain_autograd

BoundLayer = Callable[[Tensor], Tensor]  # a layer on one graph, as a function of h [nodes, scenarios, channels]
_SCENARIOS_FOR_LAMBDA_2 = 8


@dataclass(frozen=True)
class ActiveGraph(CacheOwner):
    """What the layers work on. `ActiveGraph.of` makes it from x, `edge_index` and the masks of a layer's call."""

    edge_index: Tensor  # [2, edges], both directions
    edge_on: Tensor  # [edges, scenarios] 1 where the edge and both its nodes are active, else 0
    node_on: Tensor  # [nodes, scenarios] 1 or 0
    graphs: Graphs
    node_count: Tensor  # [graphs, scenarios] the active nodes, and at least 1

    @classmethod
    def of(
        cls,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        edge_mask: Tensor | None = None,
        node_mask: Tensor | None = None,
    ) -> ActiveGraph:
        """For x of [nodes, channels] or [nodes, scenarios, channels]."""
        require_plain_autograd()
        if not isinstance(x, Tensor):
            raise UnsupportedError("x must be one tensor: the layers do not support bipartite graphs.")
        if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
            raise UnsupportedError(
                "edge_index must be [2, edges]: the layers do not support sparse adjacency matrices."
            )
        if edge_index.dim() != 2 or len(edge_index) != 2:
            raise SettingError(f"edge_index must be [2, edges], not {list(edge_index.shape)}.")
        require(x.dim() in (2, 3), f"x must be [nodes, channels] or [nodes, scenarios, channels], not {list(x.shape)}.")
        scenarios = x.shape[1] if x.dim() == 3 else 1
        dtype = torch.promote_types(x.dtype, torch.float32)

        def as_numbers(mask: Tensor | None, rows: int, name: str) -> Tensor:
            if mask is None:
                return x.new_ones(rows, scenarios, dtype=dtype)
            return per_scenario(mask, rows, scenarios, name).to(dtype)

        edge_on = as_numbers(edge_mask, edge_index.shape[1], "edge_mask")
        node_on = as_numbers(node_mask, len(x), "node_mask")
        if node_mask is not None:
            edge_on = edge_on * node_on.index_select(0, edge_index[0]) * node_on.index_select(0, edge_index[1])
        graphs = Graphs.of(batch)
        return ActiveGraph(edge_index.long(), edge_on, node_on, graphs, graphs.sum(node_on).clamp_min(1))

    def degree(self) -> Tensor:
        """[nodes, scenarios] active edges into each node."""
        return scatter_sum(self.edge_on, self.edge_index[1], len(self.node_on))

    def mean(self, x: Tensor) -> Tensor:
        """[graphs, scenarios, channels] over the active nodes of x, which is zero at the others."""
        return self.graphs.sum(x) / self.node_count.unsqueeze(-1)

    def masked(self, x: Tensor) -> Tensor:
        """x [nodes, scenarios, channels] with zeros at inactive nodes."""
        return x * self.node_on.unsqueeze(-1).to(x.dtype)

    def disagreement(self, x: Tensor) -> Tensor:
        """[graphs, scenarios] mean squared distance of the active nodes from their mean."""
        spread = self.masked(x - self.graphs.at_nodes(self.mean(self.masked(x))))
        return self.mean(spread.square().sum(-1, keepdim=True)).squeeze(-1)

    def lambda_max(self, iterations: int, edge_weight: Tensor | None = None) -> Tensor:
        """[graphs, scenarios] by power iteration on the active Laplacian."""
        weight = self.edge_on if edge_weight is None else self.edge_on * edge_weight
        return largest_eigenvalue(self.edge_index, weight, len(self.node_on), self.graphs, iterations)

    @cached_property
    def lambda_2(self) -> float:
        """The mean algebraic connectivity of the first few scenarios, without a `batch` vector."""
        first, second = self.edge_index.cpu().numpy()
        values = []
        edges, nodes = (on[:, :_SCENARIOS_FOR_LAMBDA_2].T.double().cpu().numpy() for on in (self.edge_on, self.node_on))
        for edge_on, node_on in zip(edges, nodes > 0, strict=True):
            adjacency = sparse.csr_array((edge_on, (first, second)), shape=(len(node_on),) * 2)
            matrix = laplacian(adjacency[node_on][:, node_on])
            if node_on.sum() > 200:
                values.append(eigsh(matrix.tocsc(), k=2, sigma=-1e-6, return_eigenvectors=False).max())
            else:
                values.append(np.linalg.eigvalsh(matrix.toarray())[:2].max())
        return float(np.mean(values))

    def per_graph(self, value: Tensor | float) -> Tensor:
        """A number, or a tensor with a value per graph or per scenario, as [graphs, scenarios]."""
        shape = self.graphs.count, self.node_on.shape[1]
        tensor = torch.as_tensor(value, dtype=self.node_on.dtype, device=self.node_on.device)
        return tensor.reshape(shape) if tensor.numel() == shape[0] * shape[1] else tensor.expand(shape)


def per_scenario(values: Tensor, rows: int, scenarios: int, name: str) -> Tensor:
    """[rows] or [rows, scenarios] as the latter."""
    shapes = (rows,), (rows, 1), (rows, scenarios)
    require(values.shape in shapes, f"{name} must be [{rows}] or [{rows}, {scenarios}], not {list(values.shape)}.")
    return (values.unsqueeze(1) if values.dim() == 1 else values).expand(rows, scenarios)
