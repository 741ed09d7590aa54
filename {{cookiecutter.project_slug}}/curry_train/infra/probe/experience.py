"""What the model has already learned, whether or not the user declared it.

Trained weights may have dead units, sharp attention and large activations, and none of that is a defect.
"""

from collections.abc import Iterable

from torch import Tensor

from .experiments import Probe, measurement
from .ops import Op
from .weights import plainly_trained

BEATS_CHANCE = 0.7  # of the uninformed loss; a random start does not get below this


@measurement
def chance_loss(probe: Probe) -> float:
    """The loss of guessing among the classes, or 0 if there are none. Values have no such level."""
    return sum(term.blank_loss for term in probe.terms if term.reduced and term.kind != "values")


def beats_chance(probe: Probe) -> bool:
    """Whether the first loss is clearly better than guessing."""
    return 0 < probe.loss < BEATS_CHANCE * chance_loss(probe)


@measurement
def trained_weights(probe: Probe) -> set[Tensor]:
    """The parameters that are declared to be trained, and those that show it."""
    trained = probe.trained | plainly_trained(probe.model)
    if _predicts_its_labels(probe):
        trained |= {weight for op in probe.trace.used for weight in op.weights}
    return trained


def _predicts_its_labels(probe: Probe) -> bool:
    """Whether the scores beat chance by what they say of each example, and not just by a bias towards common labels."""
    terms = [term for term in probe.terms if term.reduced and term.supervised and term.kind != "values"]
    for term in terms:
        uninformed = min(term.blank_loss, term.loss(term.average))
        if not term.own_loss < BEATS_CHANCE * uninformed:
            return False
    return bool(terms)


def all_trained(probe: Probe, weights: Iterable[Tensor]) -> bool:
    return set(weights) <= trained_weights(probe)


def is_untrained(probe: Probe, op: Op) -> bool:
    """Whether none of an operation's weights is trained. This reads the weights, so ask it last."""
    return trained_weights(probe).isdisjoint(op.weights)
