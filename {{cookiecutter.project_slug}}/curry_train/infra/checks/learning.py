"""Whether a few steps of training lower the loss."""

import math

import torch

from ..findings import Findings, Skip, check, error, warning
from ..probe import Probe
from .optimizer import SCALE


@check(explained_by=[*SCALE, "low_precision", "weight_decay"])
def learning_rate_diverges(probe: Probe, growth: float = 10.0) -> Findings:
    """The loss blows up at the schedule's peak learning rate."""
    chance = sum(term.blank_loss for term in probe.terms if term.reduced and term.kind != "values")

    def blown(losses: list[float], usual: float = 0.0) -> bool:
        limit = growth * max(chance, abs(probe.loss), abs(losses[0]), usual, 1e-2)
        if probe.trained and 0 < probe.loss < 0.7 * chance:  # to fall behind chance is to lose what it knew
            limit = max(1.2 * chance, 2 * losses[0], 2 * usual)
        return not all(loss < limit for loss in losses)

    if probe.resumed:
        raise Skip("the model is part-way through training")
    peak = max(map(max, probe.rates))
    if (not probe.costly or blown(probe.trial.losses)) and blown(losses := probe.rehearsal.losses):
        untrained = [abs(float(run.result.detach())) for run in probe.other_runs(len(losses))]
        if blown(losses, max(untrained, default=0.0)) and math.isfinite(sum(untrained)):  # and not just a hard batch
            worst = max(losses, key=lambda loss: loss if math.isfinite(loss) else math.inf)
            message = f"the learning rate, {peak:g}, is too high: the loss diverges from {losses[0]:.3g} to {worst:.3g}"
            certain = not math.isfinite(worst) and max(probe.rates[0]) == peak
            yield (error if certain else warning)(f"{message} in {len(losses)} steps", "optimizer", "lower it tenfold")


BLOCKERS = ("update_size", "ignored_input", "no_gradient", "unregistered_parameters", "output_range", "examples_mix")


@check(explained_by=[*BLOCKERS, *SCALE, "weight_decay", "learning_rate_zero", "low_precision"])
def overfit_one_batch(probe: Probe, least_drop: float = 0.2) -> Findings:
    """The model cannot lower the loss on a few examples, with the user's optimizer or with Adam."""

    def drop(losses: list[float]) -> float:
        return (losses[0] - min(losses)) / max(abs(losses[0]), 1e-12)

    losses = probe.measurements["overfit"] = probe.trial.losses
    if drop(losses) >= least_drop or probe.trained:
        return
    if not probe.terms and min(losses) != max(losses):
        raise Skip("the loss has no known floor to reach")
    if probe.costly_to_fit and losses[-1] < losses[0]:
        raise Skip("the model is too costly to train far here, and its loss does fall")
    losses = probe.measurements["overfit"] = probe.overfit(False, max(0.5, least_drop)).losses
    if drop(losses) < least_drop and losses[0] - min(losses) < least_drop * (losses[0] - _least_loss(probe)):
        message = f"the model cannot overfit a few examples: the loss goes from {losses[0]:.4g} to {min(losses):.4g}"
        help = "check that the inputs differ, and that enough of the model is trainable"
        yield warning(f"{message} in {len(losses)} steps", "model", help)


def _least_loss(probe: Probe) -> float:
    """What the loss could reach if the heads were free to give anything. Soft targets keep it above zero."""
    trace = probe.run(probe.handful)
    free = [head.out.detach().float().clone().requires_grad_() for head in trace.heads]
    if not free:
        return 0.0
    optimizer, least = torch.optim.Adam(free, lr=0.1), math.inf
    for _ in range(60):
        loss = trace.replay(zip((head.out for head in trace.heads), free))(trace.result)
        least = min(least, float(loss.detach()))
        if loss.requires_grad:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return least
