"""Stage 1: the parameters, the data, the loss and its gradients hold no NaN or infinity."""

import math

from ..core.errors import some
from ..findings import Findings, check, error
from ..probe import Probe
from ..probe.failures import (
    first_non_finite_gradient,
    first_non_finite_output,
    is_finite,
    non_finite_parameters,
    unmasked_bad_values,
)
from ..probe.targets import all_labels_ignored


@check(stage=1)
def parameters_not_finite(probe: Probe) -> Findings:
    """A parameter holds NaN or infinity."""
    names = non_finite_parameters(probe)
    if names:
        yield error(f"{some(names)}: parameter values are not finite", names[0], "initialize or load them again")


@check(stage=1, explained_by=["parameters_not_finite"])
def data_not_finite(probe: Probe) -> Findings:
    """An example holds NaN or infinity that the step does not mask."""
    for scan in probe.scans:
        bad = unmasked_bad_values(probe, scan)
        if bad is None:
            continue
        kind = "inputs" if bad.field in probe.trace.inputs else "targets"
        message = f"the {scan.name} data's {kind} are not finite: {bad.count} NaN or infinite in {scan}"
        where = f"{bad.field}, example {bad.example} as read"
        if bad.column:
            where += f", column {bad.column}"
        yield error(message, where, "fill in or drop them; check any division by a zero std")
        return


@check(stage=1)
def every_label_ignored(probe: Probe) -> Findings:
    """The loss ignores every label."""
    for term in probe.terms:
        if not term.labelled or (term.target != term.ignored).any():
            continue
        if all_labels_ignored(probe, term):
            extent = str(probe.train)
        elif not is_finite(term.op.out):  # a mean over no labels
            extent = "the first batch"
        else:
            continue
        message = f"every label in {extent} is {term.ignored}, which {term.name} ignores"
        yield error(message, term.op.where, "mask only the padding or prompt, and truncate after the answer")


@check(
    stage=1,
    explained_by=["parameters_not_finite", "data_not_finite", "every_label_ignored", "target_outside_domain"],
)
def loss_not_finite(probe: Probe) -> Findings:
    """An output or the loss is NaN or infinite. Names the operation where that starts."""
    loss = probe.trace.result
    if is_finite(loss):
        return
    culprit = first_non_finite_output(probe)
    yield error(
        f"the initial loss is not finite ({loss.item()}), starting from the output of {culprit.name}",
        culprit.where,
        "keep its arguments in its domain: no log, root or division of zero, no overflow, no fully masked row",
    )


@check(stage=1, explained_by=["loss_not_finite", "loss_detached"])
def gradient_not_finite(probe: Probe) -> Findings:
    """The backward pass raises, or gives NaN or infinity from a finite loss."""
    if probe.backward_failure:
        reason, _, _ = str(probe.backward_failure).partition(" Hint:")
        yield error(f"the backward pass raised: {reason}", "the step", "avoid in-place changes to what it needs")
        return
    norms = probe.gradients
    names = [name for name, parameter in probe.parameters.items() if not math.isfinite(norms.get(parameter, 0))]
    if not names:
        return
    message = "the loss is finite but the gradient is not finite"
    help = "add an epsilon inside sqrt, log, acos, pow or a division; torch.where does not shield a gradient"
    culprit = first_non_finite_gradient(probe)
    if culprit:
        yield error(f"{message}, starting from {culprit.name}", culprit.where, help)
    else:
        yield error(message, some(names), help)
