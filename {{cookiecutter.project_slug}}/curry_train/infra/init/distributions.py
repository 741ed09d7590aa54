"""What a tensor's values say about who wrote it: PyTorch's constructor, another init, or training."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .construction import stock_type

NORM_TYPES = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
TABLE_TYPES = (nn.Embedding, nn.EmbeddingBag)
STOCK_PRELU_SLOPE = 0.25

SAMPLE_SIZE = 2**14  # shows a scale that is 4% off, and stays blind to the rounding of bfloat16
# A true draw fails each of these two tests about once in a million times.
KOLMOGOROV_LIMIT = 2.7  # the gap between two distribution functions, times the root of the count
EDGE_LIMIT = 14  # the gap between a uniform draw's largest value and its bound, times the count
BFLOAT16_ROUNDING = 2**-8
ACCIDENTAL_ZEROS = 1e-5  # the share that float16 rounds to zero, with room to spare
TYPED_DECIMALS = 3  # a lone value with no more digits than this was typed, not drawn

MOST_PATTERN_VALUES = 3  # constants, identities and open gates have no more distinct values
CORNER = 256  # the side of the block in which structure is sought
LEAST_MATRIX_SIDE = 16
LEAST_MATRIX_SIZE = 2048  # in a smaller matrix, chance looks like structure
POWER_ITERATIONS = 10
RANDOM_STRUCTURE = 1.12  # the largest singular value, over that of a large random matrix
UNIFORM_KURTOSIS = 2.1  # between a uniform draw's 1.8 and a truncated normal's 2.4
UNIFORM_PEAK = 1.83  # in standard deviations: a uniform draw ends at √3, and training blurs that edge


def looks_stock(module: nn.Module, key: str, parents: list[nn.Module]) -> bool:
    """Whether a parameter could have come from torch's own constructor. `parents` are the modules around this one."""
    values = module.get_parameter(key).detach()
    if stock_type(module) is None:
        return False
    if isinstance(module, NORM_TYPES):
        return is_filled(values, 1.0 if key == "weight" else 0.0)
    if isinstance(module, nn.PReLU):
        return is_filled(values, STOCK_PRELU_SLOPE)
    if isinstance(module, TABLE_TYPES):
        return key == "weight" and _is_stock_table(values, module.padding_idx)

    if isinstance(module, nn.MultiheadAttention):
        return is_filled(values, 0.0) if values.ndim == 1 else _is_uniform(values, _xavier_bound(values))
    if values.ndim == 1 and parents and isinstance(parents[-1], nn.MultiheadAttention):
        return is_filled(values, 0.0)
    if values.ndim > 1 and any(isinstance(parent, nn.Transformer) for parent in parents):
        return _is_uniform(values, _xavier_bound(values))

    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return _is_uniform(values, module.hidden_size**-0.5)
    weight = module._parameters.get("weight")
    if weight is None or not weight.numel() or key not in ("weight", "bias"):
        return False  # the parts of a parametrization, or a subclass's own
    fan_in = weight.shape[1] if isinstance(module, nn.Bilinear) else weight[0].numel()
    return _is_uniform(values, fan_in**-0.5)


def is_filled(values: Tensor, number: float) -> bool:
    return bool((values == number).all())


def is_pattern(tensor: Tensor) -> bool:
    """Whether it holds only a few distinct values, as a constant or an identity matrix does."""
    values = tensor.detach().flatten()
    if len(values) <= MOST_PATTERN_VALUES:
        return all(_is_typed(value) for value in values.tolist())
    return len(_sample(values, CORNER).unique()) <= MOST_PATTERN_VALUES


def can_show_training(tensor: Tensor) -> bool:
    """A vector can, since inits leave it constant. A matrix must be large enough to tell from a random one."""
    if tensor.ndim < 2:
        return True
    shorter_side = min(len(tensor), tensor[0].numel())
    return shorter_side >= LEAST_MATRIX_SIDE and tensor.numel() >= LEAST_MATRIX_SIZE


def looks_untrained(tensor: Tensor) -> bool:
    """Whether it is positively what an init writes: a pattern, or a matrix of independent draws."""
    if is_pattern(tensor):
        return True
    if tensor.ndim < 2 or not can_show_training(tensor):
        return False
    corner = _standardized_corner(tensor)
    is_flat_topped = corner.pow(4).mean() < UNIFORM_KURTOSIS
    if is_flat_topped and corner.abs().max() > UNIFORM_PEAK:
        return False
    return _structure(corner) < RANDOM_STRUCTURE


def _is_typed(value: float) -> bool:
    return math.isclose(value, round(value, TYPED_DECIMALS), rel_tol=1e-6)


def _sample(values: Tensor, count: int) -> Tensor:
    flat = values.flatten()
    stride = (len(flat) // count) | 1  # odd, so that it does not keep to one column
    return flat[::stride].cpu().float()


def _follows(values: Tensor, distribution: Callable[[Tensor], Tensor]) -> bool:
    """The Kolmogorov-Smirnov test, after a count of zeros, which finds a single row that was cleared."""
    zeros = values.numel() - int(values.count_nonzero())
    if zeros > math.ceil(ACCIDENTAL_ZEROS * values.numel()):
        return False
    expected = distribution(_sample(values, SAMPLE_SIZE).sort().values)
    count = len(expected)
    observed = (torch.arange(count, device="cpu") + 0.5) / count
    return float((expected - observed).abs().max()) * math.sqrt(count) < KOLMOGOROV_LIMIT


def _is_uniform(values: Tensor, bound: float) -> bool:
    if is_pattern(values):
        return False
    low, high = values.aminmax()
    peak = max(-float(low), float(high))

    # One step of training crosses the bound, so the only excess allowed is what a cast would give.
    exact = torch.tensor(bound, device="cpu")
    rounded_bounds = (float(exact.bfloat16()), float(exact.half()))
    if peak > bound * (1 + 1e-6) and peak not in rounded_bounds:
        return False
    if peak < bound * (1 - BFLOAT16_ROUNDING - EDGE_LIMIT / values.numel()):
        return False
    return _follows(values, lambda value: (value + bound) / (2 * bound))


def _xavier_bound(weight: Tensor) -> float:
    return math.sqrt(6 / (len(weight) + weight[0].numel()))


def _is_stock_table(table: Tensor, padding_row: int | None) -> bool:
    if padding_row is not None:
        table = torch.cat([table[:padding_row], table[padding_row + 1 :]])
    if not table.numel() or is_pattern(table):
        return False
    if can_show_training(table) and not looks_untrained(table):
        return False
    return _follows(table, torch.special.ndtr)


def _standardized_corner(matrix: Tensor) -> Tensor:
    corner = matrix.detach()[:CORNER].flatten(1)[:, :CORNER].cpu().float()
    return (corner - corner.mean()) / corner.std()


def _structure(corner: Tensor) -> float:
    """The largest singular value, over a random matrix's. Training leaves a few strong directions."""
    direction = corner.sum(0) + corner[-1]
    for _ in range(POWER_ITERATIONS):
        direction = F.normalize(corner.T @ (corner @ direction), dim=0)
    rows, columns = corner.shape
    return float((corner @ direction).norm()) / (math.sqrt(rows) + math.sqrt(columns))
