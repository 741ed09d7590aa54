"""Each recipe's speed against a bare loop, and its length against Lightning: python benchmarks/recipes.py [NAME ...]

Both loops run the recipe's own task and model, validate equally often, and save. Ours also does what it always does:
clipping, skipping bad steps, metrics, logging, W&B and the progress bar.

The scripts in lightning_recipes/ have each recipe's features, a cosine schedule, the best and last checkpoints, and
resuming. They go without warm-up, clipping, a command line and an exact resume. What they import from a recipe, which
is its model and data, counts on both sides.
"""

import argparse
import ast
import itertools
import os
import runpy
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = map(str, (TESTS, TESTS / "casebook", TESTS / "recipes"))

import cpu_torchvision  # noqa: F401
import torch
from recipe_pages import NAMES, config_search, make_project, read_recipe
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import curry_train.tasks
from curry_train import train
from curry_train.build import build, parse
from curry_train.cli import compose
from curry_train.infra.distributed import World
from curry_train.infra.training.sampling import ByLength
from speed import quiet

LIGHTNING = Path(__file__).resolve().with_name("lightning_recipes")


def configured(recipe):
    return compose(*recipe.options, config_search(Path.cwd()), "preflight.enabled=false", "trainer.device=cpu")


def our_rate(recipe):
    """Steps a second over the whole of `fit`."""
    seconds = []
    fit = train.fit

    def timed_fit(*arguments):
        start = time.perf_counter()
        fit(*arguments)
        seconds.append(time.perf_counter() - start)

    with mock.patch.object(train, "fit", timed_fit):
        train.train(configured(recipe))
    return recipe.steps / seconds[0]


def bare_loader(dataset, collate, settings):
    size = settings.batch_size
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, size, collate_fn=collate)
    if settings.sampling == "length":
        lengths = torch.tensor([len(example[0]) for example in dataset])
        return DataLoader(dataset, batch_sampler=ByLength(lengths, size), collate_fn=collate)
    if settings.sampling == "balanced":
        labels = torch.tensor([label for _, label in dataset])
        sampler = WeightedRandomSampler(1 / labels.bincount()[labels], len(labels))
        return DataLoader(dataset, size, sampler=sampler, drop_last=True, collate_fn=collate)
    return DataLoader(dataset, size, shuffle=True, drop_last=True, collate_fn=collate)


def bare_updates(setup, steps):
    """For each phase: its loss, its parameters, torch's AdamW at the recipe's rates, and a schedule."""
    updates = []
    for phase in setup.task.phases(setup.model):
        groups = setup.blueprint.optimizer(phase).param_groups
        optimizer = torch.optim.AdamW([{key: group[key] for key in ("params", "lr", "betas")} for group in groups])
        parameters = [parameter for group in groups for parameter in group["params"]]
        updates.append((phase.step, parameters, optimizer, CosineAnnealingLR(optimizer, steps)))
    return updates


def bare_rate(recipe):
    """Steps a second of the loop that one would write by hand, from the same start."""
    setup = build(parse(configured(recipe)), World(torch.device("cpu")))
    setup.initialize(verbose=False)
    task = setup.task
    model = setup.model.train()
    settings = setup.config.trainer
    loader = bare_loader(setup.train.dataset, task.collate, settings)
    val_loader = DataLoader(setup.val.dataset, settings.batch_size, collate_fn=task.collate)
    updates = bare_updates(setup, recipe.steps)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(settings.ema)) if settings.ema else None
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    start = time.perf_counter()
    for step, batch in zip(range(1, recipe.steps + 1), batches):
        for compute_loss, parameters, optimizer, schedule in updates:
            optimizer.zero_grad()
            loss = compute_loss(model, batch)
            loss = sum(loss.values()) if isinstance(loss, dict) else loss
            loss.backward(inputs=parameters)
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            task.after_step(model, step)
        if average:
            average.update_parameters(model)
        if step % settings.validate_every == 0 or step == recipe.steps:
            bare_validation(task, average.module if average else model, val_loader, step)
            torch.save([(parameters, optimizer.state_dict()) for _, parameters, optimizer, _ in updates], "bare.pt")
    return recipe.steps / (time.perf_counter() - start)


@torch.no_grad()
def bare_validation(task, model, loader, step):
    model.eval()
    for batch in loader:
        task.validation_step(model, batch)
    task.after_validation(model, step, {})
    model.train()


def count_lines(text):
    """Without blank lines, comments and docstrings, which are all of one line here."""
    lines = [line.strip() for line in text.splitlines()]
    return len([line for line in lines if line and not line.startswith(("#", '"""'))])


def defined_names(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in node.names}
    if isinstance(node, ast.Assign):
        return {target.id for target in node.targets}
    return {node.name}


def imported_modules(node):
    if isinstance(node, ast.ImportFrom):
        return {f"from {node.module}"}
    return {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()


def lightning_lines(recipe):
    """As if the script held what it imports from the recipe, and all that this needs in turn."""
    script = (LIGHTNING / f"{recipe.name}.py").read_text()
    statements = ast.parse(script).body
    [borrowing] = [node for node in statements if f"from curry_train.tasks.{recipe.name}" in imported_modules(node)]
    own_modules = set().union(*map(imported_modules, statements))
    needed = defined_names(borrowing)
    count = count_lines(script) - count_lines(ast.get_source_segment(script, borrowing))
    for node in reversed(ast.parse(recipe.code).body):  # each uses only what is above it
        if defined_names(node) & needed and not imported_modules(node) & own_modules:
            needed |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            count += count_lines(ast.get_source_segment(recipe.code, node))
    return count


def table_row(recipe, rounds):
    with quiet():
        pairs = [(our_rate(recipe), bare_rate(recipe)) for _ in range(rounds)]
    ours, bare = (statistics.median(side) for side in zip(*pairs))
    ratio = statistics.median(our_side / bare_side for our_side, bare_side in pairs)
    lines = count_lines(recipe.code) + count_lines(recipe.config)
    return f"| {recipe.name} | {ours:.4g} | {bare:.4g} | {ratio:.2f} | {lines} | {lightning_lines(recipe)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--rounds", type=int, default=5, help="how often each pair of loops is timed")
    parser.add_argument("--lightning", action="store_true", help="only run the Lightning scripts, to see them work")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_project(Path(scratch))
        curry_train.tasks.__path__.insert(0, f"{scratch}/curry_train/tasks")
        if arguments.lightning:
            for name in arguments.names:
                runpy.run_path(str(LIGHTNING / f"{name}.py"))
            return
        print("| recipe | our steps/s | bare steps/s | median ratio | our lines | Lightning's lines |")
        print("|---|---|---|---|---|---|")
        for name in arguments.names:
            print(table_row(read_recipe(name), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
