"""Values that a config takes from the environment may be secrets, so a run stores `${oc.env:NAME}` in their place.

The config's `environment` key says which those are: for each, its dotted key and the text to store.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from ..core.errors import UserError

MENTION = re.compile(r"oc\.env:[\s'\"\\]*(\w+)")  # in a config as it was written, perhaps with a default
VARIABLE = re.compile(r"\$\{oc\.env:([^}]+)\}")
NOT_SECRET = ("WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY")


def stand_ins(unresolved: Any, resolved: dict[str, Any]) -> dict[str, str]:
    """The text to store for each value that holds an environment variable's, directly or through another key."""
    variables = [name for name in MENTION.findall(repr(unresolved)) if os.environ.get(name)]
    by_value = {os.environ[name]: name for name in variables if name not in NOT_SECRET}
    if not by_value:
        return {}
    any_value = re.compile("|".join(map(re.escape, sorted(by_value, key=len, reverse=True))))
    as_written = dict(_values(unresolved))
    found = {}
    for key, value in _values(resolved):
        if isinstance(value, str) and value != as_written.get(key) and any_value.search(value):
            found[key] = any_value.sub(lambda match: f"${{oc.env:{by_value[match[0]]}}}", value)
    return found


def concealed(config: dict[str, Any]) -> dict[str, Any]:
    """The config as it may be written down."""
    stored = config.get("environment", {})
    return _changed(config, lambda key, value: stored.get(key, value))


def revealed(config: dict[str, Any], *sections: str) -> dict[str, Any]:
    """A stored config, with the values of these sections read from the environment again."""

    def reveal(key: str, value: Any) -> Any:
        if key not in config.get("environment", {}) or key.partition(".")[0] not in sections:
            return value
        for variable in VARIABLE.findall(value):
            if variable not in os.environ:
                raise UserError(f"the run took {key} from the environment variable {variable}; set it again")
        return VARIABLE.sub(lambda match: os.environ[match[1]], value)

    return _changed(config, reveal)


def _values(config: Any) -> list[tuple[str, Any]]:
    """Each dotted key and its value."""
    found: list[tuple[str, Any]] = []
    _changed(config, lambda key, value: found.append((key, value)))
    return found


def _changed(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy of a config, with `change(dotted key, value)` in place of each value."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: _changed(part, change, f"{prefix}{name}") for name, part in value.items()}
    if isinstance(value, list):
        return [_changed(part, change, f"{prefix}{index}") for index, part in enumerate(value)]
    return change(key, value)
