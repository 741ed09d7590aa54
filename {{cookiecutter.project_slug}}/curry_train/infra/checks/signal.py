"""How activations and gradients travel through the fresh layers."""

import math

from ..core.errors import some
from ..findings import Findings, check, error, warning
from ..probe import Probe
from ..probe.summary import dead_share, rms
from ..probe.trace import LOOKUPS, Op
from ..probe.trial import has_twin_units

UPSTREAM = ("loss_not_finite", "gradient_not_finite", "input_scale", "init_loss", "degenerate_norm", "dropout_rate")


def _fresh_layers(probe: Probe) -> list[Op]:
    return [op for op in probe.trace.layers if op.sample is not None and probe.is_fresh(op)]


@check(explained_by=UPSTREAM)
def exploding_signal(probe: Probe, growth: float = 1e3) -> Findings:
    """Activations or gradients grow by orders of magnitude with depth."""
    layers, help = _fresh_layers(probe), "use init=auto or Kaiming, or add residual connections and norms"
    sizes = {op: rms(op.sample) for op in layers if op.sample is not None and op.body}
    wanted = max([1.0, *(rms(t.target.nan_to_num()) for t in probe.terms if t.kind == "values" and t.supervised)])
    first, largest = next(iter(sizes.values()), 1.0), max(sizes, key=lambda op: sizes[op], default=None)
    if largest and sizes[largest] > growth * min(max(first, 0.1), 1) * math.sqrt(wanted):
        growing = f"grows from {first:.3g} to" if first < sizes[largest] else "reaches"
        yield warning(f"activations explode: their rms {growing} {sizes[largest]:.3g}", largest.where, help)
        return
    pulls = [(probe.gradients.get(w, 0) * float(w.detach().float().norm()), op) for op in layers for w in op.weights]
    pull, worst = max(pulls, key=lambda pair: pair[0], default=(0, None))
    if worst and probe.terms and pull > 10 * growth * max(abs(probe.loss), 1):
        message = f"gradients explode on the way back: a 1% change of these weights moves the loss by {pull / 100:.3g}"
        yield warning(message, worst.where, help)


@check(explained_by=[*UPSTREAM, "exploding_signal"])
def dead_units(probe: Probe, share: float = 0.7) -> Findings:
    """Most of a layer's units are off for every example."""
    for op in probe.trace.used if probe.gradients else ():
        if op.sample is None or len(op.sample) < 16 or op.sample.shape[1] < 8 or not probe.is_fresh(op):
            continue
        off = 0.0 if op.gradient is None else float(((op.sample < 0) & (op.gradient == 0)).float().mean())
        if ((dead := dead_share(op)) > share or off > 0.95) and op not in dict(_vanished(probe, 3e-2)):
            message = f"{dead:.0%} of the {op.sample.shape[1]} units are dead, and {off:.0%} of all outputs are off"
            yield warning(message, op.where, "start the biases at zero and centre the inputs; init=auto does")
            return


def _vanished(probe: Probe, floor: float) -> list[tuple[Op, float]]:
    """The layers whose input hardly differs between examples, relative to the first layer's."""
    given = [(op, op.incoming) for op in _fresh_layers(probe) if op.incoming is not None and len(op.incoming) > 1]
    spreads = [(op, rms(values - values.mean(0))) for op, values in given]
    first = min(spreads[0][1], 1) if spreads else 0
    faint = [(op, spread / first) for op, spread in spreads if 0 < spread < floor * first]
    return faint if len(faint) > len(spreads) // 8 else []


@check(explained_by=[*UPSTREAM, "dead_units"])
def vanishing_signal(probe: Probe, floor: float = 1e-4) -> Findings:
    """The differences between examples fade with depth, and the gradients with them."""
    if faint := _vanished(probe, floor):
        message = f"the signal vanishes: it shrinks {1 / min(s for _, s in faint):.0e} times through the layers"
        help = "use init=auto or Kaiming, prefer ReLU to sigmoid, or add residual connections and norms"
        yield warning(f"{message}, so the output hardly depends on the input", faint[0][0].where, help)


@check(explained_by=[*UPSTREAM, "exploding_signal"])
def saturated_units(probe: Probe, share: float = 0.6) -> Findings:
    """Most outputs of a hidden tanh, sigmoid or RNN sit at its limits, or attention starts one-hot."""
    for op in probe.trace.used:
        attends = op.name == "scaled_dot_product_attention" or (op.name == "softmax" and len(op.shape) > 2)
        if attends and op.body and op.sample is not None and op.sample.shape[1] >= 8 and not probe.trained:
            if (peak := float(op.sample.amax(1).mean())) > 0.8:
                message = f"the attention is saturated: on average one key gets {peak:.0%} of it"
                yield warning(message, op.where, "divide the scores by the root of a head's width; start Q and K small")
                return
        squashes = op.name in ("tanh", "sigmoid", "lstm", "gru", "rnn_tanh")
        feeding = [o for o in op.ancestors(lambda o: not o.layer) if o.layer] if squashes else []
        if op.sample is None or not op.body or not feeding or not probe.is_fresh(feeding[0]):
            continue
        if not op.layer and op.children and all(child.name in ("mul", "add", "radd") for child in op.children):
            continue  # a gate, or part of a smooth ReLU
        centred = 2 * op.sample - 1 if op.name == "sigmoid" else op.sample
        if (flat := float((centred.abs() > 0.98).float().mean())) > share:
            message = f"{flat:.0%} of the {op.name} outputs are saturated, where almost no gradient passes"
            yield warning(message, feeding[0].where, "scale this layer's weights down; init=auto and Xavier do")
            return


@check(explained_by=UPSTREAM)
def symmetric_units(probe: Probe) -> Findings:
    """A hidden layer's units start identical."""
    layers = _fresh_layers(probe)
    axes = {w: 0 for op in layers if op.body and op.name not in LOOKUPS for w in op.weights}
    tables = [w for op in layers if op.name in LOOKUPS for w in op.weights if w is op.args[1]]
    axes |= {w: 1 for w in tables if w.flatten()[0] and probe.gradients.get(w)}  # their units are columns
    twins = {name: p for name, p in probe.parameters.items() if p in axes and has_twin_units(p, axes[p])}
    if not twins:
        return
    ends = {name: (name, axes[p]) for name, p in twins.items()}
    stuck = [name for name, key in ends.items() if key in probe.trial.twins and key in probe.adam_trial.twins]
    if names := stuck or [name for name, p in twins.items() if not axes[p] and p.any() and len(p[0].unique()) == 1]:
        start = "all zero" if not twins[names[0]].any() else "identical"
        message = f"the units' weights start {start}" + (", and stay symmetric in training" if stuck else "")
        yield (error if stuck else warning)(message, some(names), "initialize them at random; init=auto does")


SILENCERS = ("dead_units", "vanishing_signal", "symmetric_units", "saturated_units", "loss_over_one_class")
SIGNAL = (*UPSTREAM, *SILENCERS, "exploding_signal", "zero_gradient")


@check(explained_by=[*UPSTREAM, *SILENCERS, "every_label_ignored", "learning_rate_zero", "ignored_input"])
def zero_gradient(probe: Probe) -> Findings:
    """A weight's gradient is exactly zero, and stays so after some steps."""
    zero = [name for name, p in probe.parameters.items() if p.ndim > 1 and probe.gradients.get(p, math.nan) == 0]
    if not zero or any(op.name in ("topk", "argmax") and op.owned for op in probe.trace.ops):
        return
    zero = [name for name in zero if name in probe.trial.starved and name in probe.adam_trial.starved]
    for run in probe.other_runs(3 if zero else 0):
        norms = probe.gradient_norms(run)
        zero = [name for name in zero if not norms.get(probe.parameters[name])]
    if zero:
        help = "look for a product of two zero factors, a mask of zeros, or a round, sign or clamp after them"
        yield warning(f"the gradient of {len(zero)} weights is exactly zero, and stays so", some(zero), help)
