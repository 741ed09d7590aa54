"""Frozen pretrained weights stay out of checkpoints: the model's constructor loads them again anyway."""

import copy
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from ..core.checksums import checksum
from ..core.errors import UserError, some
from .shards import read_weights


def base_checksums(model: nn.Module, base: set[Tensor]) -> dict[str, int]:
    """`base` holds the frozen weights that a newly built model has loaded from elsewhere."""
    return {name: checksum(p) for name, p in model.named_parameters(remove_duplicate=False) if p in base}


def without_base(state: dict[str, Any], checksums: dict[str, int]) -> dict[str, Any]:
    """The checkpoint without those of them that are still as they were built. A teacher's, for one, will have moved."""
    weights = copy.copy(state["model"])
    omitted = {name: known for name, known in checksums.items() if name in weights and checksum(weights[name]) == known}
    for name in omitted:
        del weights[name]
    return state | {"model": weights, "omitted": omitted}


def full_weights(state: dict[str, Any], model: nn.Module, averaged: bool) -> dict[str, Any]:
    """A checkpoint's weights, completed from a newly built model. `averaged` takes the moving average, if it has one."""
    built = model.state_dict()
    weights = copy.copy(state["model"])
    changed = [name for name, known in state["omitted"].items() if name not in built or checksum(built[name]) != known]
    if changed:
        raise UserError(f"the run was trained on other pretrained weights than the model now loads: {some(changed)}")
    weights.update({name: built[name] for name in state["omitted"]})
    if averaged and state["average"]:
        aliases = _aliases(model)
        for name, average in state["average"].items():
            weights.update(dict.fromkeys(aliases.get(name, [name]), average))
    return read_weights(state, weights, built)


def _aliases(model: nn.Module) -> dict[str, list[str]]:
    """For each tensor's first name, all of its names. A tied weight has several."""
    names = defaultdict(list)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        names[tensor].append(name)
    return {aliases[0]: aliases for aliases in names.values()}
