"""Detects the processes that torchrun or srun has started."""

import os
from typing import NamedTuple

from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from gridgnn.errors import require


class Launch(NamedTuple):
    """The process layout of an external launcher."""

    launcher: str
    node_count: int
    processes_per_node: int


def detect_launch() -> Launch | None:
    """Return the layout if torchrun or srun has started several processes. torchrun has priority, as in Lightning."""
    if TorchElasticEnvironment.detect():
        processes_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        process_count = int(os.environ["WORLD_SIZE"])
        return (
            Launch("torchrun", process_count // processes_per_node, processes_per_node) if process_count > 1 else None
        )
    # Only srun sets SLURM_STEP_*. A batch script has SLURM_NTASKS too, and is a single process.
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    if task_count == 1 or not SLURMEnvironment.detect():
        return None
    node_count = int(os.environ["SLURM_STEP_NUM_NODES"])
    distribution = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # "4(x2)" if uniform, else such as "3,1"
    require(
        "," not in distribution,
        f"srun started {distribution} tasks per node, and DDP needs equal counts. Give srun --ntasks-per-node.",
    )
    os.environ["SLURM_NTASKS_PER_NODE"] = str(task_count // node_count)  # Lightning needs it, and `srun -n` omits it
    return Launch("srun", node_count, task_count // node_count)
