"""What training needs to know about a problem. The defaults classify (input, label) examples."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

from .core.batches import device_of, size, transform
from .core.datasets import Batched, split
from .core.errors import UserError, unknown
from .core.seeding import mix, seed_all
from .core.world import World
from .data import Reader

__all__ = ["Batched", "Task", "UserError", "device_of", "split", "unknown"]

BINARY_SUFFIXES = (".parquet", ".xlsx", ".xls", ".feather", ".npy", ".npz", ".pt", ".gz", ".zip")


class Task:
    """Subclass it, take your options in `__init__`, and write `read`."""

    facts: dict[str, Any]
    """What `read` learned from the data, as plain values. Checkpoints keep it, and it is set again before a later
    `read` or `predict`. facts["sizes"] is offered to the model's constructor."""

    collate = staticmethod(default_collate)  # override it to pad examples of different lengths

    def read(self) -> tuple[Any, Any]:
        """The training and validation data sets, each with `__len__` and `__getitem__`."""
        raise UserError(f"{type(self).__name__} needs a `read` method")

    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """The model's output, and the target."""
        if not isinstance(batch, list | tuple):
            raise TypeError(f"the batches are not (input, target), so {type(self).__name__} needs its own `forward`")
        return model(batch[0]), batch[1]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """A mean over what `count` counts."""
        if target.is_floating_point() or output.numel() != target.numel() * output.shape[-1]:
            raise TypeError(f"the default takes [..., classes] scores and labels; give {type(self).__name__} a `loss`")
        return F.cross_entropy(output.flatten(0, -2), target.flatten())

    def step(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss(*self.forward(model, batch))

    def count(self, batch: Any) -> float:
        """A batch's weight among others: its labels that are not ignored, or else its examples."""
        last = batch[-1] if isinstance(batch, list | tuple) else None
        target = batch.get("labels") if hasattr(batch, "get") else last
        return int((target != -100).sum()) if isinstance(target, Tensor) and target.dtype == torch.long else size(batch)

    def totals(self, output: Tensor, target: Tensor) -> Tensor:
        """One tensor of sums over a batch. They are added up over the split, so that `metrics` is exact."""
        if target.is_floating_point() or output.shape[:-1] != target.shape:
            return torch.zeros(3, 0)
        guess, target = output.argmax(-1)[target != -100], target[target != -100]
        return torch.stack([t.bincount(minlength=output.shape[-1]) for t in (target[guess == target], guess, target)])

    def metrics(self, totals: Tensor) -> dict[str, float]:
        """From what `totals` gave, so override the two together."""
        right, guessed, actual = totals
        if not actual.any():
            return {}
        f1 = (2 * right / (guessed + actual)).nanmean()
        return {"accuracy": float(right.sum() / actual.sum()), "macro_f1": float(f1)}

    def predict(self, model: nn.Module, input: Path) -> str:
        """The text of the output file."""
        raise UserError(f"{type(self).__name__} has no predict method yet")

    def predict_file(self, model: nn.Module, input: Path, suffix: str) -> bytes:
        """The content of an output file with this suffix, such as ".csv". Override it to write other formats."""
        if suffix in BINARY_SUFFIXES:
            raise UserError(f"{type(self).__name__} predicts as text, so it cannot write a {suffix} file")
        return self.predict(model, input).encode(errors="backslashreplace")

    def read_labelled(self, input: Path) -> Any:
        """One data set of every example in another file or folder, prepared by the `facts` of the training data."""
        raise UserError(f"{type(self).__name__} has no read_labelled method yet")


@torch.no_grad()
def validate(task: Task, model: nn.Module, data: Reader, batch_size: int, world: World) -> dict[str, float]:
    """The loss and metrics over every example, each counted once."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    sums: Any = 0
    for index, (batch, counts) in enumerate(data.once(batch_size, world)):
        seed_all(mix(data.seed, index, world.rank))  # a model that samples gives the same metrics every time
        count = task.count(batch) * counts
        output, target = task.forward(model, transform(lambda t: t.to(device_of(model)), batch))
        loss, totals = float(task.loss(output, target)) * count if count else 0.0, task.totals(output, target).cpu()
        sums = sums + torch.cat([torch.tensor([loss, count], dtype=torch.float64), totals.double().flatten() * counts])
    for module, mode in modes.items():
        module.training = mode
    sums = world.sum(sums)
    metrics = {"loss": sums[0] / sums[1]} | task.metrics(sums[2:].view(totals.shape))
    return {f"val/{name}": float(value) for name, value in metrics.items()}
