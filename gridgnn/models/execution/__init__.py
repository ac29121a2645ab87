"""How a model's passes run: eagerly, in threads, compiled, or as CUDA graphs."""

from gridgnn.models.execution.executor import Executor, bind_model

__all__ = ["Executor", "bind_model"]
