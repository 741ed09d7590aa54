"""A model's weights as initialization sees them: their fans, their layout, and their part in the network."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from torch import Tensor, nn

from ..probe.trace import NORMS, PRODUCTS, Op, Trace

ACTIVATIONS = {"relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "gelu", "silu", "mish", "hardswish"}
ACTIVATIONS |= {"softplus", "tanh", "sigmoid", "hardtanh", "glu", "sin", "cos", "clamp", "clamp_min"}
ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
POSITIONS = re.compile(r"(^|[._])(pos|position|positions|positional|places|wpe)([._]|emb|$)", re.IGNORECASE)
QKV = re.compile(r"(^|\.)(w?_?[qkv]|query|key|value|to_[qkv])(_proj|_lin)?[._]weight$")


@dataclass(eq=False)
class Layer:
    name: str  # of the weight
    module: nn.Module
    weight: Tensor
    bias: Tensor | None
    kind: str  # "dense", "embedding", "positions", "qkv" or "recurrent"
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
    def shape(self) -> tuple[int, int]:
        """Of one block, as [outputs, inputs]."""
        rows, columns = len(self.weight) // self.blocks, self.weight[0].numel()
        return (self.weight.shape[1], rows * self.weight[0, 0].numel()) if self.transposed else (rows, columns)

    def write(self, blocks: Tensor) -> None:
        """Set the weight from [blocks, outputs, inputs]."""
        if self.transposed:
            blocks = blocks.unflatten(2, (len(self.weight) // self.blocks, -1)).transpose(1, 2)
        self.weight.copy_(blocks.reshape(self.weight.shape))

    def matches(self, pattern: str | type) -> bool:
        """By its type, its name or a parent's, or else its role or kind."""
        if isinstance(pattern, type):
            return isinstance(self.module, pattern)
        pattern, types = str(pattern), [kind.__name__ for kind in type(self.module).__mro__]
        named = fnmatch(self.name, pattern) or fnmatch(self.name, f"{pattern}.*")
        return named or pattern in (*types, self.role, self.kind)

    def scale(self, factor: float | Tensor) -> None:
        self.weight.mul_(factor)


def _describe(name: str, module: nn.Module, key: str, weight: Tensor) -> Layer | None:
    bias = module._parameters.get(key.replace("weight", "bias")) if "weight" in key else None
    rows, columns = len(weight), weight[0].numel()
    layer = Layer(name, module, weight, bias, "dense", columns, rows)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        layer.kind = "positions" if POSITIONS.search(name) else "embedding"
    elif isinstance(module, CONVS):
        kernel, layer.blocks, layer.transposed = math.prod(module.kernel_size), module.groups, module.transposed
        spacing = math.prod(module.stride) if module.transposed else 1  # each output meets only some of the kernel
        layer.fan_in = module.in_channels / module.groups * kernel / spacing
        layer.fan_out = module.out_channels / module.groups * kernel
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        layer.kind, layer.blocks = "recurrent", 1 if "_hr" in key else rows // module.hidden_size
        layer.fan_out = rows // layer.blocks
    elif key == "in_proj_weight" or QKV.search(name) or re.search(r"(qkv|c_attn)\w*\.weight$", name):
        layer.kind = "qkv"
    elif POSITIONS.search(key):
        layer.kind, layer.fan_in = "positions", weight.shape[-1]
    elif (
        (weight.ndim > 2 and not isinstance(module, nn.Bilinear))
        or "Norm" in type(module).__name__
        or (1 in weight.shape and key != "weight")
    ):
        return None  # a class token, a stack of experts, a scale: only its author knows its fans
    if type(module).__name__ == "Conv1D":  # transformers' linear layer
        layer.transposed, layer.fan_in, layer.fan_out = True, rows, columns
    if layer.kind == "qkv" and layer.fan_out == 3 * layer.fan_in:
        layer.blocks, layer.fan_out = 3, layer.fan_in
    return layer


def find_layers(model: nn.Module, trace: Trace | None) -> list[Layer]:
    """One entry for each weight, tied or not, in the order of use if there is a trace."""
    layers: dict[Tensor, Layer] = {}
    for path, module in model.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(weight) or weight.ndim < 2 or not weight.numel() or "parametrizations" in path:
                continue
            layer = _describe(f"{path}.{key}".lstrip("."), module, key, weight)
            if layer and weight in layers:
                layers[weight].bias = layers[weight].bias if layer.bias is None else layer.bias
            elif layer and not key.endswith(("_g", "_v")):  # weight_norm's parts
                layers[weight] = layer
    found = list(layers.values())
    if trace is None:
        if found:
            found[0].role, found[-1].role = "input", "head"
        return found
    for op in trace.layers:
        for layer in filter(None, map(layers.get, op.weights)):
            _place(layer, op, trace)
    order = {op: index for index, op in enumerate(trace.layers)}
    return sorted(found, key=lambda layer: order.get(layer.op, -1))  # type: ignore[arg-type]


def downstream(op: Op) -> Iterator[Op]:
    """The operations that follow, nearest first, up to and including the next layers."""
    found = list(dict.fromkeys(op.children))
    for following in found:
        yield following
        if not following.layer and following.name not in ATTENTION and following.name != "add" and len(found) < 24:
            found += [child for child in dict.fromkeys(following.children) if child not in found]


def upstream(op: Op) -> list[Op]:
    """The operations that lead to this one, nearest first, back to and including the layers before."""
    return [earlier for earlier in op.ancestors(lambda o: o is op or not o.layer)[1:] if earlier.learned]


def _place(layer: Layer, op: Op, trace: Trace) -> None:
    if op in trace.heads and op.name != "embedding":
        layer.role = "head"
    if layer.op is not None:
        return
    layer.op = op
    if layer.role != "head" and not any(parent.learned and parent.sources for parent in op.parents):
        layer.role = "input"
    if layer.kind == "embedding" and not op.sources:
        layer.kind = "positions"
    turned = any(parent.weights and not parent.sources for parent in op.parents)
    if op.name in PRODUCTS and not layer.transposed and not turned:
        layer.transposed, layer.fan_in, layer.fan_out = True, layer.fan_out, layer.fan_in  # x @ weight
    after = list(downstream(op))
    layer.activation = next((o.name for o in after if o.name in ACTIVATIONS), "")
    layer.normed = bool(op.children) and all(child.name in NORMS for child in op.children)
    attends = any(o.name in ATTENTION or (o.name in PRODUCTS and not o.layer) for o in after)
    if layer.kind == "dense" and attends and not layer.activation and op.body and op.name == "linear":
        if not any(o.name == "multi_head_attention_forward" for o in after):
            layer.kind = "qkv"


def branch_ends(trace: Trace) -> dict[Op, Op]:
    """For each residual addition, the last layer or norm of its branch, and the trunk that it joins."""
    depth: dict[Op, int] = {}
    ends = {}
    for op in trace.used:
        depth[op] = max((depth.get(parent, 0) for parent in op.parents), default=0) + op.layer
        if op.name not in ("add", "iadd") or len(op.parents) != 2 or not all(p.sources or p.layer for p in op.parents):
            continue
        trunk, branch = sorted(op.parents, key=lambda parent: depth.get(parent, 0))
        if depth.get(trunk, 0) == depth.get(branch, 0):
            continue
        floor = depth.get(trunk, 0)
        inside = set(branch.ancestors(lambda o, floor=floor: depth.get(o, 0) >= floor))  # type: ignore[misc]
        shortcut = trunk.ancestors(lambda o, floor=floor: depth.get(o, 0) >= floor)  # type: ignore[misc]
        if not inside.intersection(shortcut):
            continue
        path = branch.ancestors(lambda o: not o.layer and not (o.name in NORMS and o.weights))
        last = [o for o in path if o.layer or (o.name in NORMS and o.weights)]
        if len(last) == 1 and not any(o.name in ACTIVATIONS or (o.weights and o is not last[0]) for o in path):
            ends[last[0]] = trunk
    return ends
