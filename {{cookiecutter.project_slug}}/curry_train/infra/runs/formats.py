"""The formats of a checkpoint. Every released one must keep opening, so a change raises FORMAT and adds a migration."""

import math
from typing import Any

FORMAT = 2


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of any format, in today's. A bare state dict is left as it is."""
    if state.get("format") == 1:
        state = _from_format_1(state)
    return state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has one optimizer, all of the weights, and no state of the task, of callbacks or of a stream."""
    progress = dict(state["progress"])
    columns = zip(("train/loss", "train/grad_norm"), zip(*progress["unlogged"]))
    progress["unlogged"] = {name: [math.fsum(values), len(values)] for name, values in columns}
    trainer = {"goal": "auto", **state["config"]["trainer"]}  # not every run of this format has that key
    return state | {
        "format": 2,
        "config": state["config"] | {"trainer": trainer},
        "max_steps": trainer["max_steps"],
        "progress": progress,
        "largest_gradient_norm": 0.0,
        "later_phases": [],
        "average": None,
        "hooks": [{"task": {}, "callbacks": {}}],
        "stream": None,
        "omitted": {},
        "data_mark": None,
    }
