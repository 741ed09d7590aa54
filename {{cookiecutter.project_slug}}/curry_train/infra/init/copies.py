"""Parts of a model that start as copies of each other, such as a teacher and its student, and must stay equal."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..core.batches import fields
from ..probe import Step
from ..probe.backward import graph_leaves
from ..probe.reach import reachable
from ..probe.trace import Trace
from .construction import has_values
from .distributions import is_pattern

Path = tuple[str, ...]  # a parameter's name, split at the dots

GLIMPSE = 8  # the last values, by which candidates are sorted before they are compared in full
LEAST_VALUES = 4  # fewer could be equal by chance


def find_copies(model: nn.Module, step: Step | None, trace: Trace | None) -> dict[Tensor, Tensor]:
    """Maps each copy to its original. A copy may lie outside the model, if the step runs it."""
    if trace is None:
        return _copies_in(model, {parameter for parameter in model.parameters() if parameter.requires_grad})
    used = {weight for op in trace.ops for weight in op.weights}
    held = [item for item in reachable(step) if isinstance(item, nn.Module) and used.intersection(item.parameters())]
    root = nn.ModuleDict({str(index): module for index, module in enumerate([model, *held])})
    learning = {leaf for loss in fields(trace.result).values() for leaf in graph_leaves(loss)}
    return _copies_in(root, learning)


def _copies_in(root: nn.Module, learning: set[Tensor]) -> dict[Tensor, Tensor]:
    """Of two equal parts, the original is the one that is `learning`, or the first.

    Blocks that were cloned to fill a list, as nn.TransformerEncoder clones its layer, do not count if they all
    learn: they are equal by accident, and better apart.
    """
    parameters: dict[Path, Tensor] = {tuple(name.split(".")): p for name, p in root.named_parameters() if has_values(p)}
    copies: dict[Tensor, Tensor] = {}
    paired: set[tuple[Path, Path]] = set()
    for paths in _equal_matrices(parameters):
        paths.sort(key=lambda path: parameters[path] not in learning)
        originals = [paths[0]]
        for path in paths[1:]:
            # Among clones, the true original is the one in the same place of its own part.
            twin = max(originals, key=lambda other: _shared_ending(other, path))
            shared = _shared_ending(twin, path)
            parts = (twin[: len(twin) - shared], path[: len(path) - shared])
            if parameters[path] in learning and _in_one_list(root, *parts):
                originals.append(path)
            elif parts not in paired:
                paired.add(parts)
                copies |= dict(_pairs(parameters, *parts))
    return {copy: _first_original(copy, copies) for copy in copies if _first_original(copy, copies) is not copy}


def _equal_matrices(parameters: dict[Path, Tensor]) -> Iterator[list[Path]]:
    """Groups of random matrices that are equal. Constants are equal without being copies."""
    groups: dict[tuple[object, ...], list[Path]] = {}
    for path, parameter in parameters.items():
        if parameter.ndim > 1 and parameter.numel() >= LEAST_VALUES:
            glimpse = parameter.detach().flatten()[-GLIMPSE:].bfloat16().tolist()
            groups.setdefault((parameter.shape, *glimpse), []).append(path)
    for paths in groups.values():
        if len(paths) > 1 and not is_pattern(parameters[paths[0]]):
            yield [path for path in paths if _equal(parameters[paths[0]], parameters[path])]


def _equal(first: Tensor, second: Tensor) -> bool:
    """At the precision of the narrower one, since a teacher may be held in half precision."""
    narrow, wide = sorted((first, second), key=Tensor.element_size)
    return torch.equal(narrow, wide.to(narrow))


def _shared_ending(first: Path, second: Path) -> int:
    """The number of parts in which two names end alike."""
    shared = 0
    for ours, theirs in zip(reversed(first), reversed(second)):
        if ours != theirs:
            break
        shared += 1
    return shared


def _in_one_list(root: nn.Module, first: Path, second: Path) -> bool:
    if not first or first[:-1] != second[:-1]:
        return False
    return isinstance(root.get_submodule(".".join(first[:-1])), nn.ModuleList | nn.Sequential)


def _pairs(parameters: dict[Path, Tensor], original: Path, copy: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter of the copy with its equal in the original. This also pairs the biases and the norms."""
    for path, parameter in parameters.items():
        if path[: len(copy)] != copy:
            continue
        twin = parameters.get(original + path[len(copy) :])
        if twin is not None and _equal(twin, parameter):
            yield parameter, twin


def _first_original(copy: Tensor, copies: dict[Tensor, Tensor]) -> Tensor:
    """Follows a copy of a copy back."""
    seen = {copy}
    original = copies[copy]
    while original in copies and original not in seen:
        seen.add(original)
        original = copies[original]
    return original


@torch.no_grad()
def update_copies(copies: dict[Tensor, Tensor]) -> None:
    for copy, original in copies.items():
        copy.copy_(original)
