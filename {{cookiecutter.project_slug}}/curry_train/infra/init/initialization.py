"""One initialization from start to end: find what may be replaced, replace it, and go back if that fails."""

import math

import torch
from torch import nn

from ..core.errors import UserError, some
from ..probe.memory import is_out_of_memory
from ..probe.trace import Trace
from .calibrate import Goal, calibrate
from .copies import find_copies
from .guard import GuardedAuto
from .heads import Heads
from .layers import Layer, find_layers
from .ledger import Ledger
from .origins import UNTRAINED
from .plan import KEPT, Plan
from .request import NEED_DATA, Request
from .rules import PRIOR, Rule, assign_rules
from .runner import Runner, loss_of
from .topology import branch_ends

TINY_BRANCH = 0.01


class StepFails(Exception):
    """The strategy needs the step, which raises or gives no finite loss. Preflight names the cause better."""


@torch.no_grad()
def carry_out(request: Request, model: nn.Module, runner: Runner | None) -> Plan:
    """If the device runs out of memory, start again on fewer examples."""
    while True:
        try:
            return _carry_out(request, model, runner)
        except RuntimeError as failure:
            if runner is None or not is_out_of_memory(failure):
                raise
        if not runner.shrink():  # out here, since the exception holds the failed run's tensors
            return Plan([("model", KEPT, "there is not enough device memory to start it")])


def _carry_out(request: Request, model: nn.Module, runner: Runner | None) -> Plan:
    ledger = Ledger(model, request)
    singles_out = ledger.fresh or request.rules or request.residual
    has_free_matrix = any(parameter.ndim > 1 and parameter not in ledger.kept for parameter in ledger.origins)

    if singles_out or has_free_matrix:  # a model that is kept whole need not be run at all
        ledger.before.add([*model.parameters(), *model.buffers()])
        try:
            _start(ledger, request, runner)
        except StepFails:
            ledger.before.restore()
            ledger.written.clear()
            ledger.mark()
            return Plan([("model", KEPT, "the step fails on the data")])
        except BaseException:  # Ctrl-C too
            ledger.before.restore()
            raise

    ledger.mark()
    return ledger.plan()


def _start(ledger: Ledger, request: Request, runner: Runner | None) -> None:
    trace = _survey(ledger, request, runner)
    ledger.layers = find_layers(ledger.model, trace)
    ledger.follow(find_copies(ledger.model, runner.step if runner else None, trace))
    if runner:
        runner.copies = ledger.copies

    # First what the user singled out, so that the strategy fits the rest around it.
    ledger.reset_fresh()
    filled, at_prior = _apply_rules(ledger, request.rules)

    if request.strategy != "auto":
        filled += _start_by_name(ledger, request, runner)
    if runner and trace:
        if request.strategy == "auto":
            GuardedAuto(ledger, request, runner, trace).start()
        if request.residual:
            _shrink_branches(ledger, request.residual, trace)
        if request.prior_bias:
            at_prior += filled
        _start_at_prior(ledger, at_prior, runner, trace, quieten=request.strategy != "auto")

    ledger.settle()
    broken = ledger.not_finite()
    if broken:
        raise UserError(f"init gave values that are not finite in {some(broken)}, so the model is as it was")


def _survey(ledger: Ledger, request: Request, runner: Runner | None) -> Trace | None:
    """A trace of the step, or None if the strategy has to do without."""
    if runner is None:
        return None
    trace = runner.survey()
    fresh_may_cure_it = ledger.fresh and trace.failure is None
    if math.isfinite(loss_of(trace)) or fresh_may_cure_it:
        return trace
    if request.strategy in NEED_DATA:
        raise StepFails
    return None


def _apply_rules(ledger: Ledger, rules: list[Rule]) -> tuple[list[Layer], list[Layer]]:
    """Returns the layers that were filled, and the heads that want the prior, which waits for the other layers."""
    trained = {layer for layer in ledger.layers if ledger.origins[layer.weight] not in UNTRAINED}
    assigned = assign_rules(rules, ledger.layers, trained)
    ruled_weights = {layer.weight for layer in assigned}

    filled = []
    at_prior = []
    for layer, rule in assigned.items():
        follows_its_original = ledger.copies.get(layer.weight) in ruled_weights
        if ledger.is_protected(layer.weight) or follows_its_original:
            continue
        if layer.bias is not None and not ledger.is_protected(layer.bias):
            ledger.release(layer.bias)
        if rule.strategy == PRIOR:
            at_prior.append(layer)
            continue
        reason = f"matches {rule.match!r}"
        ledger.release(layer.weight)
        ledger.fill(layer, rule, reason)
        ledger.kept[layer.weight] = reason
        filled.append(layer)
    return filled, at_prior


def _start_by_name(ledger: Ledger, request: Request, runner: Runner | None) -> list[Layer]:
    is_lsuv = request.strategy == "lsuv"
    rule = Rule("", "orthogonal" if is_lsuv else request.strategy, request.options)
    layers = ledger.free_layers()
    for layer in layers:
        ledger.fill(layer, rule, layer.role)
    if is_lsuv and runner:
        ledger.settle()
        calibrate(runner, {layer: Goal(1.0) for layer in layers if not layer.hidden_to_hidden})
    return layers


def _shrink_branches(ledger: Ledger, residual: str, trace: Trace) -> None:
    untrained = {p for p, origin in ledger.origins.items() if origin in UNTRAINED and not ledger.is_protected(p)}
    allowed = (untrained | ledger.written) - ledger.copies.keys()
    ends = [op for op in branch_ends(trace) if allowed.issuperset(op.weights)]
    if not ends:
        raise UserError("`residual` is set, but the model has no untrained branch that ends in a layer or norm")

    factor = {"zero": 0.0, "tiny": TINY_BRANCH, "depth": 1 / math.sqrt(len(ends))}[residual]
    weights = {weight for op in ends for weight in op.weights[-2:]}  # of attention's four, the output's two
    for weight in weights:
        weight.mul_(factor)
    ledger.written |= weights
    for layer in ledger.layers:
        if layer.weight in weights:
            layer.scheme = f"{layer.scheme or 'as it was'}, times {factor:.2g}"
            layer.reason = "ends a residual branch"


def _start_at_prior(ledger: Ledger, layers: list[Layer], runner: Runner, trace: Trace, quieten: bool) -> None:
    if not layers:
        return
    heads = Heads(layers, trace, runner.scan)
    for layer in heads.layers.values():
        if layer.bias in ledger.kept:
            layer.bias = None
        if layer.bias is not None:
            ledger.written.add(layer.bias)
    if quieten:
        ledger.settle()
        heads.quieten(ledger.written, runner)
    heads.start_at_prior()
