"""Stage 1: every parameter in use is registered, gets a gradient and is in the optimizer."""

from torch import Tensor, nn

from ..core.errors import some
from ..findings import Findings, check, error, warning
from ..probe import Probe

ROUTING = {"topk", "argmax", "argsort", "sort", "multinomial", "nonzero", "bincount"}


@check(stage=1)
def unregistered_parameters(probe: Probe) -> Findings:
    """The loss depends on weights that the model does not own: layers in a plain list, or built in forward()."""
    known = {*probe.model.parameters(), *probe.optimized}
    strays = set(probe.leaves) - known
    users = [op for op in probe.trace.used if strays.intersection(op.weights)]
    loose = [op for op in probe.trace.used if any(w.grad_fn is not None for w in op.weights) and strays]
    if not (users := users or loose):
        return
    where = f"{users[0].place}, {users[0].line}".strip(", ")
    if not strays.intersection(w for op in probe.run(probe.batch).used for w in op.weights) and not loose:
        if any(isinstance(stray, nn.Parameter) for stray in strays):
            message = "a layer is created anew in every forward pass, so it is not registered and never trains"
            yield error(message, where, "create it once, in __init__")
    elif any(op.owned for op in users):
        message = f"{len(strays)} weight tensors that the model uses are not registered as its parameters"
        yield error(message, where, "hold layers in nn.ModuleList or nn.ModuleDict, and tensors in nn.Parameter")
    elif probe.optimized and not any(op.layer for op in users):
        message = f"the loss has {len(strays)} trainable tensors that are not registered in the model or the optimizer"
        yield warning(message, where, "give them to the optimizer, or freeze them")


@check(stage=1, explained_by=["loss_detached", "loss_not_finite", "unregistered_parameters"])
def no_gradient(probe: Probe) -> Findings:
    """A trainable parameter gets no gradient: the graph is cut, its output is dropped, or it never runs."""
    names: dict[Tensor, str] = {p: name for name, p in probe.model.named_parameters() if p.requires_grad}
    missing = {p for p in names if p not in probe.gradients}
    if probe.optimized:
        missing &= set(probe.optimized)  # the rest are frozen in effect, as a teacher is
    ran = {w for op in probe.trace.ops for w in op.weights}
    missing -= probe.trained - {w for op in probe.trace.used for w in op.weights}  # such as a pooler that was loaded
    varies = any(op.name in ROUTING and op.learned for op in probe.trace.ops if op.owned)
    for run in probe.other_runs((3 if probe.costly else 12) if missing else 0):  # experts and dropped layers take turns
        reached = probe.gradient_norms(run).keys() if run.result.requires_grad else set()
        varies |= reached != probe.gradients.keys()
        if not (missing := missing - reached):
            return

    def listed(group: set[Tensor]) -> str:
        return some(name for p, name in names.items() if p in group)

    if cut := missing & {w for op in probe.trace.used for w in op.weights}:
        after = [op for op in probe.trace.layers if any(w in probe.gradients for w in op.weights)]
        feeds = any(cut.intersection(earlier.weights) for earlier in after[-1].ancestors()) if after else True
        if feeds or not _mirrored(cut, set(names) - cut):
            report = error if feeds and not cut <= probe.trained and not _mirrored(cut, set(names) - cut) else warning
            help = "remove the .detach(), no_grad, argmax or rounding after them; or freeze them on purpose"
            yield report(f"{len(cut)} trainable parameters affect the loss but get no gradient", listed(cut), help)
    elif dropped := missing & ran:
        message = f"{len(dropped)} trainable parameters get no gradient: their output never reaches the loss"
        yield warning(message, listed(dropped), "use their output, with no .item() or NumPy on the way; or freeze them")
    elif missing and not varies:
        message = f"{len(missing)} trainable parameters get no gradient: the forward pass never uses them"
        lists = [m for m in probe.model.modules() if isinstance(m, nn.ModuleList | nn.ModuleDict)]
        optional = {p for m in lists for p in m.parameters()} | {p for p in missing if p.ndim != 2 or 1 in p.shape}
        report = warning if missing <= optional else error
        yield report(message, listed(missing), "call them, remove them or freeze them")


def _mirrored(group: set[Tensor], others: set[Tensor]) -> bool:
    """Whether these are a copy of other parameters, as a momentum encoder or a target network is."""
    return all(any(p.shape == other.shape and p.equal(other) for other in others) for p in group)


@check(stage=1, explained_by=["unregistered_parameters"])
def not_in_optimizer(probe: Probe) -> Findings:
    """A parameter that gets a gradient is missing from the optimizer, or the optimizer holds stale ones."""
    held = {p for group in probe.optimizer.param_groups for p in group["params"]}
    named = dict(probe.model.named_parameters())
    if not (missing := [name for name, p in named.items() if p in probe.gradients and p not in held]):
        return
    message = f"{len(missing)} of the model's {len(named)} parameters get gradients but are not in the optimizer"
    if stale := held - set(named.values()) - probe.gradients.keys():
        message += f", which holds {len(stale)} stale ones instead"
        yield error(message, some(missing), "create the optimizer after the last copy or replacement of a layer")
    else:
        maybe_meant = all(named[name] in probe.trained for name in missing) and held & probe.gradients.keys()
        report = warning if maybe_meant else error
        yield report(message, some(missing), "add them to a parameter group, or freeze them with requires_grad_(False)")


@check(stage=1)
def scheduler_not_linked(probe: Probe) -> Findings:
    """The scheduler drives another optimizer."""
    groups = getattr(getattr(probe.scheduler, "optimizer", None), "param_groups", None)
    if groups is not None and groups[0] is not probe.optimizer.param_groups[0]:
        message = "the scheduler sets the learning rate of another optimizer than the one that trains"
        yield error(message, type(probe.scheduler).__name__, "create the scheduler from this optimizer")
