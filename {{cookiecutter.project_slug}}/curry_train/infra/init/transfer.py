"""Starting from trained weights. Loaded parameters are marked, so that init keeps them and preflight trusts them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import UserError, some, unknown
from ..core.wrappers import unwrap
from ..runs.base_weights import full_weights
from ..runs.checkpoints import read_checkpoint
from ..runs.storable import decode
from .rules import name_matches

Source = nn.Module | Mapping[str, Any] | str | Path
Shapes = dict[str, torch.Size]  # of one module's tensors, by key

CHECKPOINT_KEYS = ("model", "state_dict")  # where our checkpoints and Lightning's hold the weights
COMPILE_PREFIX = "_orig_mod."
DDP_PREFIX = "module."


def load_weights(model: nn.Module, source: Source, fresh: Iterable[str] = ()) -> list[str]:
    """Load every weight, except the submodules or patterns in `fresh`, and return the names that matched.

    Any other difference in names or shapes is an error, and then nothing is loaded.
    """
    model = unwrap(model)
    own = model.state_dict()
    given = _read(source, model)
    saved_under_ddp = all(name.startswith(DDP_PREFIX) for name in given)
    if saved_under_ddp and not any(name.startswith(DDP_PREFIX) for name in own):
        given = {name.removeprefix(DDP_PREFIX): tensor for name, tensor in given.items()}

    skipped = names_in(fresh, [*own, *given])
    own = {name: tensor for name, tensor in own.items() if name not in skipped}
    given = {name: tensor for name, tensor in given.items() if name not in skipped}

    misfits = {
        "missing from the source": [name for name in own if name not in given],
        "not in the model": [name for name in given if name not in own],
        "of another shape": [name for name in own if name in given and not _fits(own[name], given[name])],
    }
    problems = [f"{len(names)} {kind} ({some(names)})" for kind, names in misfits.items() if names]
    if problems:
        raise UserError(f"the weights do not fit: {'; '.join(problems)}. List the layers that start anew as `fresh`")
    return _load(model, given)


def names_in(fresh: Iterable[str], names: list[str], must_match: bool = True) -> set[str]:
    """The tensor names that the submodules or patterns in `fresh` cover."""
    covered: set[str] = set()
    for pattern in [fresh] if isinstance(fresh, str) else fresh:
        matched = {name for name in names if name_matches(name, str(pattern))}
        if must_match and not matched:
            modules = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise unknown("layer in `fresh`:", pattern, modules)
        covered |= matched
    return covered


def load_shallower(model: nn.Module, source: Source) -> list[str]:
    """Load a shallower model's layers: by name, and those after the new depth by their place from the end."""
    model = unwrap(model)
    given = _read(source, model)
    old = _shapes_by_module(given)
    new = _shapes_by_module(model.state_dict())

    # The heads go first: in a deeper nn.Sequential, the old head's name belongs to a hidden layer.
    places: dict[str, str] = {}  # each old module's name in the new model
    old_head = list(old)[-1]
    new_head = list(new)[-1]
    if old[old_head] == new[new_head]:
        places[old_head] = new_head
    for name in old:
        is_open = name not in places and name not in places.values()
        if is_open and new.get(name) == old[name]:
            places[name] = name
    for name in reversed(old):
        if name in places:
            continue
        fitting = [other for other in new if other not in places.values() and new[other] == old[name]]
        if not fitting:
            raise UserError(f"the deeper model has no place for the layer {name!r}: it must keep the same widths")
        places[name] = fitting[-1]

    renamed = {}
    for name, tensor in given.items():
        module, _, key = name.rpartition(".")
        renamed[f"{places[module]}.{key}".lstrip(".")] = tensor
    return _load(model, renamed)


def _read_file(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"there is no weights file at {path}")
    try:
        return decode(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as failure:  # the unpickler raises many kinds
        raise UserError(f"{path} is not a file of weights, as torch.save(model.state_dict()) writes") from failure


def _read(source: Source, model: nn.Module) -> dict[str, Any]:
    state: Any = source
    if isinstance(source, nn.Module):
        state = unwrap(source).state_dict()
    elif isinstance(source, str | Path):
        path = Path(source).expanduser()
        state = read_checkpoint(path) if path.is_dir() else _read_file(path)
    if not isinstance(state, Mapping) or not state:
        raise UserError("the source of the weights must be a module, a state dict or a file that holds one")

    if "omitted" in state:  # one of our checkpoints: take the weights that it was validated with
        state = full_weights(dict(state), model, averaged=True)
    for key in CHECKPOINT_KEYS:
        if isinstance(state.get(key), Mapping):
            state = state[key]
            break
    return {name.replace(COMPILE_PREFIX, ""): value for name, value in state.items()}


def _fits(own: Any, given: Any) -> bool:
    """A lazy layer takes any shape, and a module's extra state need not be a tensor."""
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return True
    return isinstance(given, Tensor) and own.shape == given.shape


def _shapes_by_module(state: Mapping[str, Tensor]) -> dict[str, Shapes]:
    modules: dict[str, Shapes] = {}
    for name, tensor in state.items():
        module, _, key = name.rpartition(".")
        modules.setdefault(module, {})[key] = tensor.shape
    return modules


def _load(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    model.load_state_dict(state, strict=False)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state:
            parameter.loaded = True  # type: ignore[attr-defined]
            parameter.loaded_on_request = True  # type: ignore[attr-defined]  # so not even a rule replaces it
    return list(state)
