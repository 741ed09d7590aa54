"""Steps to a target training loss from each initialization: python benchmarks/init.py [--seeds N] [--sgd]"""

import argparse
import contextlib
import io
import re
import statistics
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from curry_train.infra.init import initialize

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "casebook"))
from setups import (
    VOCAB,
    Net,
    cancer,
    cnn,
    diabetes,
    digits,
    gpt,
    images,
    mlp,
    rare_eights,
    rows,
    text,
    token_loss,
)

RIVALS = ["default", "xavier", "kaiming", "orthogonal", "lsuv package"]
LIMIT = 600  # steps; a run that misses the target counts as this many
MEASURE_GROWTH = 1.08  # the training loss is measured ever less often, so that a count is at most 8% too high
VALIDATE_EVERY = 50


def residual(branch, count):
    return [Net(lambda m, x: x + m.branch(x), branch=branch()) for _ in range(count)]


def conv(inputs, outputs, *after):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), *after)


def pooled(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


def resnet():
    def block():
        branch = nn.Sequential(conv(16, 16, nn.BatchNorm2d(16), nn.ReLU()), conv(16, 16, nn.BatchNorm2d(16)))
        return Net(lambda m, x: F.relu(x + m.branch(x)), branch=branch)

    return nn.Sequential(conv(1, 16, nn.BatchNorm2d(16), nn.ReLU()), block(), block(), block(), *pooled(16))


def recurrent(kind):
    return Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=kind(8, 48, batch_first=True), head=nn.Linear(48, 10))


def encoder():
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(2)))
    return Net(lambda m, x: m.head(m.layers(m.embed(x) + m.positions).mean(1)), embed=nn.Linear(8, 32),
               positions=nn.Parameter(0.02 * torch.randn(8, 32)), layers=layers, head=nn.Linear(32, 10))  # fmt: skip


def gru_language_model():
    return Net(lambda m, x: m.head(m.rnn(m.tokens(x))[0]), tokens=nn.Embedding(VOCAB, 32),
               rnn=nn.GRU(32, 64, batch_first=True), head=nn.Linear(64, VOCAB))  # fmt: skip


def short_text():
    return tuple(part[:, :12] for part in text())


def autoencoding():
    x, _, vx, _ = digits()
    return x, x, vx, vx


CE, BCE, MSE = F.cross_entropy, F.binary_cross_entropy_with_logits, F.mse_loss
TASKS = {  # model, data, loss, target
    "shallow": (lambda: mlp(depth=1), digits, CE, 0.2),
    "two layers, pixels in 0..1": (mlp, lambda: digits(1), CE, 0.2),
    "deep ReLU": (lambda: mlp(depth=12), digits, CE, 0.2),
    "deep tanh": (lambda: mlp(depth=10, act=nn.Tanh), digits, CE, 0.2),
    "residual, no norms": (
        lambda: nn.Sequential(nn.Linear(64, 64), *residual(lambda: mlp(64, 64, depth=1), 8), nn.Linear(64, 10)),
        digits, CE, 0.2),
    "residual, BatchNorm": (resnet, images, CE, 0.3),
    "convolutional": (
        lambda: nn.Sequential(conv(1, 16, nn.ReLU()), conv(16, 32, nn.ReLU(), nn.MaxPool2d(2)), conv(32, 32, nn.ReLU()), *pooled(32)),
        images, CE, 0.4),
    "convolutional, BatchNorm": (cnn, images, CE, 0.2),
    "LSTM": (lambda: recurrent(nn.LSTM), rows, CE, 0.4),
    "GRU language model": (gru_language_model, short_text, token_loss, 2.4),
    "transformer encoder": (encoder, rows, CE, 0.3),
    "tied decoder": (gpt, short_text, token_loss, 2.4),
    "rare positives": (lambda: mlp(64, 1), rare_eights, BCE, 0.03),
    "binary table": (lambda: mlp(30, 1, act=nn.GELU), cancer, BCE, 0.08),
    "unscaled regression": (lambda: mlp(10, 1), lambda: diabetes(raw_targets=True), MSE, 3100),
    "autoencoder": (lambda: nn.Sequential(mlp(64, 12, depth=1), mlp(12, 64, depth=1)), autoencoding, MSE, 0.2),
    "wide": (lambda: nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10)), digits, CE, 0.1),
    "sigmoid": (lambda: mlp(depth=3, act=nn.Sigmoid), digits, CE, 0.5),
    "LayerNorm and dropout": (lambda: mlp(depth=4, act=lambda: nn.Sequential(nn.LayerNorm(96), nn.SiLU(), nn.Dropout(0.1))), digits, CE, 0.2),
    "plain RNN": (lambda: recurrent(nn.RNN), rows, CE, 0.5),
}  # fmt: skip


def start(model, strategy, batches, loss_fn, sgd):
    if strategy == "lsuv package":
        import lsuv

        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):  # it rejects some models
            lsuv.lsuv_with_singlebatch(model, batches[0][0], device=torch.device("cpu"), verbose=False)
    elif strategy != "default":
        initialize(model, strategy, data=batches, loss_fn=loss_fn, adaptive=not sgd, verbose=False)
    model.train()


def run(task, strategy, seed, sgd=False, final=True):
    """The steps until the loss on the training set meets the target, and the least validation loss."""
    make, data, loss_fn, target = TASKS[task]
    torch.manual_seed(seed)
    model = make()
    x, y, vx, vy = data()
    order = torch.cat([torch.randperm(len(x)) for _ in range(LIMIT * 64 // len(x) + 1)]).split(64)[:LIMIT]
    batches = [(x[i], y[i]) for i in order]
    start(model, strategy, batches[: len(x) // 64], loss_fn, sgd)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, sgd, 0.9) if sgd else torch.optim.AdamW(parameters, 1e-3, fused=True)
    reached = None
    due = 1  # the step at which the training loss is next measured
    validation = []
    for step, (a, b) in enumerate(batches, 1):
        optimizer.zero_grad()
        loss_fn(model(a), b).backward()
        optimizer.step()
        with torch.no_grad():
            if reached is None and step >= due:
                due = step * MEASURE_GROWTH
                reached = step if loss_fn(model(x[:512]), y[:512]) <= target else None
            if final and step % VALIDATE_EVERY == 0:
                validation.append(float(loss_fn(model.eval()(vx), vy).nan_to_num(torch.inf)))
                model.train()
        if reached and not final:
            break
    return reached or LIMIT, min(validation, default=0), validation[-1] if final else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sgd", type=float, default=0.0, help="use SGD with momentum 0.9 at this rate, not AdamW")
    parser.add_argument("-k", default="")
    parser.add_argument("--only", nargs="*", default=[*RIVALS, "auto"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"| steps (least, last validation loss) | {' | '.join(args.only)} |\n{'|---' * (len(args.only) + 1)}|")
    steps = {strategy: [] for strategy in args.only}
    for task in filter(re.compile(args.k).search, TASKS):
        cells = []
        for strategy in args.only:
            runs = [run(task, strategy, seed, args.sgd) for seed in range(args.seeds)]
            count, least, last = (statistics.median(values) for values in zip(*runs))
            steps[strategy].append(count)
            cells.append(f"{count:g} ({least:.3g}, {last:.3g})")
        print(f"| {task} | {' | '.join(cells)} |", flush=True)
    means = [statistics.geometric_mean(counts) for counts in steps.values()]
    print(f"| geometric mean | {' | '.join(f'{mean:.1f}' for mean in means)} |")
