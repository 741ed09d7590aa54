"""Training as the peers do it. Run as a script, it is the bare program that start-up is timed against."""

import math
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def bare_loop(model, dataset, batch_size, steps):
    """Steps a second of a plain DataLoader and AdamW loop."""
    optimizer, done, start = torch.optim.AdamW(model.parameters()), 0, time.perf_counter()
    while True:
        for x, y in DataLoader(dataset, batch_size, shuffle=True, drop_last=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if (done := done + 1) == steps:
                return steps / (time.perf_counter() - start)


def lightning_loop(model, dataset, batch_size, steps, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("train/loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_start(self):
            self.start = time.perf_counter()

    options = {"enable_checkpointing": False, "enable_model_summary": False, "default_root_dir": folder}
    module, loader = Module(), DataLoader(dataset, batch_size, shuffle=True, drop_last=True)
    lightning.Trainer(max_steps=steps, **options).fit(module, loader)
    return steps / (time.perf_counter() - module.start)


def small_gpt(text):
    """nanoGPT's CPU recipe, rebuilt from its published settings. Gives the loss on the last tenth, and the seconds."""
    start, alphabet = time.perf_counter(), {c: i for i, c in enumerate(sorted(set(text)))}
    train, val = torch.tensor([alphabet[c] for c in text]).split(len(text) * 9 // 10)
    options = {"activation": "gelu", "batch_first": True, "norm_first": True, "bias": False}
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, **options) for _ in range(4)]
    tokens, places, norm = nn.Embedding(len(alphabet), 128), nn.Embedding(64, 128), nn.LayerNorm(128, bias=False)
    named = dict(nn.ModuleList([tokens, places, norm, *blocks]).named_parameters())
    for name, p in named.items():
        if p.ndim > 1:
            nn.init.normal_(p, std=0.02 / math.sqrt(8) if "out_proj" in name or "linear2" in name else 0.02)
    groups = [{"params": [p for p in named.values() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, mask = torch.optim.AdamW(groups, betas=(0.9, 0.99)), nn.Transformer.generate_square_subsequent_mask(64)

    def loss(windows):
        x = tokens(windows[:, :-1]) + places.weight
        for block in blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy((norm(x) @ tokens.weight.T).flatten(0, 1), windows[:, 1:].flatten())

    for step in range(2000):
        for group in optimizer.param_groups:
            group["lr"] = (
                1e-5 * (step + 1) if step < 100 else 1e-4 + 9e-4 * math.cos((step - 100) / 3800 * math.pi) ** 2
            )
        optimizer.zero_grad()
        loss(train.unfold(0, 65, 1)[torch.randint(len(train) - 64, (12,))]).backward()
        nn.utils.clip_grad_norm_(named.values(), 1.0)
        optimizer.step()
    with torch.no_grad():
        windows = val.unfold(0, 65, 64)
        return sum(float(loss(part)) * len(part) for part in windows.split(12)) / len(
            windows
        ), time.perf_counter() - start


if __name__ == "__main__":
    import sys

    import numpy as np

    table = torch.from_numpy(np.loadtxt(sys.argv[1], np.int64, delimiter=","))
    mlp = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    bare_loop(mlp, torch.utils.data.TensorDataset(table[:, :64] / 8 - 1, table[:, 64]), 64, 1)
    print("step 1", flush=True)
