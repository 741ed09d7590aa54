"""Start a model well: `initialize(model, "auto", data=train_data, loss_fn=loss_fn)`."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.batches import fields
from ..core.errors import UserError, unknown
from ..core.wrappers import unwrap
from ..findings import Skip
from ..probe import Step, declared, make_step
from ..probe.scan import Scan
from ..probe.summary import rms
from ..probe.terms import Term, find_terms
from ..probe.trace import Op
from ..probe.weights import plainly_trained
from .auto import auto
from .calibrate import Goal, Run, calibrate
from .layers import Layer, branch_ends, find_layers
from .prior import prior_bias as best_bias
from .prior import target_spread
from .runner import prepare
from .schemes import STRATEGIES, clear_bias, strategy
from .transfer import Source, load_shallower, load_weights

__all__ = ["Layer", "Plan", "grow", "initialize", "load_weights", "strategy"]

RESIDUAL = ("zero", "tiny", "depth")


@dataclass
class Plan:
    """What each weight got, and why."""

    rows: list[tuple[str, str, str]]

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, scheme, reason in self.rows:
            groups.setdefault((scheme, reason), []).append(name.removesuffix(".weight"))
        table = [("layer", "start", "why")]
        table += [(names[0] + (f" +{len(names) - 1}" if names[1:] else ""), *key) for key, names in groups.items()]
        widths = [max(len(row[column]) for row in table) for column in (0, 1)]
        return "\n".join(f"{a:{widths[0]}}  {b:{widths[1]}}  {c}".rstrip() for a, b, c in table)


def initialize(
    model: nn.Module,
    strategy: str = "auto",
    data: Iterable[Any] | None = None,
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    step: Step | None = None,
    *,
    rules: Iterable[Mapping[str, Any]] = (),
    prior_bias: bool | None = None,
    residual: str | None = None,
    pretrained: bool | Iterable[str] = False,
    adaptive: bool = True,
    verbose: bool = True,
    **options: Any,
) -> Plan:
    """Initialize the model in place, except for frozen, loaded and `pretrained` weights, and padding rows.

    `strategy` is "auto", "lsuv" or a name in STRATEGIES, and `options` are its keyword arguments. Each of `rules`
    is {"match": a name pattern, layer type or role, "strategy": ..., **options}; the first that matches a layer wins.
    `prior_bias` starts each head at the targets' prior. `residual` starts branches at "zero", "tiny" or by "depth".
    Pass `adaptive=False` if you train with SGD: "auto" then leaves out the gains that suit Adam and its kin.
    """
    rules = [dict(rule) for rule in rules]
    prior_bias = strategy == "auto" if prior_bias is None else prior_bias
    _validate(strategy, options, rules, residual)
    wants_prior = prior_bias or any(rule["strategy"] == "prior" for rule in rules)
    if data is None and (strategy in ("auto", "lsuv") or wants_prior or residual):
        raise UserError("auto, lsuv, the prior bias and residual branches need `data`, and `loss_fn` or `step`")
    model = unwrap(model)
    scan, run = (None, None) if data is None else prepare(model, data, make_step(loss_fn, step))
    with torch.no_grad():
        trace = run(None) if run else None
        kept = _kept(model, pretrained, guess=strategy == "auto")
        if trace and (trace.failure or not all(t.isfinite().all() for t in fields(trace.result).values())):
            trace = None  # preflight names the cause better than a traceback from here would
            if strategy in ("auto", "lsuv"):
                return _shown(Plan([("model", "kept", "the step fails on the data")]), verbose)
        layers = find_layers(model, trace)
        ruled = _match(rules, layers)
        free = [layer for layer in layers if layer.weight not in kept]
        by_hand = {layer: rule for layer, rule in ruled.items() if layer in free and rule["strategy"] != "prior"}
        rest = [layer for layer in free if layer not in by_hand]
        with _untouched(model, kept):
            for layer in rest if strategy != "auto" else ():
                _fill(layer, {"strategy": "orthogonal" if strategy == "lsuv" else strategy, **options}, layer.role)
            for layer, rule in by_hand.items():
                _fill(layer, rule, f"matches {rule['match']!r}")
            if trace and run and scan:
                ends = {op: trunk for op, trunk in branch_ends(trace).items() if not kept.intersection(op.weights)}
                terms = [term for term in find_terms(trace) if term.direct]
                heads = {t: layer for t in terms for layer in free if layer.weight in set(t.heads[0].weights)}
                spreads = {t.heads[0]: target_spread(t, scan) for t in heads if t.kind == "values"}
                if strategy == "auto":
                    auto(rest, trace, ends, spreads, run, kept, adaptive)
                elif strategy == "lsuv":
                    calibrate(run, {layer: Goal(1.0) for layer in rest if "_hh" not in layer.name})
                if residual:
                    _shrink_branches(ends, layers, residual)
                if not prior_bias:
                    heads = {t: layer for t, layer in heads.items() if layer in ruled and layer not in by_hand}
                _start_at_prior(heads, spreads, scan, run, quieten=strategy != "auto")
    for layer in set(layers) - set(free):
        layer.scheme, layer.reason = "kept", "frozen or trained"
    return _shown(Plan([(layer.name, layer.scheme, layer.reason) for layer in layers]), verbose and strategy == "auto")


def grow(
    model: nn.Module, shallower: Source, data: Iterable[Any], loss_fn: Any = None, step: Step | None = None
) -> Plan:
    """Start a deep model from a trained shallower one, with its new layers at or near the identity."""
    load_shallower(model, shallower)
    return initialize(model, "auto", data, loss_fn, step)


def _shown(plan: Plan, verbose: bool) -> Plan:
    if verbose:
        print(plan, flush=True)
    return plan


def _validate(name: str, options: dict[str, Any], rules: list[dict[str, Any]], residual: str | None) -> None:
    if residual not in (None, *RESIDUAL):
        raise unknown("residual start", residual, RESIDUAL)
    if any("match" not in rule or "strategy" not in rule for rule in rules):
        raise UserError("each init rule needs `match` and `strategy`")
    for rule, special in [({"strategy": name, **options}, ("auto", "lsuv")), *((rule, ("prior",)) for rule in rules)]:
        if rule["strategy"] not in (*STRATEGIES, *special):
            raise unknown("init strategy", rule["strategy"], [*special, *STRATEGIES])
        fill = STRATEGIES.get(rule["strategy"])
        known = dict(list(inspect.signature(fill).parameters.items())[1:]) if fill else {}
        for key in rule.keys() - {"match", "strategy"}:
            if key not in known:
                raise unknown(f"option of {rule['strategy']}", key, known)
            if isinstance(known[key].default, float) and not isinstance(rule[key], int | float):
                raise UserError(f"the init option {key} must be a number, not {rule[key]!r}")


def _match(rules: list[dict[str, Any]], layers: list[Layer]) -> dict[Layer, dict[str, Any]]:
    ruled: dict[Layer, dict[str, Any]] = {}
    for rule in rules:
        if not (found := [layer for layer in layers if layer.matches(rule["match"])]):
            names = [layer.name.removesuffix(".weight") for layer in layers]
            raise unknown("layer in an init rule:", rule["match"], names)
        ruled = dict.fromkeys(found, rule) | ruled
    return ruled


def _fill(layer: Layer, rule: dict[str, Any], reason: str) -> None:
    options = {key: value for key, value in rule.items() if key not in ("match", "strategy")}
    STRATEGIES[rule["strategy"]](layer, **options)
    if rule["strategy"] != "default":
        clear_bias(layer)
    layer.scheme, layer.reason = rule["strategy"], reason


def _kept(model: nn.Module, pretrained: bool | Iterable[str], guess: bool) -> set[Tensor]:
    """Frozen, loaded and declared weights. If none is declared or loaded, `guess` adds those plainly trained."""
    kept: set[Tensor] = {p for module in declared(model, pretrained).values() for p in module.parameters()}
    kept |= {p for p in model.parameters() if getattr(p, "loaded", False)}
    if guess and not kept:
        kept = plainly_trained(model)
    return kept | {p for p in model.parameters() if not p.requires_grad}


@contextmanager
def _untouched(model: nn.Module, kept: set[Tensor]) -> Iterator[None]:
    """Put back the padding rows, and kept tensors that share a layer with free ones."""
    mixed = [m for m in model.modules() if not kept.issuperset(m.parameters(recurse=False))]
    parts: list[Tensor] = [p for module in mixed for p in module.parameters(recurse=False) if p in kept]
    tables = [m for m in mixed if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    parts += [table.weight[table.padding_idx] for table in tables if table.padding_idx is not None]
    saved = [part.clone() for part in parts]
    try:
        yield
    finally:
        for part, values in zip(parts, saved):
            part.copy_(values)


def _shrink_branches(ends: Iterable[Op], layers: list[Layer], residual: str) -> None:
    if not (weights := {w for op in ends for w in (op.weights[-2:] if op.layer else op.weights)}):
        raise UserError("`residual` is set, but the model has no residual branch that ends in a layer or norm")
    factor = {"zero": 0.0, "tiny": 0.01, "depth": 1 / math.sqrt(len(list(ends)))}[residual]
    for weight in weights:
        weight.mul_(factor)
    for layer in layers:
        if layer.weight in weights:
            layer.scheme, layer.reason = f"{layer.scheme}, times {factor:.2g}", "ends a residual branch"


def _start_at_prior(heads: dict[Term, Layer], spreads: dict[Op, float], scan: Scan, run: Run, quieten: bool) -> None:
    """Set each head's bias to the prior. Large random scores would drown it, so those are scaled down first."""
    if quieten and heads:
        goals = {
            layer: Goal(0.5 * spreads.get(term.heads[0], 1.0), longest=rms(layer.weight) * layer.shape[1] ** 0.5)
            for term, layer in heads.items()
            if layer.kind == "dense" and layer.weight.any()
        }
        for layer in goals:
            clear_bias(layer)
        calibrate(run, goals)
    for term, layer in heads.items():
        if layer.bias is not None and list(heads.values()).count(layer) == 1:
            with suppress(Skip):
                layer.bias.copy_(best_bias(term, scan))
                layer.scheme += ", prior bias"
