"""Set-ups for models from transformers and peft. `setups` does not import this, since they load slowly."""

import cpu_torchvision  # noqa: F401
import peft
import torch
from torch.utils.data import DataLoader

from .training import Setup


def tuned(model, columns, size=16, lr=1e-3, step=lambda m, batch: m(**batch).loss, **fields):
    """A set-up on dict batches, with the last fifth of the examples held out."""
    examples = [dict(zip(columns, row)) for row in zip(*columns.values())]
    cut = len(examples) * 4 // 5
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    loaders = DataLoader(examples[:cut], size, shuffle=True), DataLoader(examples[cut:], size)
    return Setup(model.train(), *loaders, optimizer, step=step, **fields)


def adapted(model, *targets, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=list(targets), **options))
