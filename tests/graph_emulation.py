"""CUDA graphs on a CPU: a replay repeats the recorded operations on the recorded memory, and runs no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYNCHRONIZING = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in _SYNCHRONIZING or operation is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{operation} is not permitted while capturing")
        result = operation(*args, **kwargs or {})
        if not operation.is_view and operation is not torch.ops.aten._unsafe_view.default:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, recorded in self.calls:
                for target, value in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(target, torch.Tensor) and target is not value:
                        target.data.copy_(value)


class EmulatedGraphPool:
    def __init__(self, device):
        self.owner = None

    def capture(self, stages):
        self.owner = None
        for stage in stages:
            stage()
        recorders = [OperationRecorder() for _ in stages]
        for stage, recorder in zip(stages, recorders, strict=True):
            with recorder:
                stage()
        return [recorder.replay for recorder in recorders]
