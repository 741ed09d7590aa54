"""Time and memory on a GPU, against a bare loop: python benchmarks/accelerator.py cuda|mps [--quick]"""

import argparse
import contextlib
import gc
import tempfile
import time
import warnings

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from curry_train.infra.core.batches import copy_to
from curry_train.infra.init import initialize
from curry_train.infra.preflight import preflight
from speed import Blobs, large_setup, network, our_loop, quiet, show

MEGABYTE = 10**6


def wait(device):
    torch.zeros((), device=device).item()


def cost(device, work, setup):
    """Seconds, and the peak of the device's memory in MB where torch keeps one."""
    gc.collect()
    has_peak = device.type == "cuda"
    if has_peak:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    work(setup, device)
    wait(device)
    seconds = time.perf_counter() - start
    return seconds, torch.cuda.max_memory_allocated() / MEGABYTE if has_peak else None


def train(setup, device):
    optimizer = torch.optim.AdamW(setup.model.parameters(), 3e-4, fused=True)
    for batch in setup.train_data:
        setup.loss(copy_to(device, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


def start(setup, _device):
    initialize(setup.model, data=setup.train_data, loss_fn=setup.loss_fn, verbose=False)


def check(setup, _device):
    preflight(**vars(setup), verbose=False, raise_on_error=False)


def before_training(name, device):
    setup = large_setup(name)
    setup.model.to(device)
    costs = {"init": cost(device, start, setup), "preflight": cost(device, check, setup)}
    seconds, peak = cost(device, train, setup)
    for part, (our_seconds, our_peak) in costs.items():
        show(f"{part} on {name}, against {len(setup.train_data)} steps", [(our_seconds, seconds)], "s")
        if peak:
            show("its peak memory, against training's", [(our_peak, peak)], "MB")


def bare_loop(device, steps, **shape):
    """Steps a second."""
    model = network(**shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(Blobs().read()[0], 128, shuffle=True, drop_last=True)
    done = 0
    began = time.perf_counter()
    while done < steps:
        for _, (x, y) in zip(range(steps - done), loader):
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            done += 1
    wait(device)
    return steps / (time.perf_counter() - began)


def loop(name, device, steps, **shape):
    with quiet():
        pairs = [(our_loop(Blobs, 128, steps, **shape), bare_loop(device, steps, **shape)) for _ in range(3)]
    show(f"{name}, against the bare loop", pairs, "steps/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device, help="the one that trainer.device=auto picks here")
    parser.add_argument("--quick", action="store_true", help="only enough to see that it runs")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| work | ours | theirs | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        loop("68K-parameter MLP", args.device, 5 if args.quick else 500)
        before_training("ResNet-18", args.device)
        if not args.quick:
            loop("9M-parameter MLP", args.device, 500, width=2048, depth=3)
            before_training("GPT-2 small", args.device)


if __name__ == "__main__":
    main()
