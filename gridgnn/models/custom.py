"""A plain PyG module behind the interface of our models."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch

from gridgnn.errors import ModelError
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.compilation import Compiler
from gridgnn.models.diagnostics import means
from gridgnn.models.graphs import as_graphs, check_answer
from gridgnn.models.interface import PowerFlowModel
from gridgnn.models.own import describe, short_name, signature_of


class CustomModel(PowerFlowModel):
    """`network(data)` takes a PyG batch without its labels, and returns [nodes, 2]. Known values replace its own."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.name = short_name(describe(network)["name"])
        signature = signature_of(network.forward)
        try:
            signature.bind("data")
        except TypeError:
            raise ModelError(
                f"{self.name}.forward takes ({', '.join(signature.parameters)}), and must take one PyG batch. Wrap it "
                "in a module with forward(self, data). For a single convolution, give FeedbackGNN a block."
            ) from None
        self.network = network
        self.settings = {"network": describe(network)}

    @property
    def own_module(self) -> nn.Module:
        return self.network

    def forward(self, batch: GridBatch, compiler: Compiler | None = None) -> Voltages:
        data = as_graphs(batch)
        start = batch.flat_start()
        places = data.n_id, data.batch  # before the network can replace them
        answer = self.network(data) if compiler is None else compiler(_call_network)(self.network, data)
        check_answer(answer, len(places[0]), f"The output of {self.name}")
        vm, va = torch.stack(start, dim=-1).index_put(places, answer.double()).unbind(-1)
        return Voltages(vm.where(batch.vm_unknown, start.vm), va.where(batch.va_unknown, start.va))

    @torch.no_grad()
    def diagnostics(self, batch: GridBatch) -> list[dict[str, float]]:
        if not callable(method := getattr(self.network, "diagnostics", None)):
            return []
        return [means(row) for row in method(as_graphs(batch))]


def _call_network(network: nn.Module, data: Batch) -> Tensor:
    return network(data)
