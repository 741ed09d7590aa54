"""Finding where a skipped step went wrong."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..core.batches import fields
from ..core.seeding import mix, seed_all
from ..core.world import whole
from .step import Stepper


def first_bad_place(stepper: Stepper, number: int, batches: list[Any]) -> str:
    """Run a step's batches again, with no update, and see where a value first stops being finite."""
    places: list[str] = []

    def inspect(place: str, values: Any) -> None:
        if not all(tensor.isfinite().all() for tensor in fields(values).values() if not tensor.is_sparse):
            places.append(place)

    def inspect_output(place: str, _module: Any, _inputs: Any, output: Any) -> None:
        inspect(place, output)

    inspect("the batch itself", batches)
    statistics = stepper.statistics.copy()
    seed_all(mix(stepper.seed, number, stepper.world.rank))
    part_weights = stepper.part_weights(batches)
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for name, module in stepper.model.named_modules():
            place = f"{name or 'model'} ({type(module).__name__})"
            hooks.enter_context(module.register_forward_hook(partial(inspect_output, place)))
        for phase in stepper.phases:
            inspect("the loss function", stepper.backward(phase, batches, part_weights))
    stepper.statistics.restore(statistics)
    for name, parameter in reversed(list(stepper.model.named_parameters())):
        if parameter.grad is not None:
            inspect(f"the gradient of {name}", whole(parameter.grad))
    return places[0] if places else "a place that a second run of the batch did not show"
