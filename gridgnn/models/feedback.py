"""Mismatch feedback: every block corrects the voltages, and the next one sees the mismatch that is left."""

from typing import Any

import torch
from torch import Tensor, nn

from gridgnn.errors import require, require_positive
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.bound_feedback import BoundFeedback, bind_feedback
from gridgnn.models.coupling_kernels import FEEDBACK_FEATURES, HEAD_OUTPUTS
from gridgnn.models.diagnostics import StackedModel, Trace
from gridgnn.models.direct import Start, check_start
from gridgnn.models.guard import Guard
from gridgnn.models.implicit import with_implicit_gradients
from gridgnn.models.own import describe
from gridgnn.models.power import mean_mismatch_mva
from gridgnn.models.recurrences import UnguardedPasses, run_recurrence
from gridgnn.models.stack import BlockKind, Stack, active_graph, mlp
from gridgnn.models.surroundings import EDGE_FEATURES, NODE_FEATURES
from gridgnn.nn.active_graph import BoundLayer

DEFAULT_PASSES = 16
MAX_PASSES = 1000
SOLVED_SHARE = 0.01  # of the flat start's mismatch
_FEW = 0.25  # of a batch: so few unfinished scenarios are worth a batch of their own


class FeedbackModel(StackedModel):
    """`DirectTask` documents the arguments. Without `feedback`, one head reads the answer off the last block."""

    blocks: Stack

    def __init__(
        self,
        block: BlockKind | nn.Module,
        width: int = 16,
        layers: int = 6,
        start: Start = "flat",
        feedback: bool = True,
        passes: int = DEFAULT_PASSES,
        **block_options: Any,
    ) -> None:
        super().__init__()
        check_start(start)
        self.settings = {"block": describe(block) if isinstance(block, nn.Module) else block, "width": width}
        self.settings |= {"layers": layers, "start": start, "feedback": feedback, "passes": passes, **block_options}
        self.passes = passes
        self.blocks = Stack(block, width, layers, EDGE_FEATURES, **block_options)
        self.embed_nodes = mlp(NODE_FEATURES, width, width)
        corrections = range(layers if feedback else 1)
        self.embeddings = nn.ModuleList(nn.Linear(FEEDBACK_FEATURES, width, bias=False) for _ in corrections)
        self.heads = nn.ModuleList(nn.Linear(width, HEAD_OUTPUTS) for _ in corrections)
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    @property
    def own_module(self) -> nn.Module | None:
        return getattr(self.blocks[0], "conv", None)

    @property
    def passes(self) -> int:
        return self.settings["passes"]

    @passes.setter
    def passes(self, passes: int) -> None:
        self.settings["passes"] = self.checked(passes)

    def resolve_passes(self, passes: int | None) -> int:
        """Return `passes` after validating it, or the model's own number."""
        return self.passes if passes is None else self.checked(passes)

    def checked(self, passes: int) -> int:
        require_positive(passes=passes)
        require(passes in range(MAX_PASSES + 1), f"passes is 1 to {MAX_PASSES}, not {passes}.")
        require(self.settings["feedback"] or passes == 1, "Only a model with feedback takes more than one pass.")
        return int(passes)

    @torch.compiler.disable
    def forward(self, batch: GridBatch, passes: int | None = None) -> Voltages:
        """Each scenario's best answer by its mismatch, among the start and the ends of the passes.

        By the batch's own values, a solved scenario has the power flow's gradients. Those of a hundred blocks in a
        row can be thousands of times too large, as the error that they leave is small but very rough.
        """
        if not batch.takes_gradient():
            return self._guarded(batch, passes)
        with torch.no_grad():
            at_start = mean_mismatch_mva(batch, batch.flat_start())
            is_solved = mean_mismatch_mva(batch, self._guarded(batch, passes)) < SOLVED_SHARE * at_start
        is_solved &= self.settings["feedback"]
        return with_implicit_gradients(batch, self._guarded(batch.detached(is_solved), passes), is_solved)

    def _guarded(self, batch: GridBatch, passes: int | None) -> Voltages:
        with bind_feedback(self, batch) as bound:
            return self._best_within(self.resolve_passes(passes), bound, bound.start_guard())

    def _best_within(self, passes: int, bound: BoundFeedback, guard: Guard) -> Voltages:
        """Finished scenarios leave the batch, except on a GPU, which would have to wait for their count."""
        batch = bound.batch
        for remaining in reversed(range(passes)):
            guard = bound.run_guarded_pass(guard)
            if remaining and guard.is_finished.is_cpu and (~guard.is_finished).sum() <= _FEW * batch.num_scenarios:
                return self._best_of_the_unfinished(remaining, batch, guard)
        return guard.best

    def _best_of_the_unfinished(self, passes: int, batch: GridBatch, guard: Guard) -> Voltages:
        unfinished = (~guard.is_finished).nonzero()[:, 0]
        if not len(unfinished):
            return guard.best
        vm, va = self._best_within(passes, BoundFeedback(self, batch.take(unfinished)), guard.take(unfinished))
        return Voltages(guard.best.vm.index_copy(1, unfinished, vm), guard.best.va.index_copy(1, unfinished, va))

    @torch.compiler.disable
    def unguarded(self, batch: GridBatch, passes: int, skipped: int = 0) -> list[Voltages]:
        """The voltages after each pass, better or worse, which is what training must see.

        The `skipped` passes before them take no gradient.
        """
        with bind_feedback(self, batch) as bound:
            outputs = run_recurrence(UnguardedPasses(passes), bound, skipped)
        return [Voltages(*voltages) for voltages in outputs]

    def trace(self, batch: GridBatch) -> Trace:
        """Of the first pass."""
        bound = BoundFeedback(self, batch)
        states = []

        def recording(step: BoundLayer) -> BoundLayer:
            def recorded(h: Tensor) -> Tensor:
                states.append((h, new := step(h)))
                return new

            return recorded

        bound.steps = [recording(step) for step in bound.steps]
        bound.fused_pass = None
        bound.one_pass(bound.start())
        graph = active_graph(batch)
        return Trace(graph, self.blocks.lambda_max(batch, graph, bound.features.edge_weight), states)
