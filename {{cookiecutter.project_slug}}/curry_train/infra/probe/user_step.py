"""The user's step, and the parameters that it trains, in the one form that the probe takes."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ..core.errors import UserError

Step = Callable[[Any, Any], Tensor]  # from the model and a batch to the loss


def make_step(loss_fn: Callable[[Any, Any], Tensor] | None, step: Step | None) -> Step:
    if step is not None and loss_fn is None:
        return step
    if step is not None or loss_fn is None:
        raise TypeError("pass either loss_fn(output, target) or step(model, batch)")

    def supervised(model: nn.Module, batch: Any) -> Tensor:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise TypeError("loss_fn needs (input, target) batches; for any other kind pass step(model, batch)")
        inputs, target = batch
        return loss_fn(model(inputs), target)

    return supervised


def negated(step: Step) -> Step:
    """What an optimizer that maximizes really minimizes."""
    return lambda model, batch: -step(model, batch)


def phase_parameters(trains: Iterable[Tensor] | None) -> list[Tensor] | None:
    if trains is None:
        return None
    if isinstance(trains, Tensor):
        return [trains]
    parameters = list(trains) if isinstance(trains, Iterable) else [trains]
    if not parameters:
        raise UserError("`trains` holds no parameters; if it is a generator, it may have been used up")
    for parameter in parameters:
        if not isinstance(parameter, Tensor):
            given = type(parameter).__name__
            raise UserError(f"`trains` takes parameters, such as model.generator.parameters(), not a {given}")
    return parameters
