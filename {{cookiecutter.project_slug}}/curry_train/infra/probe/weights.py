"""Tells trained weights from random ones: training leaves a few strong directions in a matrix."""

import math

import torch.nn.functional as F
from torch import Tensor, nn


def matrices(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Up to 16 of a module's weights that are large enough to judge."""
    ready = [(name, p) for name, p in module.named_parameters(prefix) if not nn.parameter.is_lazy(p)]
    large = [(name, p) for name, p in ready if p.ndim > 1 and min(len(p), p[0].numel()) >= 16 and p.is_floating_point()]
    return dict(large[:: len(large) // 16 + 1])


def _corner(weight: Tensor) -> Tensor:
    w = weight.detach()[:256].flatten(1)[:, :256].float()
    return (w - w.mean()) / w.std()


def _structure(w: Tensor) -> float:
    """The largest singular value, over the largest that a random matrix would have."""
    direction = w[0]
    for _ in range(10):
        direction = F.normalize(w.T @ (w @ direction), dim=0)
    return float((w @ direction).norm()) / sum(math.sqrt(side) for side in w.shape)


def looks_random(weight: Tensor) -> bool:
    w = _corner(weight)
    return _structure(w) < 1.1 and bool(w.abs().max() < 1.82 or w.pow(4).mean() > 2.3)  # still uniform, or normal


def looks_trained(weight: Tensor) -> bool:
    """Structured, and with none of the repeated values that a deliberate pattern has."""
    sample = weight.detach()[:64].flatten(1)[:, :64]
    return _structure(_corner(weight)) > 1.25 and len(sample.abs().unique()) > 0.7 * sample.numel()


def plainly_trained(model: nn.Module) -> set[Tensor]:
    """The parameters of the model, or of its parts, where most matrices look trained; less any layer that is new."""
    found: set[Tensor] = set()
    for part in (model, *model.children()):
        sample = matrices(part).values()
        if 2 * sum(w.numel() for w in sample if looks_trained(w)) > sum(w.numel() for w in sample):
            found.update(p for module in part.modules() if not _is_new(module) for p in module.parameters(False))
    return found


def _is_new(module: nn.Module) -> bool:
    """Whether its weight is random, and still within the bounds of PyTorch's default."""
    weight = module._parameters.get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or weight.ndim < 2:
        return False
    return looks_random(weight) and 0.9 < float(weight.detach().abs().max()) * weight[0].numel() ** 0.5 <= 1
