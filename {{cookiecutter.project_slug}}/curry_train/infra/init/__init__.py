"""Start a model well: `initialize(model, "auto", data=train_data, loss_fn=loss_fn)`. See docs/init.md."""

from .adaptive import is_adaptive
from .api import grow, initialize
from .construction import watch_construction
from .layers import Layer
from .plan import Plan
from .strategies import strategy
from .transfer import load_weights

__all__ = ["Layer", "Plan", "grow", "initialize", "is_adaptive", "load_weights", "strategy", "watch_construction"]
