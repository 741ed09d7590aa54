"""An exponential moving average of the weights, for `trainer.ema`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .updates import sharded_like

WARMUP_STEPS = 9  # the decay after n steps is at most n / (n + this), so that the random start soon fades


class Average:
    def __init__(self, model: nn.Module, trained: Iterable[Tensor], decay: float) -> None:
        self.model = model
        self.decay = decay
        # A norm's statistics belong to the weights that they were measured under.
        norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase)]
        statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
        followed = {*trained, *statistics}
        everything = [*model.named_parameters(), *model.named_buffers()]
        self.live = {name: tensor for name, tensor in everything if tensor in followed}
        # In half precision, a small step towards the weights would round to none.
        self.averages = {name: _at_least_float32(tensor.detach()).clone() for name, tensor in self.live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, step / (step + WARMUP_STEPS))
        for average, tensor in zip(self.averages.values(), self.live.values()):
            average.lerp_(tensor.to(average.dtype), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        with torch.no_grad():
            own = {name: tensor.clone() for name, tensor in self.live.items()}
            self._write(self.averages)
        try:
            yield
        finally:
            self._write(own)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.averages)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, average in self.averages.items():
            average.copy_(sharded_like(average, state[name]))

    @torch.no_grad()
    def _write(self, values: dict[str, Tensor]) -> None:
        for name, tensor in self.live.items():
            tensor.copy_(values[name])


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
