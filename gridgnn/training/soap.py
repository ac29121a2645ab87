"""SOAP (Vyas and others, arXiv:2409.11321): Adam in the eigenbases of each matrix's gradients."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed

_STEPS_PER_BASIS = 20
_FLOOR = 1e-3  # of a matrix's typical gradient: directions that see only rounding are not blown up
_MAX_PADDED_SIZE = 64  # larger matrices are stacked with those of their own shape only

type Shape = tuple[int, int]


class Soap(torch.optim.Optimizer):
    """The parameters are one stack of zero-padded square matrices, so a step costs a few operations in all.

    A vector is a column. In `state`, the matrices of one shape are kept with their first parameter, without padding.

    Args:
        parameters: The tensors to optimize, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the mean gradient, and of the second moments and covariances.
        warm_up_steps: The updates grow linearly over this many steps, while the bases rest on few gradients.
        is_replicated: Under `torch.distributed`, all processes hold the same parameters, and apply the first's update.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.95, 0.99),
        warm_up_steps: int = 0,
        is_replicated: bool = True,
    ) -> None:
        super().__init__(
            parameters, {"lr": lr, "betas": betas, "warm_up_steps": warm_up_steps, "is_replicated": is_replicated}
        )
        self._stacks: dict[int, list[_Stack]] = {}  # by parameter group

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too."""
        super().__setstate__(state)
        self._stacks = {}

    def state_dict(self) -> dict[str, Any]:
        """Copies the views, as saving one stores its whole stack."""
        content = super().state_dict()
        content["state"] = {
            index: {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
            for index, state in content["state"].items()
        }
        return content

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for index, group in enumerate(self.param_groups):
            with torch.no_grad(), torch.autocast(group["params"][0].device.type, enabled=False):
                if index not in self._stacks:
                    self._stacks[index] = _build_stacks(group["params"], self.state)
                for stack in self._stacks[index]:
                    warm_up_factor = min((stack.step_count + 1) / max(self.defaults["warm_up_steps"], 1), 1)
                    beta1, beta2 = group["betas"]
                    stack.update(warm_up_factor * group["lr"], beta1, beta2, self.defaults["is_replicated"])
        return loss


def _build_stacks(parameters: list[Tensor], state: dict[Tensor, Any]) -> list[_Stack]:
    groups: dict[object, dict[Shape, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for parameter in parameters:
        shape = (parameter.shape[:-1].numel(), parameter.shape[-1]) if parameter.dim() > 1 else (parameter.numel(), 1)
        groups[parameter.dtype, None if max(shape) <= _MAX_PADDED_SIZE else shape][shape].append(parameter)
    return [_Stack(by_shape, state) for by_shape in groups.values()]


class _Stack:
    """The state of some parameters as tensors [matrices, rows, columns]. The optimizer's `state` has views of them."""

    def __init__(self, by_shape: dict[Shape, list[Tensor]], state: dict[Tensor, Any]) -> None:
        self.parameters = [parameter for parameters in by_shape.values() for parameter in parameters]
        row_count, column_count = map(max, zip(*by_shape, strict=True))
        zeros = self.parameters[0].new_zeros
        mask, self.exp_avg, self.exp_avg_sq, self.gradients = zeros(4, len(self.parameters), row_count, column_count)
        self.rows, self.left = zeros(2, len(mask), row_count, row_count)
        self.columns, self.right = zeros(2, len(mask), column_count, column_count)
        self.states = [state[parameters[0]] for parameters in by_shape.values()]
        start = 0
        for (shape, parameters), shape_state in zip(by_shape.items(), self.states, strict=True):
            matrices = slice(start, start + len(parameters))
            mask[matrices, : shape[0], : shape[1]] = 1
            self._link_state(shape_state, matrices, *shape)
            start = matrices.stop
        self.flat_index = mask.flatten().nonzero()[:, 0]
        self.floor_scale = _FLOOR / mask.sum((1, 2), keepdim=True)
        self.row_padding, self.column_padding = 1 - mask.amax(2), 1 - mask.amax(1)
        self.flat_update = zeros(len(self.flat_index))
        parts = self.flat_update.split([parameter.numel() for parameter in self.parameters])
        self.updates = [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True)]

    @property
    def step_count(self) -> int:
        return self.states[0]["steps"]

    def _link_state(self, state: dict[str, Any], matrices: slice, row_count: int, column_count: int) -> None:
        """Take over the values of `state`, and replace them with views of the stack."""
        shapes = dict.fromkeys(("rows", "left"), (row_count, row_count))
        shapes |= dict.fromkeys(("columns", "right"), (column_count, column_count))
        shapes |= dict.fromkeys(("exp_avg", "exp_avg_sq"), (row_count, column_count))
        for name, shape in shapes.items():
            view = getattr(self, name)[matrices, : shape[0], : shape[1]]
            state[name] = view.copy_(state[name]) if name in state else view
        state.setdefault("steps", 0)

    def update(self, learning_rate: float, beta1: float, beta2: float, is_replicated: bool) -> None:
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.parameters]
        flat_gradient = torch.nn.utils.parameters_to_vector(gradient.contiguous() for gradient in gradients)
        self.gradients.view(-1).index_copy_(0, self.flat_index, flat_gradient)
        torch.index_select(self._compute_directions(beta1, beta2).view(-1), 0, self.flat_index, out=self.flat_update)
        if (
            is_replicated
            and distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size() > 1
        ):
            # The basis of a null space is arbitrary, so processes with other LAPACK kernels would drift apart.
            distributed.broadcast(self.flat_update, 0)
        torch._foreach_add_(self.parameters, self.updates, alpha=-learning_rate)

    def _compute_directions(self, beta1: float, beta2: float) -> Tensor:
        gradients, left, right = self.gradients, self.left, self.right
        steps = self.step_count + 1
        for state in self.states:
            state["steps"] = steps
        self.rows.baddbmm_(gradients, gradients.mT, beta=beta2, alpha=1 - beta2)
        self.columns.baddbmm_(gradients.mT, gradients, beta=beta2, alpha=1 - beta2)
        if steps < _STEPS_PER_BASIS or steps % _STEPS_PER_BASIS == 0:
            left.copy_(_compute_eigenvectors(self.rows, self.row_padding))
            right.copy_(_compute_eigenvectors(self.columns, self.column_padding))
        self.exp_avg.lerp_(gradients, 1 - beta1)
        self.exp_avg_sq.lerp_(left.mT.bmm(gradients).bmm(right).square_(), 1 - beta2)
        mean = left.mT.bmm(self.exp_avg).bmm(right).div_(1 - beta1**steps)
        deviation = (self.exp_avg_sq / (1 - beta2**steps)).sqrt_()
        floor = deviation.sum((1, 2), keepdim=True).mul_(self.floor_scale).add_(1e-12)
        return left.bmm(mean.div_(deviation.add_(floor))).bmm(right.mT)


def _compute_eigenvectors(covariances: Tensor, padding: Tensor) -> Tensor:
    """`padding` [matrices, size] is 1 at the padded rows. A NaN is left for the run's own check to name."""
    matrices = covariances.double().nan_to_num(0, 0, 0)
    trace = matrices.diagonal(dim1=1, dim2=2).sum(1).clamp_min(1e-300)
    # The padding gets the largest eigenvalues, which keeps its eigenvectors last and apart from any null space.
    return torch.linalg.eigh(matrices / trace[:, None, None] + torch.diag_embed(2 * padding))[1]
