"""What each of the four ranks of test_large_models.py does. It writes down what it saw."""

import gc
import json
import os
import re
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from helpers import Noisy, Toy
from torch import nn

import curry_train.evaluate
import curry_train.train
from curry_train.cli import compose
from curry_train.infra.core.world import join
from curry_train.infra.findings import PreflightError
from curry_train.infra.task import UserError

STRATEGY = "trainer.strategy=fsdp_large"
COMMON = ["task._target_=large_scenarios.ThreeSplits", "wandb.mode=disabled", "trainer.batch_size=15"]
SMALL = [*COMMON, "model._target_=large_scenarios.Awkward", "trainer.max_steps=6", "trainer.checkpoint_every=2"]
SMALL += [
    "trainer.ema=0.9",
    "trainer.log_every=2",
    "trainer.save_frozen=true",
    "optimizer.groups=[{match: head, lr: 1e-2}]",
]
BULKY_WIDTH = 1024
BULKY_DEPTH = 24
BULKY_BYTES = 4 * BULKY_DEPTH * BULKY_WIDTH**2


class ThreeSplits(Toy):
    def read(self):
        return Noisy(203, 0, 0.1), Noisy(17, 1, 0.0), Noisy(9, 2, 0.0)


class SometimesUnlabelled(ThreeSplits):
    """Only the first rank's part has labels, so the others' losses and gradients are 0 / 0."""

    def count(self, batch):
        return int(os.environ["RANK"] == "0")

    def step(self, model, batch):
        return super().step(model, batch) / self.count(batch)


class Awkward(nn.Module):
    """With all that a constructor on the meta device would lose, and rows that four ranks do not divide."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, 18), nn.Tanh()) for width in (8, 18, 18, 18))
        self.blocks[3][0].weight = self.blocks[2][0].weight
        nn.init.orthogonal_(self.blocks[1][0].weight)
        self.blocks[0][0].load_state_dict({"weight": torch.randn(18, 8) / 3, "bias": torch.rand(18)})
        self.blocks[0].requires_grad_(False)
        self.head = nn.Linear(18, 3)
        self.temperature = nn.Parameter(torch.tensor(0.9))
        self.register_buffer("shift", torch.rand(18) / 10, persistent=False)
        self.order = torch.randperm(18).tolist()
        self.squash = lambda x: x.tanh()
        if fault == "aliased":
            self.watched = [self.blocks[0][0].weight]
        if fault == "locked":
            self.blocks[1].lock = threading.Lock()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = self.squash(x + self.shift)[..., self.order]
        if self.fault == "peeking":
            x = x @ self.blocks[1][0].weight
        if self.fault == "detached":
            x = x.detach()
        if self.fault == "misshapen":
            x = x[..., 1:]
        if self.fault == "infinite":
            x = x + (x * 0).sqrt()
        return self.head(x) * self.temperature * (300 if self.fault == "loud" else 1)


class Bulky(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, BULKY_WIDTH)
        layers = (nn.Linear(BULKY_WIDTH, BULKY_WIDTH) for _ in range(BULKY_DEPTH))
        self.blocks = nn.ModuleList(nn.Sequential(layer, nn.Tanh()) for layer in layers)
        self.head = nn.Linear(BULKY_WIDTH, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + 0.1 * block(x)
        return self.head(x)


def memory(kind):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def peak_noted(peaks):
    """Of this process's resident memory, above what it has now."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    yield
    peaks.append(memory("VmHWM") - before)


def outcome(*overrides):
    try:
        return curry_train.train.train(compose(STRATEGY, *overrides))
    except PreflightError as failure:
        return [finding.check for finding in failure.report.findings]
    except UserError as failure:
        return str(failure)
    except SystemExit:  # rank 0 has the cause
        return None


def fsync_until_step_2_is_saved(descriptor):
    if os.environ["RANK"] == "2" and list(Path("full").glob("checkpoints/*.pt")):
        raise OSError("No space left")


def scenarios():
    seen = {"four": outcome(*SMALL, "run_dir=four")}
    seen["evaluated"] = curry_train.evaluate.evaluate("four")
    unchecked = [*SMALL, "preflight.enabled=false"]
    outcome(*SMALL, "resume=four/checkpoints/step-000000002.pt", "run_dir=resumed")
    outcome(*unchecked, "resume=one/checkpoints/step-000000002.pt", "run_dir=from_whole")
    with mock.patch("os.fsync", fsync_until_step_2_is_saved):
        seen["full"] = outcome(*unchecked, "run_dir=full")
    for fault in ("detached", "loud", "misshapen", "infinite", "aliased", "locked"):
        stock = ["init=default", "init.prior_bias=false", "optimizer.groups=[]"]
        seen[fault] = outcome(*SMALL, *stock, f"model.fault={fault}", f"run_dir={fault}", "preflight.only=true")

    seen["peeking"] = outcome(*unchecked, "model.fault=peeking", "run_dir=peeking")

    outcome(*unchecked, "task._target_=large_scenarios.SometimesUnlabelled", "run_dir=unlabelled")

    seen["peaks"] = []
    bulky = [*COMMON, "model._target_=large_scenarios.Bulky", "run_dir=bulky", "trainer.keep_checkpoints=1"]
    bulky += ["init=default", "init.prior_bias=false", "optimizer.lr=1e-5"]
    with peak_noted(seen["peaks"]):
        assert outcome(*bulky, "trainer.max_steps=1")["test"]
    with peak_noted(seen["peaks"]):
        assert outcome(*bulky, "trainer.max_steps=2", "resume=latest", "preflight.enabled=false")["test"]
    return seen


if __name__ == "__main__":
    with join("cpu") as world:
        for command in (curry_train.train, curry_train.evaluate):
            command.join = lambda _: nullcontext(world)
        Path(f"seen-{world.rank}.json").write_text(json.dumps(scenarios()))
