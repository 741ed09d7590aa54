"""Layers that are set up in a way that cannot be meant."""

import math
from collections import Counter

from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.trace import NORMS, Op
from ..probe.weights import looks_trained


def _pooled(op: Op) -> int:
    """How many values a norm or softmax takes together."""
    match op.name:
        case "layer_norm" | "rms_norm":
            return math.prod(op.args[1])
        case "instance_norm":
            return math.prod(op.shape[2:])
        case "group_norm":
            return math.prod(op.shape[1:]) // op.args[1]
        case "softmax" | "log_softmax" | "normalize":
            axis = op.argument(2 if op.name == "normalize" else 1, "dim")
            return op.shape[axis] if isinstance(axis, int) and op.shape else 0
    return 0


@check(explained_by=["loss_over_one_class"])
def degenerate_norm(probe: Probe) -> Findings:
    """A norm or softmax runs over an axis of size 1, so its output is constant."""
    for op in probe.trace.used:
        if op.learned and _pooled(op) == 1:
            message = f"{op.name} runs over an axis of size 1 in {list(op.shape)}, so its output is constant"
            report = error if op.name in NORMS or not op.body else warning
            yield report(f"{message} and passes no gradient", op.where, "normalize over another axis, or remove it")
            return


@check
def norm_settings(probe: Probe, largest_eps: float = 0.02, largest_momentum: float = 0.75) -> Findings:
    """A norm's eps is huge, or its running statistics never move or follow only the last batch."""
    for op in probe.trace.used:
        if op.name not in NORMS:
            continue
        eps, momentum = op.kwargs.get("eps") or 0, op.kwargs.get("momentum", 0.1)
        running = op.name == "batch_norm" and op.args[1] is not None and probe.is_fresh(op)
        training, name = op.kwargs.get("training"), op.name
        if eps > largest_eps:
            help = "the second positional argument is eps, not momentum"
            return [warning(f"{name}'s eps is {eps:g}, so it hardly normalizes", op.where, help)]
        if running and training and momentum == 0:
            return [warning(f"{name}'s momentum is 0, so its running statistics never move", op.where, "use 0.1")]
        if running and training and momentum > largest_momentum and getattr(op.module, "momentum", 1):
            message = f"{name}'s momentum is {momentum:g}, so its running statistics follow only the last batch"
            return [warning(message, op.where, f"PyTorch counts it the other way round: use {1 - momentum:.3g}")]
        if running and not training and not op.args[1].any() and any(w.requires_grad for w in op.weights):
            message = f"{name} runs in eval mode on running statistics that were never learned"
            return [warning(message, op.where, "call train() on it")]
    return []


@check
def dropout_rate(probe: Probe, largest: float = 0.75) -> Findings:
    """Dropout drops nearly everything, or drops the logits."""
    for op in probe.trace.used:
        if "dropout" not in op.name or not op.kwargs.get("training") or not (rate := op.argument(1, "p", 0.5)):
            continue
        if rate > largest:
            message = f"dropout zeroes {rate:.0%} of the values"
            yield (error if rate == 1 else warning)(message, op.where, "p is the share dropped, not the share kept")
            return
        if any(term.direct and op in term.path and not term.heads[0].body for term in probe.terms if term.expects):
            yield warning("dropout is applied to the output itself", op.where, "move it before the last layer")
            return


@check
def frozen_head(probe: Probe) -> Findings:
    """The last layer is frozen at random values."""
    trains = any(w.requires_grad for op in probe.trace.layers for w in op.weights)
    for term in probe.terms:
        head = term.heads[0] if term.direct and term.field and not probe.trained else None
        if not head or not head.owned or any(w.requires_grad for w in head.weights) or not trains:
            continue
        if any(w.ndim > 1 and not looks_trained(w) for w in head.weights):
            yield warning("the head is frozen at its random start, and gets no gradient", head.where, "unfreeze it")


@check
def repeated_layer(probe: Probe) -> Findings:
    """One module stands several times in a container, as `[block] * n` makes it."""
    for name, container in probe.model.named_modules():
        slots = Counter(child for key, child in container._modules.items() if key.isdigit() and child is not None)
        for child, count in slots.items():
            if count > 1 and any(p.requires_grad and p not in probe.trained for p in child.parameters()):
                message = f"the same {type(child).__name__} is repeated {count} times, so those layers share weights"
                where = probe.trace.describe(child) or name
                yield warning(message, where, "build each one: [Block() for _ in range(n)]")
                return


@check
def discarded_result(probe: Probe) -> Findings:
    """An activation or dropout is computed and thrown away, while the network goes on with its input."""
    used = set(probe.trace.used)
    for op in probe.trace.ops:
        if op.name in ("relu", "leaky_relu", "gelu", "silu", "tanh", "dropout") and op.owned and op.learned:
            if not op.children and op not in used and op.parents and op.parents[0] in used and op.parents[0].body:
                effect = "nothing is dropped" if op.name == "dropout" else "that activation adds no non-linearity"
                yield warning(f"the result of {op.name} is discarded, so {effect}", op.where, "assign it")
                return
