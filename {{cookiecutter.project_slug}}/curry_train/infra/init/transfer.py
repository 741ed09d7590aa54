"""Starting from trained weights. Loaded parameters are marked, so that init keeps them and preflight trusts them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import UserError, some, unknown
from ..core.wrappers import unwrap

Source = nn.Module | Mapping[str, Any] | str | Path


def _state(source: Source) -> dict[str, Any]:
    if isinstance(source, str | Path):
        if not Path(source).expanduser().is_file():
            raise UserError(f"there is no weights file at {source}")
        source = torch.load(Path(source).expanduser(), map_location="cpu", weights_only=True)
    state: Any = unwrap(source).state_dict() if isinstance(source, nn.Module) else source
    state = next((state[key] for key in ("model", "state_dict") if isinstance(state.get(key), Mapping)), state)
    return {name.replace("_orig_mod.", ""): value for name, value in state.items()}


def _copy(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    model.load_state_dict(state, strict=False)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state:
            parameter.loaded = True  # type: ignore[attr-defined]
    return list(state)


def load_weights(model: nn.Module, source: Source, fresh: Iterable[str] = ()) -> list[str]:
    """Load every weight, except the submodules or patterns in `fresh`, and return the names that matched.

    Any other difference in names or shapes is an error, and then nothing is loaded.
    """
    model, state = unwrap(model), _state(source)
    own = model.state_dict()
    if all(name.startswith("module.") for name in state) and not any(name.startswith("module.") for name in own):
        state = {name.removeprefix("module."): value for name, value in state.items()}
    for pattern in [fresh] if isinstance(fresh, str) else fresh:
        if not (skipped := {name for name in own | state if fnmatch(name, pattern) or name.startswith(f"{pattern}.")}):
            raise unknown("layer in `fresh`:", pattern, dict.fromkeys(name.rpartition(".")[0] for name in own))
        own, state = ({name: t for name, t in part.items() if name not in skipped} for part in (own, state))
    problems = {
        "missing from the source": [name for name in own if name not in state],
        "not in the model": [name for name in state if name not in own],
        "of another shape": [name for name in own if name in state and own[name].shape != state[name].shape],
    }
    if found := [f"{len(names)} {kind} ({some(names)})" for kind, names in problems.items() if names]:
        raise UserError(f"the weights do not fit: {'; '.join(found)}. List the layers that start anew as `fresh`")
    return _copy(model, state)


def load_shallower(model: nn.Module, source: Source) -> list[str]:
    """Load a shallower model's layers: by name, and those after the new depth by their place from the end."""
    model, state = unwrap(model), _state(source)

    def by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
        modules: dict[str, dict[str, Any]] = {}
        for name, tensor in tensors.items():
            modules.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor.shape
        return modules

    old, new = by_module(state), by_module(model.state_dict())
    pairs = {list(old)[-1]: list(new)[-1]} if list(old.values())[-1] == list(new.values())[-1] else {}
    unpaired = [name for name in old if name not in pairs and name not in pairs.values()]
    pairs |= {name: name for name in unpaired if new.get(name) == old[name]}
    for name in [name for name in reversed(old) if name not in pairs]:
        free = [other for other in new if other not in pairs.values() and new[other] == old[name]]
        if not free:
            raise UserError(f"the deeper model has no place for the layer {name!r}: it must keep the same widths")
        pairs[name] = free[-1]
    renamed = {f"{pairs[m]}.{key}".lstrip("."): state[f"{m}.{key}".lstrip(".")] for m in old for key in old[m]}
    return _copy(model, renamed)
