"""Starting the layers whose output the loss reads."""

from collections.abc import Container
from contextlib import suppress

from torch import Tensor

from ..findings import Skip
from ..probe.ops import Op
from ..probe.scan import Scan
from ..probe.terms import Term, find_terms
from ..probe.trace import Trace
from .calibrate import Goal, calibrate, row_length
from .layers import Layer
from .prior import Spread, prior_bias, target_spread
from .runner import Runner
from .strategies import clear_bias

PRIOR_BIAS = "prior bias"
QUIET = 0.5  # the largest output that leaves the prior visible: in logits, or as a share of the targets' spread


class Heads:
    """Those of `layers` that give a term of the loss its scores, and what the targets ask of them."""

    def __init__(self, layers: list[Layer], trace: Trace, scan: Scan) -> None:
        self.scan = scan
        self.layers: dict[Term, Layer] = {}
        self.spreads: dict[Op, Spread] = {}  # for regression heads
        for term in find_terms(trace):
            weights = set(term.heads[0].weights) if term.direct else set()
            layer = next((layer for layer in layers if layer.weight in weights), None)
            if layer is None:
                continue
            self.layers[term] = layer
            if term.kind == "values":
                self.spreads[term.heads[0]] = _spread(term, scan)

    def quieten(self, writable: Container[Tensor], runner: Runner) -> None:
        """Scale down the heads whose random scores would drown the prior. None is scaled up."""
        goals = {}
        for term, layer in self.layers.items():
            if layer.weight in writable and layer.kind == "dense" and layer.weight.any():
                spread = self.spreads.get(term.heads[0], Spread())
                goals[layer] = Goal(QUIET * spread.usual, longest=row_length(layer))
                clear_bias(layer)
        if goals:
            calibrate(runner, goals)

    def start_at_prior(self) -> None:
        every = list(self.layers.values())
        for term, layer in self.layers.items():
            serves_one_term = every.count(layer) == 1  # a discriminator's head serves two, with opposite targets
            if layer.bias is not None and serves_one_term:
                with suppress(Skip):
                    layer.bias.copy_(prior_bias(term, self.scan))
                    if not layer.scheme.endswith(PRIOR_BIAS):  # a rule may ask for it again
                        layer.scheme = f"{layer.scheme or 'as it was'}, {PRIOR_BIAS}"


def _spread(term: Term, scan: Scan) -> Spread:
    try:
        return target_spread(term, scan)
    except Skip:  # the loss cannot be computed again on other outputs
        return Spread()
