"""Networks from a `GridBatch` to `Voltages`, as plain torch modules."""

from gridgnn.models.baselines import BASELINES
from gridgnn.models.checkpoint import Checkpoint, load_model
from gridgnn.models.direct import DirectModel
from gridgnn.models.feedback import FeedbackModel
from gridgnn.models.interface import PowerFlowModel
from gridgnn.models.refiner import Refiner

__all__ = ["BASELINES", "Checkpoint", "DirectModel", "FeedbackModel", "PowerFlowModel", "Refiner", "load_model"]
