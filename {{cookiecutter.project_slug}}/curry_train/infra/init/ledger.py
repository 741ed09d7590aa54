"""The account of one initialization: which parameters are kept, which were written, and what they held before."""

from torch import Tensor, nn

from ..probe import declared
from ..probe.failures import is_finite
from .construction import record_start
from .copies import update_copies
from .fresh import find_fresh, reset
from .keeping import keep_whole_layers
from .layers import Layer, find_layers
from .origins import UNTRAINED, Origin, find_origins
from .plan import KEPT, Plan
from .request import Request
from .rules import Rule
from .snapshot import Snapshot

FROZEN = "frozen"
COPY = "a copy, which stays equal to its original"


class Ledger:
    """A write lasts only if its parameter is in `written`: `settle` puts every other one back."""

    def __init__(self, model: nn.Module, request: Request) -> None:
        self.model = model
        self.restart = request.restart
        self.layers = find_layers(model, None)
        self.origins = find_origins(model, declared(model, request.pretrained).values())
        self.fresh = find_fresh(model, request.fresh, self.origins)
        self.copies: dict[Tensor, Tensor] = {}  # each copy, and the original that it follows
        self.kept = self._reasons_to_keep()  # why the strategy leaves a parameter alone
        self.written: set[Tensor] = set()
        self.before = Snapshot([])

    # What is kept

    def _reasons_to_keep(self) -> dict[Tensor, str]:
        replaceable = UNTRAINED if self.restart else (Origin.STOCK,)
        kept = {}
        for parameter, origin in self.origins.items():
            if parameter in self.copies:
                kept[parameter] = COPY
            elif self._is_frozen(parameter):
                kept[parameter] = FROZEN
            elif origin not in replaceable:
                kept[parameter] = origin.value
        if not self.restart:
            keep_whole_layers(self.model, kept)
        return kept

    def free_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.weight not in self.kept]

    def follow(self, copies: dict[Tensor, Tensor]) -> None:
        """From here on, these copies get whatever their originals get."""
        for copy, original in copies.items():
            if original not in self.origins:
                continue  # it lies outside the model
            if self.origins.get(copy) is Origin.DECLARED and original not in self.fresh:
                self.origins[original] = Origin.DECLARED  # what the user says of one is true of both
            # A trained teacher stays trained when only its student starts anew.
            follows = original in self.fresh if copy in self.fresh else self.origins[original] in UNTRAINED
            if follows:
                self.copies[copy] = original
        self.before.add(self.copies)
        self.kept = self._reasons_to_keep()

    def release(self, parameter: Tensor) -> None:
        """The user asked for this parameter in particular."""
        self.kept.pop(parameter, None)
        self.copies.pop(parameter, None)

    def is_protected(self, parameter: Tensor) -> bool:
        """Only `fresh` replaces what the user froze, declared or asked to load."""
        return self._is_frozen(parameter) or self.origins.get(parameter) is Origin.DECLARED

    def is_trained_or_frozen(self, parameter: Tensor) -> bool:
        return self.is_protected(parameter) or self.origins[parameter] is Origin.TRAINED

    def _is_frozen(self, parameter: Tensor) -> bool:
        return not parameter.requires_grad and parameter not in self.fresh

    # Writing

    def reset_fresh(self) -> None:
        """Give the parameters in `fresh` their stock start, and so leave them to the strategy."""
        done = reset(self.model, self.fresh)
        hand_written = [layer for layer in self.layers if layer.weight in self.fresh and layer.weight not in done]
        for layer in hand_written:
            done |= self.fresh & {layer.weight, layer.bias}
        self.origins |= dict.fromkeys(done, Origin.STOCK)
        self.written |= done
        self.fresh = done
        self.kept = self._reasons_to_keep()
        for layer in hand_written:  # these have no stock start, so they get the nearest thing
            self.fill(layer, Rule("", "lecun", {}), "fresh")

    def claim(self, layer: Layer) -> None:
        """Note that the layer is about to be written, and hide a bias that must stay."""
        if layer.bias in self.kept:
            layer.bias = None
        self.written.add(layer.weight)
        if layer.bias is not None:
            self.written.add(layer.bias)

    def fill(self, layer: Layer, rule: Rule, reason: str) -> None:
        self.claim(layer)
        # A strategy may reset its whole module, in which another layer has been started already.
        started = self.written.intersection(layer.module.parameters())
        neighbours = Snapshot(started - {layer.weight, layer.bias})
        rule.fill(layer, reason)
        neighbours.restore()

    def settle(self) -> None:
        """Undo every write that was not meant, whether a strategy made it or the step, and update the copies."""
        self.before.restore(but=self.written | set(self.model.buffers()))
        self.before.restore_padding_rows(self.model)
        update_copies(self.copies)

    def not_finite(self) -> list[str]:
        written = [(name, p) for name, p in self.model.named_parameters() if p in self.written]
        return [name for name, parameter in written if not is_finite(parameter)]

    # Reporting

    def mark(self) -> None:
        """Tell preflight which parameters are trained, and later calls which ones this call started."""
        for parameter, origin in self.origins.items():
            if self.copies.get(parameter, parameter) in self.written:
                vars(parameter).pop("loaded", None)
                vars(parameter).pop("loaded_on_request", None)
                record_start(parameter)
            elif origin is Origin.TRAINED and parameter not in self.copies:
                parameter.loaded = True  # type: ignore[attr-defined]

    def plan(self) -> Plan:
        rows = [(layer.name, *self._start_and_reason(layer)) for layer in self.layers]

        # Norms and bare parameters are listed only if they hold something of their own.
        in_layers = {parameter for layer in self.layers for parameter in (layer.weight, layer.bias)}
        for name, parameter in self.model.named_parameters():
            origin = self.origins.get(parameter, Origin.STOCK)
            started = self.copies.get(parameter, parameter) in self.written
            if origin is not Origin.STOCK and parameter not in in_layers and not started:
                rows.append((name, KEPT, origin.value))
        return Plan(rows)

    def _start_and_reason(self, layer: Layer) -> tuple[str, str]:
        if self.copies.get(layer.weight) in self.written:
            return "as its original", COPY
        if layer.scheme:
            return layer.scheme, layer.reason
        start = "stock, as `fresh` asks" if layer.weight in self.fresh else KEPT
        return start, self.kept.get(layer.weight, layer.reason)
