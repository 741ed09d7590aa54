"""One initialization from start to end: find what may be replaced, replace it, and go back if that fails."""

import math

import torch
from torch import Tensor, nn

from ..core.errors import UserError, some
from ..probe import declared
from ..probe.ops import NORMS
from ..probe.trace import Trace
from .auto import Auto
from .calibrate import Goal, calibrate
from .construction import record_start
from .copies import find_copies, update_copies
from .fresh import find_fresh, reset
from .heads import Heads
from .keeping import keep_surroundings, keep_whole_layers
from .layers import Layer, find_layers
from .origins import UNTRAINED, Origin, find_origins
from .plan import KEPT, Plan
from .request import NEED_DATA, Request
from .rules import PRIOR, Rule, assign_rules
from .runner import Runner, loss_of
from .snapshot import Snapshot
from .topology import branch_ends

TINY_BRANCH = 0.01
# auto's livelier scores raise a sound loss by a few percent. A rise above this share means that it misread the model.
HARMFUL_RISE = 0.25

FROZEN = "frozen"
COPY = "a copy, which stays equal to its original"


class StepFails(Exception):
    """The strategy needs the step, which raises or gives no finite loss. Preflight names the cause better."""


class Initialization:
    def __init__(self, model: nn.Module, request: Request, runner: Runner | None) -> None:
        self.model = model
        self.request = request
        self.runner = runner
        self.origins = find_origins(model, declared(model, request.pretrained).values())
        self.fresh = find_fresh(model, request.fresh, self.origins)
        self.copies: dict[Tensor, Tensor] = {}  # each copy, and the original that it follows
        self.kept = self._reasons_to_keep()  # why the strategy leaves a parameter alone
        self.written: set[Tensor] = set()  # every other parameter is put back, even if the step changed it
        self.layers = find_layers(model, None)
        self.before = Snapshot([])

    @torch.no_grad()
    def apply(self) -> Plan:
        if self._has_work():
            self.before.add([*self.model.parameters(), *self.model.buffers()])
            try:
                self._start()
            except StepFails:
                self.before.restore()
                return Plan([("model", KEPT, "the step fails on the data")])
            except BaseException:  # Ctrl-C too
                self.before.restore()
                raise
        self._mark()
        return self._plan()

    def _has_work(self) -> bool:
        """A model that is kept whole need not be run at all."""
        if self.fresh or self.request.rules or self.request.residual:
            return True
        return any(parameter.ndim > 1 and parameter not in self.kept for parameter in self.origins)

    def _start(self) -> None:
        trace = self._survey()
        self.layers = find_layers(self.model, trace)
        self._follow_copies(trace)
        self._reset_fresh()
        self.kept = self._reasons_to_keep()
        at_prior = self._apply_rules()

        rest = [layer for layer in self.layers if layer.weight not in self.kept]
        if self.request.strategy == "auto":
            assert trace is not None
            self._start_automatically(rest, trace)
        else:
            self._start_by_name(rest)
        if trace is not None:
            self._shrink_branches(trace)
            self._start_at_prior(at_prior, trace)

        self._settle()
        broken = self._not_finite()
        if broken:
            raise UserError(f"init gave values that are not finite in {some(broken)}, so the model is as it was")

    def _survey(self) -> Trace | None:
        """A trace of the step, or None if the strategy has to do without."""
        if self.runner is None:
            return None
        trace = self.runner.survey()
        if math.isfinite(loss_of(trace)) or (self.fresh and trace.failure is None):
            return trace
        if self.request.strategy in NEED_DATA:
            raise StepFails
        return None

    # What is kept

    def _reasons_to_keep(self) -> dict[Tensor, str]:
        replaceable = UNTRAINED if self.request.restart else (Origin.STOCK,)
        kept = {}
        for parameter, origin in self.origins.items():
            if parameter in self.copies:
                kept[parameter] = COPY
            elif not parameter.requires_grad and parameter not in self.fresh:
                kept[parameter] = FROZEN
            elif origin not in replaceable:
                kept[parameter] = origin.value
        if not self.request.restart:
            keep_whole_layers(self.model, kept)
        return kept

    def _follow_copies(self, trace: Trace | None) -> None:
        step = self.runner.step if self.runner else None
        for copy, original in find_copies(self.model, step, trace).items():
            if original not in self.origins:
                continue
            if self.origins.get(copy) is Origin.DECLARED and original not in self.fresh:
                self.origins[original] = Origin.DECLARED  # what the user says of one is true of both
            # A trained teacher stays trained when its student starts anew.
            follows = original in self.fresh if copy in self.fresh else self.origins[original] in UNTRAINED
            if follows:
                self.copies[copy] = original
        self.before.add(self.copies)
        if self.runner:
            self.runner.copies = self.copies

    def _is_trained(self, parameter: Tensor) -> bool:
        """Or frozen: either way, the parameter will not adapt to a new layer as a new one would."""
        if parameter in self.copies or parameter in self.written:
            return False
        return self.origins[parameter] in (Origin.TRAINED, Origin.DECLARED) or not parameter.requires_grad

    # What the user singled out

    def _reset_fresh(self) -> None:
        done = reset(self.model, self.fresh)
        for layer in self.layers:
            if layer.weight in self.fresh - done:  # a hand-written layer, which has no stock start
                own = self.fresh & {layer.weight, layer.bias}
                for parameter in own:
                    self.kept.pop(parameter, None)
                self._fill(layer, Rule("", "lecun", {}), "fresh")
                done |= own
        self.origins |= dict.fromkeys(done, Origin.STOCK)
        self.written |= done
        self.fresh = done

    def _apply_rules(self) -> list[Layer]:
        """Returns the heads for which a rule asks the prior, which has to wait for the other layers."""
        trained = {layer for layer in self.layers if self.origins[layer.weight] not in UNTRAINED}
        assigned = assign_rules(self.request.rules, self.layers, trained)
        ruled_weights = {layer.weight for layer in assigned}
        at_prior = []
        for layer, rule in assigned.items():
            if self._is_protected(layer.weight) or self.copies.get(layer.weight) in ruled_weights:
                continue
            if layer.bias is not None and not self._is_protected(layer.bias):
                self._release(layer.bias)
            if rule.strategy == PRIOR:
                at_prior.append(layer)
                continue
            reason = f"matches {rule.match!r}"
            self._release(layer.weight)
            self._fill(layer, rule, reason)
            self.kept[layer.weight] = reason
        return at_prior

    def _is_protected(self, parameter: Tensor) -> bool:
        """Only `fresh` replaces what the user froze, declared or asked to load."""
        frozen = not parameter.requires_grad and parameter not in self.fresh
        return frozen or self.origins.get(parameter) is Origin.DECLARED

    def _release(self, parameter: Tensor) -> None:
        self.kept.pop(parameter, None)
        self.copies.pop(parameter, None)

    # The strategies

    def _start_by_name(self, layers: list[Layer]) -> None:
        is_lsuv = self.request.strategy == "lsuv"
        rule = Rule("", "orthogonal" if is_lsuv else self.request.strategy, self.request.options)
        for layer in layers:
            self._fill(layer, rule, layer.role)
        if is_lsuv and self.runner:
            self._settle()
            calibrate(self.runner, {layer: Goal(1.0) for layer in layers if not layer.hidden_to_hidden})

    def _start_automatically(self, layers: list[Layer], trace: Trace) -> None:
        """Start all that is free. If the loss shows harm, start just the heads, and failing that nothing."""
        assert self.runner is not None
        self._settle()
        loss_before = loss_of(self.runner.run() if self.written else trace)
        limit = loss_before + HARMFUL_RISE * abs(loss_before)

        settled = self.copies.keys() | self.written
        chosen = {p for p, origin in self.origins.items() if origin in (Origin.CHOSEN, Origin.IN_DOUBT)}
        chosen = (chosen - settled) & self.kept.keys()
        keep_surroundings(self.layers, trace, self.runner.used_as_is, chosen, self.kept)
        layers = [layer for layer in layers if layer.weight not in self.kept]

        heads = [layer for layer in layers if layer.role == "head" and layer.kind == "dense"]
        attempts = [layers] if heads == layers else [layers, heads]
        for attempt in filter(None, attempts):
            written = set(self.written)
            undo = Snapshot(written)
            trouble = self._attempt(attempt, trace, whole=attempt is layers, limit=limit)
            if trouble is None:
                return
            self.written = written
            undo.restore()
            self._settle()
            for layer in attempt:
                layer.scheme = ""
                layer.reason = trouble

    def _attempt(self, layers: list[Layer], trace: Trace, whole: bool, limit: float) -> str | None:
        """Start these layers, and the norms too if `whole`. Returns what went wrong, if anything did."""
        assert self.runner is not None
        free = {parameter for parameter in self.origins if parameter not in self.kept}
        norms = [op for op in trace.used if whole and op.name in NORMS and op.weights and free.issuperset(op.weights)]
        norms = [op for op in norms if op.weights[0].mean() > 0]  # a zero gain is no one's accident
        self.written.update(op.weights[0] for op in norms)
        for layer in layers:
            self._claim(layer)

        # The gains for Adam were measured on networks that auto starts from end to end.
        held = [layer for layer in self.layers if layer.op and layer.weight not in self.written | self.copies.keys()]
        ends = {op: trunk for op, trunk in branch_ends(trace).items() if self.written.intersection(op.weights)}
        try:
            heads = Heads(layers, trace, self.runner.scan)
            auto = Auto(
                layers=layers,
                norms=norms,
                ends=ends,
                spreads=heads.spreads,
                trained={layer.weight for layer in held if self._is_trained(layer.weight)},
                bold=self.request.adaptive and not held,
                trace=trace,
                runner=self.runner,
            )
            auto.start()
            if self.request.prior_bias:
                heads.start_at_prior(layers)
        except Exception as failure:  # the model can train from the start that it has
            first_line, _, _ = str(failure).strip().partition("\n")
            return f"auto failed with {type(failure).__name__}: {first_line}"

        self._settle()
        loss = loss_of(self.runner.run())
        if not math.isfinite(loss) or self._not_finite():
            return "auto's start gave values that are not finite"
        if loss > limit:
            return f"auto's start raised the loss to {loss:.3g}"
        return None

    def _shrink_branches(self, trace: Trace) -> None:
        if self.request.residual is None:
            return
        untrained = {p for p, origin in self.origins.items() if origin in UNTRAINED and not self._is_protected(p)}
        allowed = (untrained | self.written) - self.copies.keys()
        ends = [op for op in branch_ends(trace) if allowed.issuperset(op.weights)]
        if not ends:
            raise UserError("`residual` is set, but the model has no untrained branch that ends in a layer or norm")

        factor = {"zero": 0.0, "tiny": TINY_BRANCH, "depth": 1 / math.sqrt(len(ends))}[self.request.residual]
        weights = {weight for op in ends for weight in op.weights[-2:]}  # of attention's four, the output's two
        for weight in weights:
            weight.mul_(factor)
        self.written |= weights
        for layer in self.layers:
            if layer.weight in weights:
                layer.scheme = f"{layer.scheme or 'as it was'}, times {factor:.2g}"
                layer.reason = "ends a residual branch"

    def _start_at_prior(self, by_rule: list[Layer], trace: Trace) -> None:
        """For the heads that a rule names, and with `prior_bias` for those that a named strategy has filled."""
        assert self.runner is not None
        is_auto = self.request.strategy == "auto"
        layers = list(by_rule)
        if self.request.prior_bias and not is_auto:
            layers += [layer for layer in self.layers if layer.weight in self.written]
        elif self.request.prior_bias:  # auto has done its own, which leaves those that a rule filled
            layers += [layer for layer in self.layers if layer.weight in self.written and layer.weight in self.kept]
        layers = [layer for layer in layers if not layer.scheme.endswith("prior bias")]
        if not layers:
            return

        heads = Heads(layers, trace, self.runner.scan)
        for layer in heads.layers.values():
            if layer.bias in self.kept:
                layer.bias = None
            elif layer.bias is not None:
                self.written.add(layer.bias)
        if not is_auto:
            self._settle()
            heads.quieten([layer for layer in layers if layer.weight in self.written], self.runner)
        heads.start_at_prior(layers)

    # Writing

    def _claim(self, layer: Layer) -> None:
        """Note that the layer is about to be written, and hide a bias that must stay."""
        if layer.bias in self.kept:
            layer.bias = None
        self.written.add(layer.weight)
        if layer.bias is not None:
            self.written.add(layer.bias)

    def _fill(self, layer: Layer, rule: Rule, reason: str) -> None:
        self._claim(layer)
        # A strategy may write more of its module than it was given. Keep what it gives to another layer's weight.
        neighbours = set(layer.module.parameters()) & self.written
        others = Snapshot(neighbours - {layer.weight, layer.bias})
        rule.fill(layer, reason)
        others.restore()

    def _settle(self) -> None:
        """Undo every write that was not meant, whether a strategy made it or the step, and update the copies."""
        self.before.restore(but=self.written | set(self.model.buffers()))
        self.before.restore_padding_rows(self.model)
        update_copies(self.copies)

    def _not_finite(self) -> list[str]:
        written = [(name, p) for name, p in self.model.named_parameters() if p in self.written]
        return [name for name, parameter in written if not parameter.isfinite().all()]

    # Reporting

    def _mark(self) -> None:
        """Tell preflight which parameters are trained, and later calls which ones this call started."""
        for parameter, origin in self.origins.items():
            if self.copies.get(parameter, parameter) in self.written:
                vars(parameter).pop("loaded", None)
                vars(parameter).pop("loaded_on_request", None)
                record_start(parameter)
            elif origin is Origin.TRAINED and parameter not in self.copies:
                parameter.loaded = True  # type: ignore[attr-defined]

    def _plan(self) -> Plan:
        rows = []
        for layer in self.layers:
            if self.copies.get(layer.weight) in self.written:
                rows.append((layer.name, "as its original", COPY))
            elif layer.scheme:
                rows.append((layer.name, layer.scheme, layer.reason))
            elif layer.weight in self.fresh:
                rows.append((layer.name, "stock, as fresh asks", self.kept.get(layer.weight, layer.reason)))
            else:
                rows.append((layer.name, KEPT, self.kept.get(layer.weight, layer.reason)))

        # Norms and bare parameters are listed only if they hold something of their own.
        in_layers = {parameter for layer in self.layers for parameter in layer.module.parameters(recurse=False)}
        for name, parameter in self.model.named_parameters():
            origin = self.origins.get(parameter, Origin.STOCK)
            if origin is not Origin.STOCK and parameter not in in_layers and parameter not in self.written:
                rows.append((name, KEPT, origin.value))
        return Plan(rows)
