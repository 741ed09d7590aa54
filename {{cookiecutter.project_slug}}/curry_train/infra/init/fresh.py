"""`fresh`: giving chosen parameters their stock start back, whatever they hold."""

from collections.abc import Iterable

from torch import Tensor, nn

from .construction import stock_reset
from .origins import Origin
from .snapshot import Snapshot
from .transfer import names_in


def find_fresh(model: nn.Module, fresh: Iterable[str], origins: dict[Tensor, Origin]) -> set[Tensor]:
    """The parameters that the submodules or patterns in `fresh` ask to start anew."""
    parameters: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))

    # After `load_weights`, the same list said what not to load. It may name layers that only the source had, and
    # a start that the model chose for such a layer, such as a detector's bias, is new already.
    after_loading = any(getattr(parameter, "loaded_on_request", False) for parameter in parameters.values())
    names = names_in(fresh, [*parameters, *buffers], must_match=not after_loading)
    found = {parameters[name] for name in names if name in parameters and parameters[name] in origins}
    if after_loading:
        return {parameter for parameter in found if origins[parameter] not in (Origin.CHOSEN, Origin.DECLARED)}
    return found


def reset(model: nn.Module, fresh: set[Tensor]) -> set[Tensor]:
    """Reset the parameters whose module knows how, with a norm's statistics, and return those."""
    done: set[Tensor] = set()
    for module in reversed(list(model.modules())):  # children first, as in construction
        own = fresh.intersection(module.parameters(recurse=False))
        reset_module = stock_reset(module) or getattr(module, "reset_parameters", None)
        if not own or reset_module is None:
            continue
        others = Snapshot(parameter for parameter in module.parameters() if parameter not in fresh)
        reset_module()
        others.restore()
        done |= own
    return done
