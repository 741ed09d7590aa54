"""A copy of some tensors' values, to go back to."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn


class Snapshot:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.values: dict[Tensor, Tensor] = {}
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self.values and _can_be_written(tensor):
                self.values[tensor] = tensor.detach().to("cpu", copy=True)  # the device's memory stays free

    def restore(self, but: Container[Tensor] = ()) -> None:
        for tensor, values in self.values.items():
            if tensor not in but:
                tensor.data.copy_(values)

    def restore_padding_rows(self, model: nn.Module) -> None:
        for module in model.modules():
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
                continue
            if module.padding_idx is not None and module.weight in self.values:
                module.weight.data[module.padding_idx] = self.values[module.weight][module.padding_idx]


def _can_be_written(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    return tensor.layout == torch.strided and 0 not in tensor.stride()  # an expanded tensor shares its elements
