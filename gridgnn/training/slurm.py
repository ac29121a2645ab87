"""A requeued SLURM job resumes its own run. Every other command starts a new run."""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from gridgnn.files import staged_file


class SlurmJob(Callback):
    """Records which run a command of a SLURM job has started, and at which `SLURM_RESTART_COUNT`.

    Before a requeue, Lightning stores `hpc_ckpt_N.ckpt` in the trainer's root directory, and any later run there
    would resume it. So each command of each job has its own root, `directory`.
    """

    def __init__(self, directory: Path, restart_count: int) -> None:
        self.directory = directory
        self.restart_count = restart_count
        self.run_name = ""
        self._state_path = directory / "run.json"

    @classmethod
    def from_environment(cls, root: Path, configuration: str) -> SlurmJob | None:
        """Return the job for the command with this `configuration`, or None outside SLURM."""
        if "SLURM_JOB_ID" not in os.environ and "SLURM_NTASKS" not in os.environ:
            return None
        name = f"slurm_{os.environ.get('SLURM_JOB_ID', '')}_{zlib.crc32(configuration.encode()):08x}"
        return cls(root / name, int(os.environ.get("SLURM_RESTART_COUNT", "0")))

    def find_requeued_run(self) -> Path | None:
        """Return this command's run directory, if it has a checkpoint and the job has been requeued since."""
        try:
            state = json.loads(self._state_path.read_bytes())
        except FileNotFoundError:
            return None
        run_directory = self.directory.with_name(state["run_name"])
        if self.restart_count > state["restart_count"] and self.find_newest_checkpoint(run_directory):
            return run_directory
        return None

    def find_newest_checkpoint(self, run_directory: Path) -> Path | None:
        paths = [*self.directory.glob("hpc_ckpt_*.ckpt"), *run_directory.glob("checkpoints/last.ckpt")]
        return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the state. Every rank has called `find_requeued_run` before this hook runs."""
        if trainer.is_global_zero:
            with staged_file(self._state_path) as partial:
                partial.write_text(
                    json.dumps({"run_name": self.run_name, "restart_count": self.restart_count}), "ascii"
                )

    def remove_requeue_checkpoints(self) -> None:
        """Keep Lightning from resuming an earlier run. Every rank calls this, as they are not synchronized yet."""
        for path in self.directory.glob("hpc_ckpt_*.ckpt"):
            path.unlink(missing_ok=True)

    def remove_state(self) -> None:
        self._state_path.unlink(missing_ok=True)
        self.remove_requeue_checkpoints()
        with suppress(OSError):  # a callback of the user's may have written here
            self.directory.rmdir()
