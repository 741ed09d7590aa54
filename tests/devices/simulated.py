"""An accelerator for machines that have none: tensors of a device "sim", held in host memory, run by CPU kernels.

Both flavours refuse to mix devices, count their memory, and have autocast.
"cuda" rounds to TF32 when torch's settings say so, adds in no fixed order, and dies of an index out of range.
"mps" has no float64, and only the operations that torch has MPS kernels for.
It has no sparse tensors, no streams and no random generator of its own.

Importing this module changes torch for good, so only a process of its own may do it.
"""

import functools
import math
import re
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from mps_kernels import runs_on_mps
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

backend_registration._setup_privateuseone_for_python_backend("sim")

DEVICE = torch.device("sim", 0)
HOST = torch.device("cpu")
NO_BACKWARD_PASS = -1
aten = torch.ops.aten


@dataclass
class Card:
    flavour: str = "cuda"
    used: int = 0  # bytes
    peak: int = 0
    capacity: float = math.inf
    dead: bool = False
    refused: list[str] = field(default_factory=list)  # kept here, since the code under test may swallow the error
    deferred: list[Exception] = field(default_factory=list)

    def reset(self, flavour):
        self.flavour = flavour
        self.capacity = math.inf
        self.dead = False
        self.refused.clear()
        # torch.nn reads this to allow its fused transformer kernels, which it does not try on MPS.
        backend_registration._privateuse1_backend_name = DEVICE.type if flavour == "cuda" else "no device"

    def refuse(self, failure):
        self.refused.append(str(failure))
        self.fail(failure)

    def fail(self, failure):
        """In a backward pass the error waits for its end, since to raise there would abort the process."""
        if torch._C._current_graph_task_id() == NO_BACKWARD_PASS:
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame, and the cycle would hold the caller's tensors
        self.deferred.append(failure)

    def allocate(self, storage):
        size = storage.nbytes()
        if self.used + size > self.capacity:
            kind = RuntimeError if self.flavour == "mps" else torch.OutOfMemoryError
            self.fail(kind(f"{self.flavour.upper()} backend out of memory"))
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.used -= size

    @contextmanager
    def limited_to(self, capacity):
        self.capacity = capacity
        try:
            yield
        finally:
            self.capacity = math.inf


card = Card()

# One memory under two labels

CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
SET_MEMORY = aten.set_.source_Storage_storage_offset


def _point(tensor, at):
    """Make `tensor` a view of the memory of `at`, which is on the other device."""
    memory = at.untyped_storage()
    alias = getattr(memory, "original", None)
    if alias is None:
        alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
        alias.original = memory  # which also keeps it alive
    SET_MEMORY.redispatch(CPU_KERNEL, tensor, alias, at.storage_offset(), at.shape, at.stride())
    return tensor


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)  # a kernel may have to resize it
    twin = _point(torch.empty(0, dtype=tensor.dtype, device=HOST), tensor)
    if tensor.is_conj():
        torch._C._set_conj(twin, True)
    if tensor.is_neg():
        torch._C._set_neg(twin, True)
    return twin


def _on_device(tensor, into=None):
    if card.flavour == "mps" and tensor.dtype in (torch.float64, torch.complex128):
        card.refuse(TypeError("Cannot convert a MPS Tensor to float64 dtype"))
    if into is None:
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    card.allocate(_point(into, tensor).untyped_storage())
    return into


SEQUENCES = (list, tuple)
NUMBERS = (int, float, complex)


def _each(change, value):
    if isinstance(value, SEQUENCES):
        return type(value)([_each(change, part) for part in value])
    return change(value)


# What an accelerator does differently

TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
TAKE_HOST_LENGTHS = {"_ctc_loss", "_ctc_loss_backward"}
CONVOLUTIONS = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}  # the positions of the factors
PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
UNORDERED_SUMS = {"convolution_backward", "embedding_dense_backward", "index_add", "scatter_add"}
CHECKED_IN_THE_KERNEL = re.compile(
    "out of bounds|out of range in self|index out of range|out of DATA bounds|between 0 and 1|probability tensor"
    "|invalid multinomial|p_in >= 0|Class values must|idx < num_weights|valid range"
)
TF32_DROPPED_BITS = 13
_jitter = torch.Generator().manual_seed(0)


def _require_one_device(name, args, tensors):
    if name in TAKE_HOST_LENGTHS:
        return
    if name in TAKE_HOST_INDICES:
        mixed = args[0].is_cpu
    else:
        mixed = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
    if mixed:
        card.refuse(RuntimeError(f"Expected all tensors to be on the same device, but {name} got sim:0 and cpu"))


def _as_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    step = 1 << TF32_DROPPED_BITS
    bits = tensor.contiguous().view(torch.int32)
    return ((bits + step // 2) & -step).view(torch.float32)


def _rounded_factors(name):
    if name in CONVOLUTIONS and torch.backends.cudnn.conv.fp32_precision == "tf32":
        return CONVOLUTIONS[name]
    if name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return PRODUCTS[name]
    return ()


def _shake(tensor):
    if tensor is not None and tensor.dtype == torch.float32:
        noise = torch.randn(tensor.shape, generator=_jitter, device=HOST)
        tensor.mul_(1 + torch.finfo(torch.float32).eps * noise)


def _compute_as_cuda(name, op, args, kwargs):
    for position in _rounded_factors(name):
        args[position] = _as_tf32(args[position])
    try:
        result = op(*args, **kwargs)
    except (IndexError, RuntimeError) as failure:
        if not CHECKED_IN_THE_KERNEL.search(str(failure)):
            raise
        card.dead = True
        card.refuse(RuntimeError(f"CUDA error: device-side assert triggered in {name}: {failure}"))
    if name in UNORDERED_SUMS and not torch.are_deterministic_algorithms_enabled():
        _each(_shake, result)
    return result


def _overload_for(op, args):
    """torch hands a Python kernel a plain number where its caller gave one for a tensor."""
    for position in _tensor_positions(op):
        if position < len(args) and isinstance(args[position], NUMBERS):
            return op.overloadpacket
    return op


@functools.cache
def _tensor_positions(op):
    arguments = enumerate(op._schema.arguments)
    return [position for position, argument in arguments if isinstance(argument.type, torch.TensorType)]


def _kernel(op, full_name):
    def run(*args, **kwargs):
        if card.dead:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if card.flavour == "mps" and not runs_on_mps(full_name):
            card.refuse(NotImplementedError(f"The operator '{op}' is not currently implemented for the MPS device"))
        given = {}  # each twin on the host with its tensor, by the twin's id

        def to_host(value):
            if isinstance(value, Tensor):
                twin = _on_host(value)
                given[id(twin)] = (twin, value)
                return twin
            if isinstance(value, torch.Generator):
                card.refuse(RuntimeError("Expected a 'sim' device type for generator but found 'cpu'"))
            return HOST if isinstance(value, torch.device) else value

        def to_device(value):
            if not isinstance(value, Tensor):
                return value
            if id(value) not in given:
                return _on_device(value)
            _, tensor = given[id(value)]
            return tensor if tensor.shape == value.shape else _on_device(value, into=tensor)

        host_args = _each(to_host, list(args))
        host_kwargs = {key: _each(to_host, value) for key, value in kwargs.items()}
        _require_one_device(op._opname, args, [tensor for _, tensor in given.values()])
        compute = _overload_for(op, args)
        with torch._C._DisableAutocast():
            if card.flavour == "cuda":
                result = _compute_as_cuda(op._opname, compute, host_args, host_kwargs)
            else:
                result = compute(*host_args, **host_kwargs)
        return _each(to_device, result)

    return _unseen(run)


def _unseen(function):
    """A real kernel is C++, so no Python mode sees what it calls."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return run


def _view_kernel(op):
    return _unseen(lambda *args, **kwargs: op.redispatch(CPU_KERNEL, *args, **kwargs))


def _copy(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    values = _on_host(tensor).clone().resize_(size)
    return _on_device(values, into=tensor)


def _clone_storage(storage, stock=torch.UntypedStorage.clone):
    """For deepcopy. The stock method would ask the device for an allocator, and it has none."""
    if storage.device != DEVICE:
        return stock(storage)
    values = torch.empty(0, dtype=torch.uint8, device=HOST)
    if storage.nbytes():
        values.set_(storage.original)
    return _on_device(values.clone()).untyped_storage()


def _run_backward(*args, stock=torch.autograd._engine_run_backward, **kwargs):
    gradients = stock(*args, **kwargs)
    if card.deferred and torch._C._current_graph_task_id() == NO_BACKWARD_PASS:
        del card.deferred[1:]
        raise card.deferred.pop()
    return gradients


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input = from_input + input_bias
        from_hidden = from_hidden + hidden_bias
    input_reset, input_keep, input_new = from_input.chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = from_hidden.chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), new


# Autocast, for the commonest operations of CUDA's two lists

IN_HALF = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d scaled_dot_product_attention".split()
IN_FULL = "cross_entropy_loss nll_loss mse_loss binary_cross_entropy_with_logits layer_norm group_norm exp log".split()
AUTOCAST = DispatchKeySet(DispatchKey.AutocastPrivateUse1)


def _casting(op, to_half):
    def run(*args, **kwargs):
        dtype = torch.get_autocast_dtype(DEVICE.type) if to_half else torch.float32

        def cast(value):
            eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype) if eligible else value

        with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
            return op(*_each(cast, args), **kwargs)

    return _unseen(run)


# Registration

# torch builds these from parts that only its own backends have.
WHOLE = {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}
BY_HAND = {"_copy_from": _copy, "resize_": _resize, "_has_compatible_shallow_copy_type": lambda *tensors: True}
_operations = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def _register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space != "aten" or name in BY_HAND or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if name in WHOLE or has_kernel(qualified, "CPU"):
            base, _, overload = name.partition(".")
            op = getattr(getattr(aten, base), overload or "default")
            touches_no_values = op.is_view or base in ("set_", "is_set_to")
            _operations.impl(name, _view_kernel(op) if touches_no_values else _kernel(op, name), "PrivateUse1")
    for name, function in BY_HAND.items():
        _operations.impl(name, _unseen(function), "PrivateUse1")
    for flag in ("Conjugate", "Negative"):  # or torch would resolve the flag by a copy, without end
        _operations.impl("_copy_from", torch.library.fallthrough_kernel, flag)
    _operations.impl("_thnn_fused_lstm_cell", _unseen(_lstm_cell), "AutogradPrivateUse1")
    _operations.impl("_thnn_fused_gru_cell", _unseen(_gru_cell), "AutogradPrivateUse1")

    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in IN_HALF + IN_FULL:
        _operations.impl(name, _casting(getattr(aten, name).default, name in IN_HALF), "AutocastPrivateUse1")

    torch.UntypedStorage.clone = _clone_storage
    torch.autograd._engine_run_backward = _run_backward
    torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.sim.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.sim.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.autograd.set_multithreading_enabled(False)  # a device written in Python has no thread for the backward pass


_register()
