"""Reads a network's structure from a trace: what follows a layer, where branches join, and what rests on what."""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from ..probe.ops import NORMS, PRODUCTS, Op, tensors_in
from ..probe.trace import Trace

RECTIFIERS = {"relu", "relu6", "leaky_relu", "prelu", "gelu", "silu", "mish", "hardswish", "softplus"}
SQUASHERS = {"tanh", "hardtanh", "sigmoid"}
PERIODIC = {"sin", "cos"}
ACTIVATIONS = RECTIFIERS | SQUASHERS | PERIODIC | {"elu", "celu", "selu", "glu", "clamp", "clamp_min"}
ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
ADDITIONS = {"add", "iadd"}
MULTIPLICATIONS = {"mul", "imul", "rmul", "addcmul"}
REARRANGEMENTS = {"chunk", "split", "unbind", "getitem", "unsqueeze", "view", "reshape", "unflatten", "to", "float"}
SCALE_FREE = NORMS | {"normalize", "cosine_similarity"}  # their output ignores their input's scale

NEARBY_OPS = 24  # how far past a layer its activation is sought
ATTENTION_OPS = 64  # and its attention, which may lie behind norms and rotary positions


def activation_after(op: Op) -> str:
    """The nearest activation before the next layer, or nothing."""
    following = list(dict.fromkeys(op.children))
    for later in following:  # the list grows as it is read
        if later.name in ACTIVATIONS:
            return later.name
        passes_on = not later.layer and later.name not in ATTENTION and later.name != "add"
        if passes_on and len(following) < NEARBY_OPS:
            following += [child for child in dict.fromkeys(later.children) if child not in following]
    return ""


def feeds_attention(op: Op) -> bool:
    """Whether the layer's output is a query, a key or a value: a factor in a product that has no weights."""
    reached = [op]
    for current in reached:  # the list grows as it is read
        for child in dict.fromkeys(current.children):
            if child in reached or child.layer or child.name in ACTIVATIONS:
                continue
            if child.name in ATTENTION or child.name in PRODUCTS:
                return True
            # Rotary positions add two halves of the same output, where a residual addition brings in another's.
            mixed_with_others = any(parent.learned and parent not in reached for parent in child.parents)
            if child.name in ADDITIONS and mixed_with_others:
                continue
            if len(reached) < ATTENTION_OPS:
                reached.append(child)
    return False


def layers_before(op: Op) -> list[Op]:
    """The layers whose output reaches this one with no other layer between."""
    earlier = op.ancestors(lambda other: other is op or not other.layer)[1:]
    return [other for other in earlier if other.layer]


def layers_after(op: Op) -> Iterator[Op]:
    """Every layer that depends on this one."""
    later = [op]
    seen = {op}
    for current in later:  # the list grows as it is read
        for child in current.children:
            if child not in seen:
                seen.add(child)
                later.append(child)
                if child.layer:
                    yield child


def branch_ends(trace: Trace) -> dict[Op, Op]:
    """For each residual addition, the last layer or norm of its branch, and the trunk that the branch joins."""
    depth: dict[Op, int] = {}  # the most layers on any path to an operation
    ends = {}
    for op in trace.used:
        depth[op] = max((depth.get(parent, 0) for parent in op.parents), default=0)
        if op.layer:
            depth[op] += 1
        joins_two = op.name in ADDITIONS and len(op.parents) == 2
        if not joins_two or not all(parent.sources or parent.layer for parent in op.parents):
            continue
        trunk, branch = sorted(op.parents, key=lambda parent: depth.get(parent, 0))
        end = _last_scaler(branch) if _branches_from(trunk, branch, depth) else None
        if end is not None:
            ends[end] = trunk
    return ends


def _branches_from(trunk: Op, branch: Op, depth: dict[Op, int]) -> bool:
    """Whether the deeper path left the other one just before, rather than coming from elsewhere."""
    fork_depth = depth.get(trunk, 0)
    if depth.get(branch, 0) == fork_depth:
        return False

    def after_fork(op: Op) -> bool:
        return depth.get(op, 0) >= fork_depth

    return not set(branch.ancestors(after_fork)).isdisjoint(trunk.ancestors(after_fork))


def _sets_scale(op: Op) -> bool:
    return op.layer or (op.name in NORMS and bool(op.weights))


def _last_scaler(branch: Op) -> Op | None:
    """The one layer or norm whose scale is the branch's scale, if no activation or gain comes after it."""
    path = branch.ancestors(lambda op: not _sets_scale(op))
    scalers = [op for op in path if _sets_scale(op)]
    if len(scalers) != 1:
        return None
    after = [op for op in path if op is not scalers[0]]
    if any(op.name in ACTIVATIONS or op.weights for op in after):
        return None
    return scalers[0]


def modulators(trace: Trace) -> list[Op]:
    """The layers whose plain output multiplies a larger signal, as a condition does in FiLM or adaLN."""

    def passes_on(op: Op) -> bool:
        return op.name in REARRANGEMENTS or op.name in ADDITIONS or op.name == "radd"

    found = []
    for op in trace.used:
        if op.name not in MULTIPLICATIONS or sum(parent.learned for parent in op.parents) < 2:
            continue
        for factor in op.parents:
            if math.prod(factor.shape) < math.prod(op.shape):
                found += [earlier for earlier in factor.ancestors(passes_on) if earlier.layer]
    return found


def derivatives(trace: Trace) -> list[Op]:
    """Where the loss is built on the model's derivative with respect to its input, as a PINN's is."""
    found = []
    for op in trace.tail:
        of_weights = any(isinstance(weight, nn.Parameter) for weight in op.weights)
        if op.name == "grad" and not of_weights and any(out.requires_grad for out in tensors_in([op.out])):
            found.append(op)
    return found


def relied_on(trace: Trace, chosen: set[Tensor], free_ends: set[Op]) -> set[Tensor]:
    """The weights that set the scale of what the `chosen` ones read, or of what their output is combined with.

    An author who picks one layer's start does so for the signal that the other layers give it. The search stops at
    a norm, which hides the scale before it. The branches of `free_ends` are exempt, as they are sized by their trunk.
    """
    readers: list[Op] = []
    carriers: set[Op] = set()  # their output has the scale that the author chose
    for op in trace.used:
        if chosen.intersection(op.weights):
            carriers.add(op)
            if op.name not in SCALE_FREE:
                readers += op.parents
        elif not op.layer and op.name not in SCALE_FREE and carriers.intersection(op.parents):
            carriers.add(op)
            partners = [parent for parent in op.parents if parent not in carriers]
            if op.name in ADDITIONS:
                partners = [parent for parent in partners if _last_scaler(parent) not in free_ends]
            if op.body:  # past the heads, it is only losses that are combined
                readers += partners
    return weights_behind(readers)


def weights_behind(ops: list[Op]) -> set[Tensor]:
    """The weights that set the scale of these operations' outputs."""
    waiting = list(ops)
    seen = set(ops)
    weights: set[Tensor] = set()
    while waiting:
        op = waiting.pop()
        weights.update(op.weights)
        if op.name not in SCALE_FREE:
            unseen = set(op.parents) - seen
            seen |= unseen
            waiting += unseen
    return weights
