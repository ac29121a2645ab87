"""Outage-robustness reports."""

from gridgnn.evaluation.run import Evaluation, evaluate

__all__ = ["Evaluation", "evaluate"]
