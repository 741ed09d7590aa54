"""Keeps rounding out of the experiments that look for small differences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..core.batches import device_of
from .experiments import Probe, measurement
from .trace import Trace

HALF = (torch.float16, torch.bfloat16)

# The share of the largest value that rounding may account for, after many layers.
FULL_TOLERANCE = 1e-5  # about a hundred of float32's steps
HALF_TOLERANCE = 0.02  # about three of bfloat16's


def differ(a: Tensor, b: Tensor) -> bool:
    """Whether two results of one shape differ by more than rounding."""
    if a.shape != b.shape or not a.numel():
        return False
    tolerance = HALF_TOLERANCE if a.dtype in HALF else FULL_TOLERANCE
    a = a.float().nan_to_num(0, 0, 0)  # masks leave infinities in attention scores
    b = b.float().nan_to_num(0, 0, 0)
    return bool((a - b).abs().max() > tolerance * a.abs().max())


def half_weights(model: nn.Module) -> torch.dtype | None:
    """The half-precision type that some of the model's weights are stored in, if any are."""
    return next((weight.dtype for weight in model.parameters() if weight.dtype in HALF), None)


def widened(model: nn.Module, tensor: Tensor) -> Tensor:
    """An input in the type that the weights need once autocast is off."""
    if tensor.dtype in HALF and not half_weights(model):
        return tensor.float()
    return tensor


@contextmanager
def finest_precision(model: nn.Module) -> Iterator[None]:
    """Compute as precisely as the weights allow, even in a step that turns autocast on."""
    device = device_of(model).type
    with ExitStack() as undo:
        if device != "cpu":
            _turn_tf32_off(undo)
        undo.enter_context(_without_autocast(model, device))
        yield


def _turn_tf32_off(undo: ExitStack) -> None:
    """TF32 keeps 10 of float32's 23 bits. CUDA's convolutions use it by default, and many scripts ask for more of it.

    torch has an older and a newer set of switches, and refuses to read an older one that a newer one contradicts.
    """
    backends: Any = torch.backends
    for switch in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul):
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    try:
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    except RuntimeError:  # the user has set the newer ones
        pass
    for switch in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
        switch.fp32_precision = "ieee"


@contextmanager
def _without_autocast(model: nn.Module, device: str) -> Iterator[None]:
    if not torch.amp.is_autocast_available(device):
        yield
        return
    half = half_weights(model)
    if half:
        # There is nothing finer to be had, and the model may need autocast to match its inputs to its weights.
        with torch.autocast(device, half):
            yield
        return

    def turn_autocast_off(module: nn.Module, args: Any) -> None:
        torch.set_autocast_enabled(device, False)  # until the step leaves its own `with autocast` block

    with torch.autocast(device, enabled=False), register_module_forward_pre_hook(turn_autocast_off):
        yield


@measurement
def unrounded_trace(probe: Probe) -> Trace:
    """The first step, forward and backward, with autocast off. Small values round to zero under it."""
    if not any(op.autocast for op in probe.trace.layers) or half_weights(probe.model):
        return probe.trace
    with finest_precision(probe.model):
        trace = probe.run(probe.batch, samples=True)
    if trace.failure:
        return probe.trace
    probe.gradient_norms(trace)
    return trace
