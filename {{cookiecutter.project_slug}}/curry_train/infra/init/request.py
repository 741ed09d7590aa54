"""The arguments of one call of `initialize`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .rules import PRIOR, Rule

NEED_DATA = ("auto", "lsuv")
RESIDUAL_STARTS = ("zero", "tiny", "depth")


@dataclass
class Request:
    strategy: str
    restart: bool  # whether to replace a start that the model chose, as well as the stock one
    prior_bias: bool
    options: dict[str, Any] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    residual: str | None = None
    pretrained: bool | Iterable[str] = False
    fresh: Iterable[str] = ()
    adaptive: bool = True

    @property
    def needs_data(self) -> bool:
        wants_prior = self.prior_bias or any(rule.strategy == PRIOR for rule in self.rules)
        return self.strategy in NEED_DATA or wants_prior or self.residual is not None
