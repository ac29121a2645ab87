"""Our own five models. Their constructors are the command line's options."""

from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gridgnn.errors import require, require_positive
from gridgnn.models import DirectModel, FeedbackModel, Refiner
from gridgnn.models.accuracy import compute_supervised_error
from gridgnn.models.batch import GridBatch, Voltages
from gridgnn.models.bound_feedback import BoundFeedback
from gridgnn.models.checkpoint import StorableModel
from gridgnn.models.direct import Start
from gridgnn.models.execution.weights import list_trainable
from gridgnn.models.extrapolation import extrapolated
from gridgnn.models.feedback import DEFAULT_PASSES
from gridgnn.models.power import mean_mismatch_mva
from gridgnn.models.recurrences import UnguardedPasses
from gridgnn.models.refiner import DEFAULT_SWEEPS, Context
from gridgnn.models.stack import BlockKind, Grounding
from gridgnn.models.sweeps import gated_sweeps
from gridgnn.nn import RationalFractionalConv
from gridgnn.nn.consensus import Correction
from gridgnn.training.soap import Soap
from gridgnn.training.task import PowerFlowTask

_LABEL_ERROR = 1e-6  # degrees: below this, a smaller error says nothing
_TAIL = 0.35  # the power of the errors that is averaged
_MOST_SKIPPED_PASSES = 6
_SOAP_WARM_UP_STEPS = 30  # the schedule's own warm-up is too short in a run of a few hundred steps, which can diverge
_EARLIER_PASS_WEIGHT = 0.5
_EARLIER_SWEEP_WEIGHT = 0.3
_RUNAWAY_MVA = 1e6  # what a failure counts as in the validation loss, so that checkpoints can still be ranked


class SupervisedTask(PowerFlowTask):
    """A model that is trained on labels."""

    def __init__(
        self,
        network: StorableModel,
        mismatch_weight: float,
        learning_rate: float,
        pretrained: str | None,
        settings: dict[str, Any],
    ) -> None:
        require(mismatch_weight >= 0, f"mismatch_weight must not be negative, and is {mismatch_weight}.")
        super().__init__(network, learning_rate, pretrained, settings | {"mismatch_weight": mismatch_weight})

    def scenario_error(self, batch: GridBatch, voltages: Voltages) -> Tensor:
        return compute_supervised_error(batch, voltages, self.hparams["mismatch_weight"])


class DirectTask(SupervisedTask):
    """The base of the *direct* models, whose blocks correct the voltages themselves. They are trained on the absolute
    errors of magnitude and angle, and on the mismatch.

    Args:
        width: Channels per node. Multiples of 16 are several times faster on a CPU.
        layers: Blocks in the stack.
        start: The first guess. `flat` needs no solved base case. `intact` is one fast-decoupled sweep on the grid
            without its outages, and `base` is the base case.
        feedback: Each block corrects the voltages, and the next sees the mismatch that is left. Without it, the
            answer is read off the last block.
        passes: How often the stack runs for an answer, with the same weights. Default: 16 with feedback, or as the
            pretrained model has it.
        training_passes: How many of those a training step takes its gradient through.
        mismatch_weight: The weight of the mean AC mismatch in MVA in the loss.
        learning_rate: The optimiser's peak rate.
        pretrained: A trained model to start from. Options that contradict its architecture are refused.
        compile_step: Compile the blocks with `torch.compile`, and on a GPU replay the step as CUDA graphs. Default: on
            a GPU, where a short run replays without compiling. True also works on a CPU.
    """

    block: BlockKind | nn.Module
    block_options: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self,
        width: int = 16,
        layers: int = 6,
        start: Start = "flat",
        feedback: bool = True,
        passes: int | None = None,
        training_passes: int = 2,
        mismatch_weight: float = 0.02,
        learning_rate: float = 1e-2,
        pretrained: str | None = None,
        compile_step: bool | None = None,
    ) -> None:
        require_positive(training_passes=training_passes)
        network: DirectModel | FeedbackModel
        if feedback or start == "flat" or isinstance(self.block, nn.Module):
            usual = DEFAULT_PASSES if feedback else 1
            network = FeedbackModel(self.block, width, layers, start, feedback, usual, **self.block_options)
        else:
            network = DirectModel(self.block, width, layers, start, **self.block_options)
        settings = {name: value for name, value in network.settings.items() if name != "block"}
        settings |= {"feedback": feedback, "training_passes": training_passes, "passes": passes}
        settings["compile_step"] = compile_step
        super().__init__(network, mismatch_weight, learning_rate, pretrained, settings)
        if not isinstance(self.network, FeedbackModel):
            require(passes in (None, 1), "Only a model with feedback takes more than one pass.")
            require(not compile_step, f"compile_step=true needs feedback=true or start='flat', not start={start!r}.")
            self.hparams["feedback"] = False
        elif passes is not None:
            self.network.passes = self.hparams["passes"] = passes

    def default_optimizer(self) -> torch.optim.Optimizer:
        if not isinstance(self.network, FeedbackModel):
            return super().default_optimizer()
        parameters = list_trainable(self)
        is_replicated = (trainer := self._attached_trainer()) is None or trainer.world_size > 1
        return Soap(parameters, self.learning_rate, warm_up_steps=_SOAP_WARM_UP_STEPS, is_replicated=is_replicated)

    def training_loss(self, batch: GridBatch) -> Tensor:
        if not isinstance(self.network, FeedbackModel):
            return super().training_loss(batch)
        passes = min(int(self.hparams["training_passes"]), self.network.passes)
        # Every other step trains on what later passes find: small errors, of the kinds that are hard to remove.
        turn, is_late = divmod(int(self.global_step), 2)
        skipped = min(is_late * (1 + turn % _MOST_SKIPPED_PASSES), self.network.passes - passes)
        if getattr(self.scenario_error, "__func__", None) is SupervisedTask.scenario_error:
            errors = self.executor.run(UnguardedPasses(passes, self.hparams["mismatch_weight"]), batch, skipped)
        else:  # a user's error function may read Python state, which a replay would not see change
            outputs = self.executor.run(UnguardedPasses(passes), batch, skipped)
            errors = torch.stack([self.scenario_error(batch, Voltages(*voltages)) for voltages in outputs])
        if not self.hparams["feedback"]:
            return errors[0].mean()
        return self.log_power_mean(errors, _LABEL_ERROR, _TAIL, _EARLIER_PASS_WEIGHT)

    def scenario_loss(self, batch: GridBatch, voltages: Voltages) -> Tensor:
        error = self.scenario_error(batch, voltages)
        return (error + _LABEL_ERROR).log() if self.hparams["feedback"] else error


class MessageTask(DirectTask):
    """The base of the direct models whose blocks pass messages.

    Args:
        aggr: How messages are aggregated.
        norm: Whether LayerNorm ends each block.
        **options: The arguments of `DirectTask`.
    """

    def __init__(self, aggr: Literal["sum", "mean"] = "sum", norm: bool = True, **options: Any) -> None:
        self.block_options = self.block_options | {"aggr": aggr, "norm": norm}
        super().__init__(**options)


class StandardGNN(MessageTask):
    """Message passing without a residual connection."""

    block = "standard"


class ResidualGNN(MessageTask):
    """Message passing with a residual connection."""

    block = "residual"


class ConsensusGNN(MessageTask):
    """Gated message passing with a consensus correction.

    Args:
        correction: Towards the graph's mean, or along its Laplacian. `none` leaves the gate alone.
        step_size: Where α starts.
        clip: The bound on α·λmax. None leaves α free.
        cache_lambda_max: Use the intact grid's λmax, rather than estimate each active graph's.
        estimate_jacobian: Also log the norm of the messages' Jacobian. It slows every step.
        **options: The arguments of `MessageTask`.
    """

    block = "consensus"

    def __init__(
        self,
        correction: Correction = "mean",
        step_size: float = 0.05,
        clip: float | None = 0.9,
        cache_lambda_max: bool = False,
        estimate_jacobian: bool = False,
        **options: Any,
    ) -> None:
        self.block_options = {"correction": correction, "step_size": step_size, "clip": clip}
        self.block_options |= {"cache_lambda_max": cache_lambda_max, "estimate_jacobian": estimate_jacobian}
        super().__init__(**options)


class RationalGNN(DirectTask):
    """Fractional powers of the grounded, admittance-weighted Laplacian.

    Args:
        shifts: Shifted solves per layer. One is a single resolvent.
        exponent: Where the fractional exponent starts.
        tau: What makes the Laplacian positive definite.
        learn_exponent: Learn each layer's exponent.
        learn_shifts: Learn the shifts.
        learn_weights: Learn their weights.
        shift_range: The first and last shift as multiples of λmax. Default: across each graph's own spectrum.
        grounding: What the solves hold at zero: the slack and every generator in turns, the slack, or nothing.
        shared_projection: One projection for all shifts.
        activation: By its name in `torch.nn`, or None.
        residual: Whether each block adds its input back.
        norm: Whether LayerNorm ends each block.
        solver: The batched factorisation, or conjugate gradients.
        gradient: `unrolled` differentiates through every iteration of conjugate gradients.
        tolerance: The relative residual at which conjugate gradients stop.
        max_iterations: The most that they may take.
        regularisation: The loss's weight on the fit's error at held-out frequencies.
        **options: The arguments of `DirectTask`.
    """

    block = "rational"

    def __init__(
        self,
        shifts: int = 4,
        exponent: float = 0.8,
        tau: float = 1e-3,
        learn_exponent: bool = True,
        learn_shifts: bool = False,
        learn_weights: bool = False,
        shift_range: tuple[float, float] | None = None,
        grounding: Grounding = "alternate",
        shared_projection: bool = False,
        activation: str | None = "silu",
        residual: bool = True,
        norm: bool = True,
        solver: Literal["auto", "factor", "cg"] = "auto",
        gradient: Literal["implicit", "unrolled"] = "implicit",
        tolerance: float = 1e-5,
        max_iterations: int = 5000,
        regularisation: float = 0.0,
        **options: Any,
    ) -> None:
        self.block_options = {
            "shifts": shifts,
            "exponent": exponent,
            "tau": tau,
            "learn_exponent": learn_exponent,
            "learn_shifts": learn_shifts,
            "learn_weights": learn_weights,
            "shift_range": shift_range,
            "grounding": grounding,
            "shared_projection": shared_projection,
            "activation": activation,
            "residual": residual,
            "norm": norm,
            "solver": solver,
            "gradient": gradient,
            "tolerance": tolerance,
            "max_iterations": max_iterations,
        }
        super().__init__(**options)
        self.hparams["regularisation"] = regularisation

    def training_loss(self, batch: GridBatch) -> Tensor:
        loss = super().training_loss(batch)
        weight = self.hparams["regularisation"]
        if not weight:
            return loss
        if isinstance(self.network, FeedbackModel) and self.executor.is_accelerated(batch):
            with torch.no_grad():  # records this batch's spectra in the layers, as only an eager step does
                BoundFeedback(self.network, batch)
        layers = [layer for layer in self.modules() if isinstance(layer, RationalFractionalConv)]
        return loss + sum(weight * layer.regularisation() for layer in layers)


class RefinerGNN(PowerFlowTask):
    """A GNN that gates fast-decoupled sweeps. It is trained on the AC mismatch alone.

    Args:
        block: The encoder's kind of layer.
        width: Channels per node.
        layers: Blocks in the encoder.
        sweeps: Corrections of angles and magnitudes.
        shifts: Solves per correction. The first has no shift.
        context: Whether the encoder sees the base case once, or each scenario's active graph.
        tail: The power of the mismatch that is averaged: near 0 for typical scenarios, 1 for the hardest.
        learning_rate: Adam's peak rate.
        pretrained: A trained model to start from, such as `general`. It brings its architecture.
        magnitudes_first: Whether half an untrained sweep first fits the magnitudes to the scenario's set-points.
        extrapolate: Whether the answer is the combination of the last three sweeps with the least mismatch.
    """

    def __init__(
        self,
        block: BlockKind = "consensus",
        width: int = 32,
        layers: int = 2,
        sweeps: int = DEFAULT_SWEEPS,
        shifts: int = 1,
        context: Context = "base",
        tail: float = 0.5,
        learning_rate: float = 1e-2,
        pretrained: str | None = None,
        magnitudes_first: bool = True,
        extrapolate: bool = True,
    ) -> None:
        require(0 < tail <= 1, f"tail must be above 0 and at most 1, not {tail}.")
        network = Refiner(block, width, layers, sweeps, shifts, context, magnitudes_first, extrapolate)
        super().__init__(network, learning_rate, pretrained, network.settings | {"tail": tail})

    @torch.compiler.disable
    def training_loss(self, batch: GridBatch) -> Tensor:
        assert isinstance(self.network, Refiner)
        sweeps = self.network.sweeps
        start = self.network.first_guess(batch)
        answers = list(islice(gated_sweeps(batch, self.network.gates(batch), start, is_bounded=True), sweeps))
        if self.network.settings["extrapolate"]:
            answers[-1] = extrapolated(batch, answers)
        errors = [self.scenario_error(batch, answer) for answer in answers[min(1, sweeps - 1) :]]
        return self.log_power_mean(errors, _rounding_mva(batch), self.hparams["tail"], _EARLIER_SWEEP_WEIGHT)

    def scenario_error(self, batch: GridBatch, voltages: Voltages) -> Tensor:
        return mean_mismatch_mva(batch, voltages)

    def scenario_loss(self, batch: GridBatch, voltages: Voltages) -> Tensor:
        error = self.scenario_error(batch, voltages) + _rounding_mva(batch)
        return error.nan_to_num(_RUNAWAY_MVA).clamp_max(_RUNAWAY_MVA).log()


def _rounding_mva(batch: GridBatch) -> float:
    """The mismatch below which float64's rounding takes over."""
    return 1e-13 * batch.tensors.grid.load_mw + 1e-15
