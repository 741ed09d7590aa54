"""Whether a few steps of training lower the loss."""

import math

from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe
from ..probe.experience import trained_weights
from ..probe.loss_curves import adam_losses, divergence, least_loss
from ..probe.step_sizes import peak_rate
from .causes import BAD_GRADIENTS

# Each of these is reason enough for a model not to fit.
OBSTACLES = (
    "update_size",
    "ignored_input",
    "no_gradient",
    "unregistered_parameters",
    "output_range",
    "examples_mix",
    *BAD_GRADIENTS,
    "weight_decay",
    "learning_rate_zero",
    "low_precision",
)


@check(explained_by=[*BAD_GRADIENTS, "low_precision", "weight_decay"])
def learning_rate_diverges(probe: Probe, growth: float = 10.0) -> Findings:
    """The loss blows up at the schedule's peak learning rate."""
    if probe.resumed:
        raise Skip("the model is part-way through training")
    rate = peak_rate(probe)
    loss = divergence(probe, growth)
    if loss:
        course = f"from {loss.first:.3g} to {loss.worst:.3g} in {loss.steps} steps"
        message = f"the learning rate, {rate:g}, is too high: the loss diverges {course}"
        # A loss that is still finite may recover, and a warm-up may prepare the model for its peak rate.
        warms_up = max(probe.rates[0]) < rate
        report = warning if math.isfinite(loss.worst) or warms_up else error
        yield report(message, "optimizer", "lower it tenfold")


@check(explained_by=OBSTACLES)
def overfit_one_batch(probe: Probe, least_drop: float = 0.2) -> Findings:
    """The model cannot lower the loss on a few examples, with the user's optimizer or with Adam."""
    losses = probe.trial.losses
    probe.measurements["overfit"] = losses
    if _falls(losses, least_drop) or trained_weights(probe):  # a trained model may have little left to gain
        return
    if not probe.terms and min(losses) != max(losses):
        raise Skip("the loss has no known floor to reach")
    if probe.costly_to_fit and losses[-1] < losses[0]:
        raise Skip("the model is too costly to train far here, and its loss does fall")

    losses = adam_losses(probe, least_drop)
    probe.measurements["overfit"] = losses
    if _falls(losses, least_drop) or _nears_its_floor(probe, losses, least_drop):
        return
    course = f"from {losses[0]:.4g} to {min(losses):.4g} in {len(losses)} steps"
    help = "check that the inputs differ, and that enough of the model is trainable"
    yield warning(f"the model cannot overfit a few examples: the loss goes {course}", "model", help)


def _falls(losses: list[float], share: float) -> bool:
    gained = losses[0] - min(losses)
    return gained > 0 and gained >= share * abs(losses[0])


def _nears_its_floor(probe: Probe, losses: list[float], share: float) -> bool:
    gained = losses[0] - min(losses)
    possible = losses[0] - least_loss(probe)
    return gained >= share * possible
