"""Us and the peers, interleaved on the same model and data: python benchmarks/speed.py [PART ...] [--text FILE]"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import curry_train
from curry_train import train
from curry_train.cli import compose
from curry_train.infra.preflight import preflight
from curry_train.infra.task import Task
from scripts import bare_loop, lightning_loop, small_gpt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "casebook"))
EVERY_NTH_CASE = 5


def timed(run, *args, **kwargs):
    start = time.perf_counter()
    run(*args, **kwargs)
    return time.perf_counter() - start


@contextlib.contextmanager
def quiet():
    class Terminal(io.StringIO):  # so that progress bars are drawn
        def isatty(self):
            return True

    with contextlib.redirect_stdout(Terminal()), contextlib.redirect_stderr(Terminal()):
        yield


def show(work, pairs, unit):
    ours, theirs = (statistics.median(side) for side in zip(*pairs))
    ratio = statistics.median(a / b for a, b in pairs)
    print(f"| {work} | {ours:.4g} {unit} | {theirs:.4g} {unit} | {ratio:.2f} |", flush=True)


def peer_checks(s):
    import torchtest2

    x, y = next(iter(s.train_data))
    return timed(torchtest2.check_model, s.model, x, y, loss_fn=s.loss_fn, optimizer=s.optimizer)


def our_checks(s):
    return timed(preflight, **vars(s), verbose=False, raise_on_error=False)


def peer_can_take(s):
    try:
        return s.loss_fn is not None and peer_checks(s) > 0
    except (TypeError, ValueError):  # lazy layers, for one
        return False


def casebook():
    from registry import load

    cases = [case for case in load() if case.healthy][::EVERY_NTH_CASE]
    cases = [case for case in cases if peer_can_take(case.build())]
    pairs = [(our_checks(case.build(seed)), peer_checks(case.build(seed))) for seed in range(3) for case in cases]
    show(f"preflight on {len(cases)} healthy cases, against torchtest2", pairs, "s")


def large_setup(name):
    import cpu_torchvision  # noqa: F401
    import timm
    from setups import Net, Setup
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    if name == "ResNet-18":
        model, loss_fn = timm.create_model("resnet18", num_classes=10), F.cross_entropy
        batches = [(torch.randn(16, 3, 224, 224), torch.randint(10, (16,))) for _ in range(4)]
    else:
        model = Net(lambda m, x: m.gpt(x, use_cache=False).logits, gpt=GPT2LMHeadModel(GPT2Config()))
        batches = [(ids[:, :-1], ids[:, 1:]) for ids in torch.randint(50257, (4, 4, 129))]

        def loss_fn(out, y):
            return F.cross_entropy(out.flatten(0, 1), y.flatten())

    return Setup(model, batches, None, torch.optim.AdamW(model.parameters(), 3e-4), loss_fn)


def in_a_fresh_process(name, what):
    from setups import train

    warnings.simplefilter("ignore")
    seconds = {"ours": our_checks, "peer": peer_checks, "train": lambda s: timed(train, s, 3)}[what](large_setup(name))
    [peak] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return seconds, int(peak.split()[1]) / 1024


def large():
    for name in ("ResNet-18", "GPT-2 small"):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            ours, peer, training = (pool.apply(in_a_fresh_process, (name, what)) for what in ("ours", "peer", "train"))
        show(f"preflight on {name}, against torchtest2", [(ours[0], peer[0])], "s")
        show(f"its peak memory on {name}, against training's", [(ours[1], training[1])], "MB")


def until(marker, *arguments):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if marker in line)
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def startup():
    bare = [Path(__file__).with_name("scripts.py"), Path(curry_train.__file__).parent / "tasks/digits.csv.gz"]
    ours = ["-m", "curry_train.train", "preflight.only=true"]
    pairs = [(until("preflight passed", *ours), until("step 1", *bare)) for _ in range(7)]
    show("command to verdict, against a bare script to step 1", pairs, "s")


class Blobs(Task):
    def __init__(self, **_):
        pass

    def read(self):
        x = torch.randn(8192 + 256, 256, generator=torch.Generator().manual_seed(0))
        y = x[:, :10].argmax(1)
        return TensorDataset(x[:8192], y[:8192]), TensorDataset(x[8192:], y[8192:])


class Rows(Dataset):
    def __init__(self, x, y):
        self.x = x
        self.y = y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class OrdinaryBlobs(Blobs):
    def read(self):
        return tuple(Rows(*part.tensors) for part in super().read())


class ConvertedRows(Rows):
    def __getitem__(self, index):
        return torch.from_numpy(self.x[index]), int(self.y[index])


class ConvertedBlobs(Blobs):
    def read(self):
        return tuple(ConvertedRows(*(tensor.numpy() for tensor in part.tensors)) for part in super().read())


def network(width: int = 256, depth: int = 1):
    """68K parameters by default."""
    layers = [m for n in [256] + [width] * (depth - 1) for m in (nn.Linear(n, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def our_loop(task, batch_size, steps, **model):
    """The whole of `fit`, with its default logging, W&B, progress bar, validation and checkpoints."""
    overrides = [f"task._target_={__name__}.{task.__name__}", f"model._target_={__name__}.network"]
    overrides += [f"trainer.batch_size={batch_size}", f"trainer.max_steps={steps}", "preflight.enabled=false"]
    seconds = []
    fit = train.fit
    with mock.patch.object(train, "fit", lambda *arguments: seconds.append(timed(fit, *arguments))):
        train.train(compose(*overrides, *(f"model.{key}={value}" for key, value in model.items())))
    return steps / seconds[0]


def loops():
    import cpu_torchvision  # noqa: F401  (it makes torchvision, which Lightning imports, load beside a CPU torch)

    kinds = {
        ConvertedBlobs: "a `Dataset` that converts each example",
        OrdinaryBlobs: "a `Dataset` that looks up rows",
        Blobs: "a `TensorDataset`",
    }
    for task, kind in kinds.items():
        data = task().read()[0]
        with quiet():
            rounds = [
                (
                    our_loop(task, 128, 3000),
                    bare_loop(network(), data, 128, 3000),
                    lightning_loop(network(), data, 128, 3000, "."),
                )
                for _ in range(5)
            ]
        show(f"68K-parameter MLP on {kind}, against the bare loop", [(a, b) for a, b, _ in rounds], "steps/s")
        show(f"68K-parameter MLP on {kind}, against Lightning", [(a, c) for a, _, c in rounds], "steps/s")
    wide = {"width": 2048, "depth": 3}
    with quiet():
        heavy = [(our_loop(Blobs, 1024, 60, **wide), bare_loop(network(**wide), data, 1024, 60)) for _ in range(3)]
    show("9M-parameter MLP, against the bare loop", heavy, "steps/s")


def text():
    if not args.text:
        print("| text: skipped, as no --text was given | | | |")
        return
    runs = []
    for seed in range(args.text_seeds):
        with quiet():
            start = time.perf_counter()
            best = train.train(compose("task=text", f"task.path={args.text}", "trainer.batch_size=12", f"seed={seed}"))
        ours = best["best"]["val/loss"], time.perf_counter() - start
        torch.manual_seed(seed)
        runs.append((ours, small_gpt(args.text.read_text())))
    show("text: validation loss, 1,000 steps against nanoGPT's recipe's 2,000", [(a[0], b[0]) for a, b in runs], "")
    show("text: time for those", [(a[1], b[1]) for a, b in runs], "s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (casebook, startup, loops, text, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--text", type=lambda path: Path(path).absolute(), help="such as Tiny Shakespeare")
    parser.add_argument("--text-seeds", type=int, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| work | ours | peer | median ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in args.parts:
            parts[name]()
