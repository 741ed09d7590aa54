"""Which parameters `auto` leaves alone besides the non-stock ones, because the model's own start rests on them."""

from torch import Tensor, nn

from ..probe.trace import Trace
from .construction import has_values
from .distributions import is_filled
from .layers import Layer
from .topology import PERIODIC, branch_ends, derivatives, modulators, relied_on, weights_behind

TRANSFORMED = "the model transforms this weight before it uses it"
SETS_FREQUENCY = "its scale sets the frequency of a sine"
MODULATES = "it modulates other layers, which a louder start would drown"
DIFFERENTIATED = "the loss reads its derivative, which auto does not scale"
AMONG_CHOSEN = "it lies among layers that mostly have a start of their own"
RELIED_ON = "a kept layer relies on its scale"


def keep_whole_layers(model: nn.Module, kept: dict[Tensor, str]) -> None:
    """Extend `kept` from a parameter to its layer: a bias is chosen for the weight beside it, and the reverse.

    A bias that is only zeroed or frozen says nothing of the weight.
    """
    for module in model.modules():
        own = [parameter for parameter in module.parameters(recurse=False) if has_values(parameter)]
        has_matrix = any(parameter.ndim > 1 for parameter in own)
        for parameter in own:
            if parameter in kept and not (has_matrix and _is_idle_bias(parameter)):
                for sibling in own:
                    kept.setdefault(sibling, kept[parameter])
                break


def _is_idle_bias(parameter: Tensor) -> bool:
    return parameter.ndim == 1 and (not parameter.requires_grad or is_filled(parameter, 0.0))


def keep_surroundings(
    layers: list[Layer], trace: Trace, used_as_is: set[Tensor], chosen: set[Tensor], kept: dict[Tensor, str]
) -> None:
    """Extend `kept` to the stock parameters whose scale matters to more than their own layer's output.

    `chosen` are the parameters that may have a start of their author's.
    """
    used = {weight for op in trace.used for weight in op.weights}
    weights = {layer.weight for layer in layers if layer.kind != "positions"}
    chosen = {parameter for parameter in chosen & used if parameter in weights or not _is_neutral(parameter)}

    # A bias shifts the output whatever the input, so one that was chosen alone asks nothing of the layers before.
    for layer in layers:
        if layer.weight not in chosen:
            chosen.discard(layer.bias)

    # Scaling a weight that is standardized, masked or multiplied before use does not do what auto expects.
    for layer in layers:
        transformed = layer.weight in used and layer.weight not in used_as_is and layer.kind != "positions"
        if transformed and layer.weight not in kept:
            kept[layer.weight] = TRANSFORMED
            chosen.add(layer.weight)

    for weight in weights_behind([op for op in trace.used if op.name in PERIODIC and op.body]):
        kept.setdefault(weight, SETS_FREQUENCY)

    for weight in weights_behind(derivatives(trace)):
        kept.setdefault(weight, DIFFERENTIATED)
    for layer in _among_chosen(layers, chosen):
        kept.setdefault(layer.weight, AMONG_CHOSEN)
    for op in modulators(trace):
        for weight in set(op.weights) - kept.keys():
            kept[weight] = MODULATES
            chosen.add(weight)

    if chosen:
        free_ends = {op for op in branch_ends(trace) if kept.keys().isdisjoint(op.weights)}
        for weight in relied_on(trace, chosen, free_ends):
            kept.setdefault(weight, RELIED_ON)


def _among_chosen(layers: list[Layer], chosen: set[Tensor]) -> list[Layer]:
    """An author who started most of a network saw the rest, and left it stock. That says nothing of what follows it."""
    places = [index for index, layer in enumerate(layers) if layer.weight in chosen]
    if not places or 2 * len(places) <= places[-1] + 1:
        return []
    return [layer for layer in layers[: places[-1]] if layer.role != "head"]


def _is_neutral(parameter: Tensor) -> bool:
    """A gain of one or an offset of zero, as in a hand-written norm, asks nothing of the layers around it."""
    return is_filled(parameter, 1.0) or is_filled(parameter, 0.0)
