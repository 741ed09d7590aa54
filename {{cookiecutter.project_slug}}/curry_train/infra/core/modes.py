"""Train and eval mode: which parts of a model train, and switching without losing that choice."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def enter_training(model: nn.Module) -> None:
    """Put the model in train mode, but for the parts that are in eval mode on purpose.

    `from_pretrained` leaves a whole model in eval mode, also inside a wrapper, and that is no choice. These are:
    a part that is wholly frozen, such as a teacher; a norm that is frozen; a norm that was singled out.
    To keep any other part in eval mode, a model overrides `train`.
    """
    on_purpose = list(_in_eval_on_purpose(model)) if model.training else []
    on_purpose += [module for module in model.modules() if _is_frozen_norm(module)]
    model.train()
    for module in on_purpose:
        if module.training:
            module.eval()


def _in_eval_on_purpose(parent: nn.Module) -> Iterator[nn.Module]:
    resting = [child for child in parent.children() if not child.training]
    only_norms_rest = all(_tracks_statistics(child) or _is_frozen(child) for child in resting)
    for child in parent.children():
        if child.training:
            yield from _in_eval_on_purpose(child)
        elif _is_frozen(child) or only_norms_rest:
            yield child


def _tracks_statistics(module: nn.Module) -> bool:
    """Whether it is a norm with running statistics, or like one: a single layer that holds numbers it does not learn."""
    is_single_layer = next(module.children(), None) is None
    return is_single_layer and any(buffer.is_floating_point() for buffer in module.buffers())


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def _is_frozen_norm(module: nn.Module) -> bool:
    return not module.training and _tracks_statistics(module) and _is_frozen(module)


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Afterwards, each submodule is in the mode that it was in before."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
