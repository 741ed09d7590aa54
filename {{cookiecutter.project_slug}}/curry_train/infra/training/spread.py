"""A model that rank 0 has built in host memory, spread over the ranks so that no device ever holds all of it."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import UserError, some
from ..core.world import World, whole
from .borrowed import Borrowed, Loan, keep_only_the_gradients_norm
from .parallel import Parallel
from .settings import TrainerSettings
from .skeleton import Skeleton
from .updates import sharded_like

T = TypeVar("T")


class Spread:
    """Every rank must make the same calls on it."""

    def __init__(self, built: nn.Module | None, settings: TrainerSettings, world: World) -> None:
        """`built` is None on all ranks but the first. The others start from the meta device."""
        self.world = world
        self.skeleton = world.from_main(lambda: Skeleton(built))  # type: ignore[arg-type]
        self.model = self.skeleton.filled(lambda _, like: like)
        placeholders = {name: weakref.ref(p) for name, p in self.model.named_parameters() if p.is_meta}
        self.parallel = Parallel(self.model, settings, world)
        gc.collect()
        left_behind = [name for name, placeholder in placeholders.items() if placeholder() is not None]
        if left_behind:
            raise UserError(
                f"the model also holds {some(left_behind)} outside its layers, as in a list or a closure, "
                "where FSDP cannot reach it; read it from its layer each time"
            )
        self._fill(dict(built.named_parameters()) if built is not None else {})

    @torch.no_grad()
    def _fill(self, weights: dict[str, nn.Parameter]) -> None:
        device = self.world.device

        def allocated(tensor: Tensor) -> Tensor:  # unlike `to_empty`, this keeps the buffers' values
            return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

        self.parallel.caller._apply(allocated)
        for name in self.skeleton.slots:
            shard = self.model.get_parameter(name)
            if self.world.is_main:
                values = weights[name].detach().to(device).contiguous()
            else:
                values = torch.empty(shard.shape, dtype=shard.dtype, device=device)
            shard.copy_(sharded_like(shard, values))

    def lend(self, use: Callable[[nn.Module], T]) -> T:
        """Have rank 0 call `use` on a stand-in for the model, whose weights come from the shards one at a time.

        The other ranks only answer, so it may run any part in any order, or raise. The shards stay as they are.
        """

        def use_and_dismiss() -> T:
            try:
                return use(self._stand_in())
            finally:
                self._announce(None)

        if not self.world.is_main:
            while name := self._announce(None):
                self._gather(name)
        return self.world.from_main(use_and_dismiss)

    def _stand_in(self) -> nn.Module:
        def borrow(name: str, like: Tensor) -> Tensor:
            return Borrowed(like, self.world.device, Loan(partial(self._request, name)))

        model = self.skeleton.filled(borrow).to(self.world.device)
        for weight in model.parameters():
            if weight.requires_grad and isinstance(weight, Borrowed):
                weight.register_post_accumulate_grad_hook(keep_only_the_gradients_norm)
        return model

    def _request(self, name: str) -> Tensor:
        self._announce(name)
        return self._gather(name)

    def _announce(self, name: str | None) -> str | None:
        return self.world.from_main(lambda: name)

    def _gather(self, name: str) -> Tensor:
        return whole(self.model.get_parameter(name).detach())
