"""Watches a model being built, to learn which of its tensors PyTorch started and which were loaded.

The record holds fingerprints of values, not the tensors. So it notices a write however it was made, and it still
holds for a copy, on another device or in another precision.
"""

import functools
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

Fingerprint = tuple[tuple[int, ...], int]  # a shape, and a checksum of the values

# torch's own methods that give a layer its stock start.
RESETS: list[tuple[type, str]] = [
    (nn.Linear, "reset_parameters"),
    (nn.Bilinear, "reset_parameters"),
    (nn.modules.conv._ConvNd, "reset_parameters"),
    (nn.Embedding, "reset_parameters"),
    (nn.EmbeddingBag, "reset_parameters"),
    (nn.RNNBase, "reset_parameters"),
    (nn.RNNCellBase, "reset_parameters"),
    (nn.modules.batchnorm._NormBase, "reset_parameters"),
    (nn.LayerNorm, "reset_parameters"),
    (nn.GroupNorm, "reset_parameters"),
    (nn.RMSNorm, "reset_parameters"),
    (nn.PReLU, "reset_parameters"),
    (nn.MultiheadAttention, "_reset_parameters"),
    (nn.Transformer, "_reset_parameters"),
]

_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_stock: set[tuple[type | None, str, Fingerprint]] = set()  # a norm's zero bias says nothing of a Linear's
_loaded: weakref.WeakKeyDictionary[nn.Module, dict[str, set[Fingerprint]]] = weakref.WeakKeyDictionary()
_started: set[Fingerprint] = set()


@contextmanager
def watch_construction() -> Iterator[None]:
    """Build the model inside this, and `initialize` knows who wrote each tensor without judging by its values."""
    with ExitStack() as undo:
        undo.enter_context(register_module_parameter_registration_hook(lambda module, *_: _watched.add(module)))
        for layer_type, method in RESETS:
            undo.enter_context(_wrapped(layer_type, method, _recording_reset))
        undo.enter_context(_wrapped(nn.Module, "_load_from_state_dict", _recording_load))
        yield


def was_watched(module: nn.Module) -> bool:
    return module in _watched


def seen_as_stock(module: nn.Module, key: str, values: Fingerprint) -> bool:
    """Whether torch's own reset gave these values to this parameter of such a layer."""
    return (stock_type(module), key, values) in _stock


def seen_loaded(module: nn.Module, key: str, values: Fingerprint) -> bool:
    """Whether `load_state_dict` gave these values to this parameter."""
    return values in _loaded.get(module, {}).get(key, ())


def record_start(parameter: Tensor) -> None:
    """Note values that init wrote. They are scaled on data, and a later call might take them for trained."""
    _started.add(fingerprint(parameter))


def seen_started(values: Fingerprint) -> bool:
    return values in _started


def stock_type(module: nn.Module) -> type | None:
    """The layer of torch's that the module is, or derives from."""
    return next((layer_type for layer_type, _ in RESETS if isinstance(module, layer_type)), None)


def stock_reset(module: nn.Module) -> Callable[[], None] | None:
    """torch's own reset for the module, even if a subclass overrides it."""
    for layer_type, method in RESETS:
        if isinstance(module, layer_type):
            return functools.partial(getattr(layer_type, method), module)
    return None


def has_values(tensor: Tensor) -> bool:
    """False for a placeholder, and for what no init writes, such as quantized or sparse weights."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0


def fingerprint(tensor: Tensor) -> Fingerprint:
    """Taken in bfloat16, so that a cast to that or to any wider type leaves it the same."""
    rounded = tensor.detach().to(torch.bfloat16).contiguous().cpu()
    return tuple(tensor.shape), zlib.crc32(rounded.view(torch.int16).numpy().data)


def _fingerprints(tensor: Tensor) -> set[Fingerprint]:
    """With the one that it will have after a cast to float16, which rounds differently."""
    return {fingerprint(tensor), fingerprint(tensor.detach().half())}


@contextmanager
def _wrapped(owner: type, method: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, method)
    setattr(owner, method, functools.wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(owner, method, original)


def _recording_reset(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
    def reset_and_record(module: nn.Module) -> None:
        # A reset may write its children's tensors too, or none, if a library has turned it off to load faster.
        versions = {parameter: parameter._version for parameter in module.parameters() if _counts_writes(parameter)}
        reset(module)
        written = {parameter for parameter, version in versions.items() if parameter._version != version}
        for owner in module.modules():
            for key, parameter in owner.named_parameters(recurse=False):
                if parameter in written:
                    _stock.update((stock_type(owner), key, values) for values in _fingerprints(parameter))

    return reset_and_record


def _counts_writes(parameter: Tensor) -> bool:
    return has_values(parameter) and not parameter.is_inference()


def _recording_load(load: Callable[..., None]) -> Callable[..., None]:
    def load_and_record(module: nn.Module, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        load(module, state, prefix, *args, **kwargs)
        for key, parameter in module.named_parameters(recurse=False):
            given = state.get(prefix + key)
            if isinstance(given, Tensor) and has_values(parameter) and given.numel() == parameter.numel():
                _loaded.setdefault(module, {})[key] = _fingerprints(parameter)

    return load_and_record
