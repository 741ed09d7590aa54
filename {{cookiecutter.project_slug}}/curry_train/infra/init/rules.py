"""A strategy with its options, and the layers that it is for."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ..core.errors import UserError, unknown
from .layers import Layer
from .strategies import STRATEGIES, clear_bias

PRIOR = "prior"  # in a rule, in place of a strategy: start this head's bias at the targets' prior


@dataclass(eq=False)
class Rule:
    match: str | type
    strategy: str
    options: dict[str, Any]

    def names(self, layer: Layer) -> bool:
        return not isinstance(self.match, type) and name_matches(layer.name, str(self.match))

    def matches(self, layer: Layer) -> bool:
        """By its name or a parent's, its type, its role or its kind."""
        if isinstance(self.match, type):
            return isinstance(layer.module, self.match)
        type_names = [base.__name__ for base in type(layer.module).__mro__]
        return self.names(layer) or self.match in (*type_names, layer.role, layer.kind)

    def fill(self, layer: Layer, reason: str) -> None:
        STRATEGIES[self.strategy](layer, **self.options)
        if self.strategy != "default":
            clear_bias(layer)
        layer.scheme = self.strategy
        layer.reason = reason


def name_matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits a parameter's name, or the name of a module around it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def parse_rule(given: Mapping[str, Any]) -> Rule:
    if not isinstance(given, Mapping) or "match" not in given or "strategy" not in given:
        raise UserError(f"each init rule needs `match` and `strategy`, and {given!r} lacks one")
    options = {key: value for key, value in given.items() if key not in ("match", "strategy")}
    check_strategy(given["strategy"], options, also=(PRIOR,))
    return Rule(given["match"], given["strategy"], options)


def check_strategy(name: str, options: Mapping[str, Any], also: tuple[str, ...]) -> None:
    """Refuse a strategy or an option that does not exist. `also` are further names, which take no options."""
    if name not in (*STRATEGIES, *also):
        raise unknown("init strategy", name, [*also, *STRATEGIES])
    parameters = list(inspect.signature(STRATEGIES[name]).parameters.values()) if name in STRATEGIES else []
    defaults = {parameter.name: parameter.default for parameter in parameters[1:]}  # the first is the layer
    for key, value in options.items():
        if key not in defaults:
            raise unknown(f"option of {name}", key, defaults)
        if isinstance(defaults[key], float) and not isinstance(value, int | float):
            raise UserError(f"the init option {key} must be a number, not {value!r}")


def assign_rules(rules: list[Rule], layers: list[Layer], trained: set[Layer]) -> dict[Layer, Rule]:
    """The first rule that matches each layer.

    A rule for a type, a role or a kind passes over the `trained` layers, unless it matches no others.
    """
    assigned: dict[Layer, Rule] = {}
    for rule in rules:
        matched = [layer for layer in layers if rule.matches(layer)]
        if not matched:
            names = [layer.name.removesuffix(".weight") for layer in layers]
            raise unknown("layer in an init rule:", rule.match, names)
        meant = [layer for layer in matched if layer not in trained or rule.names(layer)]
        for layer in meant or matched:
            assigned.setdefault(layer, rule)
    return assigned
