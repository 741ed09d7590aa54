"""Recognizes a model that chooses its own path, as a mixture of experts does.

Such a model may leave weights idle on one batch, and its examples and positions may compete for the experts.
"""

from .ops import Op
from .trace import Trace

CHOICES = {"topk", "argmax", "argmin", "argsort", "sort", "multinomial", "nonzero"}
EXTREMES = {"max", "min"}  # these pool as often as they choose
USES_INDICES = {"eq", "one_hot", "gather", "scatter", "bincount"}


def routes(trace: Trace) -> bool:
    """Whether the model picks indices from values that it computed."""
    return any(op.owned and op.learned and _chooses(op) for op in trace.ops)


def _chooses(op: Op) -> bool:
    if op.name in EXTREMES:
        return any(child.name in USES_INDICES for child in op.children)
    return op.name in CHOICES
