"""Start a model well: `initialize(model, "auto", data=train_data, loss_fn=loss_fn)`. See docs/init.md.

To read it, begin with api.py and initialization.py. Then:

    what may change    construction, distributions, origins, copies, fresh, keeping, ledger
    the model's shape  runner, layers, topology
    the new values     strategies, rules, guard, auto, calibrate, heads, prior, transfer
"""

from .adaptive import is_adaptive
from .api import grow, initialize
from .construction import watch_construction
from .layers import Layer
from .plan import Plan
from .strategies import strategy
from .transfer import load_weights

__all__ = ["Layer", "Plan", "grow", "initialize", "is_adaptive", "load_weights", "strategy", "watch_construction"]
