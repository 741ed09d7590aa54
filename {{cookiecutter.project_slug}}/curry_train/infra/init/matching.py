"""The parameters that a `match` pattern means, for optimizer.groups and trainer.unfreeze."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..core.errors import unknown
from ..probe import Step
from .layers import KINDS, find_layers
from .rules import name_matches
from .runner import Runner

ROLES = ("input", "hidden", "head")


def matching_parameters(model: nn.Module, pattern: str, data: Iterable[Any], step: Step) -> set[str]:
    """By a name pattern or a module type or, if neither fits, by a role or a kind, which takes a run of the step."""
    matched = {p for name, p in model.named_parameters(remove_duplicate=False) if name_matches(name, pattern)}
    for module in model.modules():
        if any(base.__name__ == pattern for base in type(module).__mro__):
            matched.update(module.parameters())
    if not matched and pattern in (*ROLES, *KINDS):
        for layer in find_layers(model, Runner(model, step, data).run()):
            if pattern in (layer.role, layer.kind):
                matched.update(p for p in (layer.weight, layer.bias) if isinstance(p, nn.Parameter))
    if not matched:
        raise unknown("layer", pattern, [name for name, _ in model.named_modules() if name])
    return {name for name, parameter in model.named_parameters() if parameter in matched}
