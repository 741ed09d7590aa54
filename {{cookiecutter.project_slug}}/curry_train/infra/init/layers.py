"""A model's weights as initialization sees them: their fans, their layout, and their part in the network.

All of it comes from torch's own layer types and from the trace. The model's names only label the result.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..probe.ops import LOOKUPS, NORMS, PRODUCTS, Op
from ..probe.trace import Trace
from .construction import has_values, stock_type
from .topology import ADDITIONS, activation_after, feeds_attention

KINDS = ("dense", "embedding", "positions", "qkv", "recurrent")
PACKED_PROJECTIONS = 3  # Q, K and V in one matrix


@dataclass(eq=False)
class Layer:
    name: str  # of the weight
    module: nn.Module
    weight: Tensor
    bias: Tensor | None
    kind: str  # one of KINDS
    fan_in: float
    fan_out: float
    blocks: int = 1  # gates, groups or Q, K and V: independent matrices, stacked
    transposed: bool = False  # stored as [in, out]
    role: str = "hidden"  # or "input", "head"
    op: Op | None = None  # its first use
    activation: str = ""
    normed: bool = False  # a norm takes its output
    scheme: str = ""  # what it got
    reason: str = ""

    @property
    def key(self) -> str:
        """The weight's name within its module."""
        return self.name.rpartition(".")[2]

    @property
    def hidden_to_hidden(self) -> bool:
        """Whether it is the matrix that one of torch's recurrent layers applies to its own state."""
        return self.kind == "recurrent" and self.key.startswith("weight_hh")

    @property
    def input_to_hidden(self) -> bool:
        return self.kind == "recurrent" and self.key.startswith("weight_ih")

    @property
    def shape(self) -> tuple[int, int]:
        """Of one block, as [outputs, inputs]."""
        rows = len(self.weight) // self.blocks
        if self.transposed:
            return self.weight.shape[1], rows * self.weight[0, 0].numel()
        return rows, self.weight[0].numel()

    def write(self, blocks: Tensor) -> None:
        """Set the weight from [blocks, outputs, inputs]."""
        if self.transposed:
            inputs = len(self.weight) // self.blocks
            blocks = blocks.unflatten(2, (inputs, -1)).transpose(1, 2)  # [blocks, inputs, outputs, kernel]
        self.weight.copy_(blocks.reshape(self.weight.shape))

    def scale(self, factor: float | Tensor) -> None:
        self.weight.mul_(factor)


def rms(values: Tensor) -> float:
    """The root of the mean square: the size of a weight or of an output."""
    values = torch.atleast_2d(values.detach().float())
    lengths = torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)))  # squaring would copy all of it
    return float((lengths.square().sum() / values.numel()).sqrt())


def find_layers(model: nn.Module, trace: Trace | None) -> list[Layer]:
    """One entry for each weight, tied or not, in the order of use if there is a trace."""
    uses: dict[Tensor, list[Op]] = {}
    for op in trace.used if trace else ():
        for weight in op.weights:
            uses.setdefault(weight, []).append(op)

    layers: dict[Tensor, Layer] = {}
    for path, module in model.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            if not has_values(weight) or weight.ndim < 2:
                continue
            name = f"{path}.{key}".lstrip(".")
            if stock_type(module):
                layer = _torch_layer(name, module, key, weight)
            else:
                layer = _hand_written_layer(name, module, weight, uses.get(weight, []))
            if layer is None:
                continue
            tied = layers.setdefault(weight, layer)
            if tied.bias is None:
                tied.bias = layer.bias

    found = list(layers.values())
    if trace is None:
        if found:
            found[0].role = "input"
            found[-1].role = "head"
        return found

    heads = set(trace.heads)
    for layer in found:
        _place(layer, uses.get(layer.weight, []), heads)
    order: dict[Op | None, int] = {op: index for index, op in enumerate(trace.layers)}
    return sorted(found, key=lambda layer: order.get(layer.op, -1))


def _torch_layer(name: str, module: nn.Module, key: str, weight: Tensor) -> Layer | None:
    """Here `key` is the name that torch gives the weight, and torch names its bias alike."""
    bias = module._parameters.get(key.replace("weight", "bias"))
    layer = Layer(name, module, weight, bias, "dense", fan_in=weight[0].numel(), fan_out=len(weight))

    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        if key not in getattr(module, "_flat_weights_names", ("weight_ih", "weight_hh")):
            return None
        layer.kind = "recurrent"
        is_projection = key.startswith("weight_hr")
        layer.blocks = 1 if is_projection else len(weight) // module.hidden_size
        layer.fan_out = len(weight) // layer.blocks
        return layer
    if isinstance(module, nn.MultiheadAttention):
        if key not in ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"):
            return None
        _make_qkv(layer)
        return layer
    if key != "weight":
        return None  # a part of a reparametrized weight, or a subclass's own parameter

    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        layer.kind = "embedding"
    elif isinstance(module, nn.modules.conv._ConvNd):
        kernel = math.prod(module.kernel_size)
        spacing = math.prod(module.stride) if module.transposed else 1  # each output meets only some of the kernel
        layer.blocks = module.groups
        layer.transposed = module.transposed
        layer.fan_in = module.in_channels / module.groups * kernel / spacing
        layer.fan_out = module.out_channels / module.groups * kernel
    elif not isinstance(module, nn.Linear | nn.Bilinear):
        return None  # a norm over several axes
    return layer


def _hand_written_layer(name: str, module: nn.Module, weight: Tensor, uses: list[Op]) -> Layer | None:
    """A bare parameter is a layer if it is used as one. Of anything else, only its author knows the fans."""
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return None
    if any(_adds_positions(op) for op in uses) and weight.numel() > weight.shape[-1]:
        return Layer(name, module, weight, None, "positions", fan_in=weight.shape[-1], fan_out=len(weight))
    if weight.ndim > 2:
        return None

    rows, columns = weight.shape
    bias = _only_bias(module, weight)
    layer = Layer(name, module, weight, bias, "dense", fan_in=columns, fan_out=rows)
    first = next((op for op in uses if op.layer), None)
    if first is None:
        if uses or bias is None:
            return None
        transposed = len(bias) != rows  # with no trace, only the bias shows which side is the output
    elif first.name in LOOKUPS:
        layer.kind = "embedding"
        transposed = False
    else:
        transposed = _multiplies_from_right(first, weight)
    if transposed:
        _transpose(layer)
    return layer


def _adds_positions(op: Op) -> bool:
    return op.name in ADDITIONS and op.body and bool(op.sources)


def _only_bias(module: nn.Module, weight: Tensor) -> Tensor | None:
    """If the module is just this matrix and a vector that fits it, that vector."""
    others = [parameter for parameter in module.parameters() if parameter is not weight]
    if len(others) != 1 or list(module.children()):
        return None
    fits = others[0].ndim == 1 and len(others[0]) in weight.shape
    return others[0] if fits else None


def _multiplies_from_right(op: Op, weight: Tensor) -> bool:
    """Whether the weight is used as [in, out], as in `x @ weight`. The width of the output tells, unless it is square."""
    rows, columns = weight.shape
    if op.name not in PRODUCTS:
        return False
    if rows != columns and op.shape[-1:] in ((rows,), (columns,)):
        return op.shape[-1] == columns
    turned_first = any(parent.weights and not parent.sources for parent in op.parents)
    return not turned_first


def _transpose(layer: Layer) -> None:
    layer.transposed = True
    layer.fan_in = layer.weight.shape[0]
    layer.fan_out = layer.weight.shape[1]


def _make_qkv(layer: Layer) -> None:
    layer.kind = "qkv"
    if layer.fan_out == PACKED_PROJECTIONS * layer.fan_in:
        layer.fan_out = layer.fan_in
        layer.blocks = 1 if layer.transposed else PACKED_PROJECTIONS  # blocks are stacked along the first axis


def _place(layer: Layer, uses: list[Op], heads: set[Op]) -> None:
    """Fill in what the trace shows of the layer's surroundings."""
    as_layer = [op for op in uses if op.layer]
    if layer.kind == "embedding" and _holds_positions(uses):
        layer.kind = "positions"
    if not as_layer:
        return

    op = layer.op = as_layer[0]
    if any(use in heads and use.name != "embedding" for use in as_layer):
        layer.role = "head"
    elif not any(parent.learned and parent.sources for parent in op.parents):
        layer.role = "input"
    layer.activation = activation_after(op)
    layer.normed = bool(op.children) and all(child.name in NORMS for child in op.children)

    if layer.kind != "dense" or layer.weight.ndim != 2:
        return
    if not layer.transposed and _multiplies_from_right(op, layer.weight):
        _transpose(layer)
    is_projection = op.name == "linear" or op.name in PRODUCTS
    if is_projection and op.body and not layer.activation and feeds_attention(op):
        _make_qkv(layer)


def _holds_positions(uses: list[Op]) -> bool:
    """Whether a table is read by place, not by content: sliced, or looked up at indices that count upwards."""
    lookups = [op for op in uses if op.layer]
    if not lookups:
        return any(_adds_positions(op) for op in uses)
    if any(op.name != "embedding" for op in lookups):
        return False
    return not lookups[0].sources or _counts_upwards(lookups[0].args[0])


def _counts_upwards(indices: Tensor | None) -> bool:
    """Each step along the sequence adds one, but in padding and where a packed sequence starts again."""
    if indices is None or indices.ndim < 2 or indices.shape[-1] < 2:
        return False
    steps = indices.diff(dim=-1)
    rises = steps[steps > 0]
    return len(rises) > int((steps < 0).sum()) and bool((rises == 1).all()) and len(indices.unique()) > 2
