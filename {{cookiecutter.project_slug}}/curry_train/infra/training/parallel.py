"""A model spread over the processes, by DDP or FSDP2.

What is wrapped is the task's call of the model, not the model. So a task always gets its own module, whose
attributes and methods it may use, and may call it any number of times in a step.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.batches import fields
from ..core.errors import UserError
from ..core.world import World
from .settings import TrainerSettings

TORCH_FOLDER = Path(torch.__file__).parent
READS_A_SHARD = (
    "reads a block's weight outside that block's forward, where FSDP has only a shard of it; "
    "read it inside, or use trainer.strategy=ddp. For an L2 penalty, use optimizer.weight_decay"
)


class Caller(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any, Any], Any], get_batch: Callable[[], Any]) -> Any:
        return function(self.model, get_batch())


class Parallel:
    def __init__(self, model: nn.Module, settings: TrainerSettings, world: World) -> None:
        self.model = model
        self.settings = settings
        self.world = world
        self.sharded = world.size > 1 and settings.strategy != "ddp"
        self.replicated = world.size > 1 and settings.strategy == "ddp"
        self.born_sharded = self.sharded and settings.strategy == "fsdp_large"  # see spread.py
        self.mesh: Any = None
        if world.size > 1 and not self.born_sharded:  # only rank 0 has initialized its weights
            model.load_state_dict(world.from_main(model.state_dict))
        self.caller = Caller(torch.compile(model) if settings.compile else model)
        self.scalars = [parameter for parameter in model.parameters() if parameter.ndim == 0]
        if self.sharded:
            self._shard()
        self._replicas: dict[str, nn.parallel.DistributedDataParallel] = {}

    def call(self, function: Callable[[Any, Any], Any], batch: Any, phase: str | None = None) -> Any:
        """`function(model, batch)`. Within a training phase, the ranks average the gradients that follow from it."""
        # The batch goes in a function, since the wrappers would rebuild it and lose its type.
        if self.sharded:
            return self._call_sharded(function, batch)
        if self.replicated and phase is not None:
            return self._replica(phase)(function, lambda: batch)
        return function(self.caller.model, batch)

    def _call_sharded(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        try:
            result = self.caller(function, lambda: batch)
        except RuntimeError as failure:
            if "mixed torch.Tensor and DTensor" not in str(failure):
                raise
            frames = traceback.extract_tb(failure.__traceback__)
            *_, last = (frame for frame in frames if not Path(frame.filename).is_relative_to(TORCH_FOLDER))
            raise UserError(f"{Path(last.filename).name}:{last.lineno} {READS_A_SHARD}") from failure
        if any(hasattr(tensor, "device_mesh") for tensor in fields(result).values()):
            raise UserError(f"the step {READS_A_SHARD}")
        return result

    def unsynced(self, phase: str) -> AbstractContextManager[Any]:
        """Around every accumulated part but the last."""
        return self._replica(phase).no_sync() if self.replicated else nullcontext()

    @contextmanager
    def gradients_dropped(self) -> Iterator[None]:
        """For a part with no labels, whose gradient may be 0 / 0. It has to run, since the other ranks wait for it."""

        def drop(module: nn.Module, _inputs: Any = None) -> None:
            for parameter in module.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))

        with ExitStack() as hooks:
            if self.sharded:  # the parameters that get the gradients are in place only once a block has gathered them
                for block in (self.caller, *_blocks(self.model)):
                    hooks.enter_context(block.register_forward_pre_hook(drop))
            else:
                drop(self.model)
            yield

    def finish_backward(self) -> None:
        """After the last part. FSDP does not know the scalar parameters, so their gradients are averaged here."""
        if not self.sharded:
            return
        for scalar in self.scalars:
            if not scalar.requires_grad or not self.world.any(scalar.grad is not None):
                continue
            gradient = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
            torch.distributed.all_reduce(gradient)
            scalar.grad = gradient / self.world.size

    def trainable_changed(self) -> None:
        self._replicas.clear()

    def settle(self) -> None:
        """Make the ranks alike between steps: the same running statistics, and every shard back in place."""
        if self.world.size == 1:
            return
        for buffer in self.model.buffers():
            contiguous = buffer.contiguous()
            torch.distributed.broadcast(contiguous, 0)
            buffer.copy_(contiguous)
        if self.sharded:
            for module in self.caller.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]

    def _replica(self, phase: str) -> nn.parallel.DistributedDataParallel:
        """DDP waits for the gradient of whatever was trainable when it was made, so each phase has its own."""
        if phase not in self._replicas:
            unused = self.settings.unused_parameters
            self._replicas[phase] = nn.parallel.DistributedDataParallel(self.caller, find_unused_parameters=unused)
        return self._replicas[phase]

    def _shard(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self.mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        with _scalars_hidden(self.model):
            for block in reversed(_blocks(self.model)):  # inner ones first
                fully_shard(block, mesh=self.mesh)
            fully_shard(self.caller, mesh=self.mesh)


@contextmanager
def _scalars_hidden(model: nn.Module) -> Iterator[None]:
    """FSDP refuses a parameter with no axis to split, such as a learned temperature. Every rank keeps those whole."""
    hidden = []
    for module in model.modules():
        for key, parameter in list(module._parameters.items()):
            if parameter is not None and parameter.ndim == 0:
                hidden.append((module, key, parameter))
                module._parameters[key] = None
    try:
        yield
    finally:
        for module, key, parameter in hidden:
            module._parameters[key] = parameter


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The members of each ModuleList or Sequential that can be gathered on their own. Tied weights stay with the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks = []
    for stack in model.modules():
        if not isinstance(stack, nn.ModuleList | nn.Sequential):
            continue
        for block in stack:
            is_callable = not isinstance(block, nn.ModuleList | nn.ModuleDict)
            is_tied = any(uses[parameter] > 1 for parameter in block.parameters())
            if list(block.children()) and is_callable and not is_tied:
                blocks.append(block)
    return blocks
