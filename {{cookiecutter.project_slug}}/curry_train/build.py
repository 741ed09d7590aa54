"""From a config to a task, its data and an initialized model."""

import logging
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from hydra.utils import get_object
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Subset

from curry_train import checks  # noqa: F401  (importing them registers them)
from curry_train.config import Config
from curry_train.infra import checkpoint
from curry_train.infra.core.errors import UserError
from curry_train.infra.core.seeding import seed_all
from curry_train.infra.core.world import World
from curry_train.infra.data import Reader, loader
from curry_train.infra.engine import Engine, schedule
from curry_train.infra.findings import Report
from curry_train.infra.init import Plan, initialize, load_weights
from curry_train.infra.options import construct
from curry_train.infra.preflight import preflight
from curry_train.infra.probe.sandbox import sandbox
from curry_train.infra.task import Task, validate

logging.getLogger("hydra.utils").disabled = True  # it would log the import errors that `instantiate` reports


def instantiate(section: str, options: dict[str, Any], /, **offered: Any) -> Any:
    """Call a section's `_target_` with its other keys."""
    options = dict(options)
    try:
        target = get_object(name := options.pop("_target_", ""))
    except (ImportError, ValueError) as failure:
        raise UserError(f"{section}._target_ {name!r} cannot be imported: {failure.__cause__ or failure}") from failure
    return construct(target, section, options, **offered)


def make_task(options: dict[str, Any], facts: dict[str, Any], seed: int) -> Task:
    seed_all(seed)  # in case its constructor splits the data
    task = instantiate("task", options)
    if not isinstance(task, Task):
        raise UserError(f"{type(task).__name__} must be a subclass of Task")
    task.facts = dict(facts)
    return task


def restore(state: dict[str, Any], device: torch.device) -> tuple[Task, nn.Module]:
    """A checkpoint's task and trained model, without reading any data."""
    task = make_task(state["config"]["task"], state["facts"], state["config"]["seed"])
    model = instantiate("model", state["config"]["model"], **task.facts.get("sizes", {}))
    model.load_state_dict(state["model"])
    return task, model.to(device).eval()


def _is_dataset(part: Any) -> bool:
    unzipped = isinstance(part, tuple) and len(part) == 2  # (inputs, labels)
    return hasattr(part, "__getitem__") and isinstance(part, Sized) and len(part) > 0 and not unzipped


def read_data(task: Task, seed: int) -> tuple[Any, Any]:
    """The same splits whenever a run reads them. Other data or another seed would put training rows in validation."""
    seed_all(seed)
    before, datasets = task.facts.get("fingerprint"), task.read()
    pair = datasets if isinstance(datasets, tuple | list) and len(datasets) == 2 else [None]
    if not all(map(_is_dataset, pair)):
        raise UserError("`read` must return two data sets with a length above 0; not loaders or streams")
    for key, value in task.facts.items():
        if not checkpoint.can_hold(value):
            raise UserError(f"facts[{key!r}] cannot go in a checkpoint; use Python's own types or tensors, not NumPy's")
    if before is not None and before != task.facts["fingerprint"]:
        raise UserError("the data at task.path has changed since this run was trained; use finetune= for new data")
    return datasets


@dataclass
class Setup:
    config: Config
    world: World
    task: Task
    model: nn.Module
    train: Reader
    val: Reader
    resumed: bool

    @property
    def part_size(self) -> int:
        """The examples in one forward pass."""
        return -(-self.config.trainer.batch_size // (self.config.trainer.accumulate * self.world.size))

    def loader(self, data: Reader) -> DataLoader[Any]:
        return loader(data.dataset, self.part_size, self.task.collate, self.config.seed if data is self.train else None)

    def optimizer(self) -> Optimizer:
        trainable = [p for p in self.model.parameters() if p.requires_grad] or list(self.model.parameters())
        matrices = [p for p in trainable if nn.parameter.is_lazy(p) or p.ndim > 1]
        others = [p for p in trainable if not nn.parameter.is_lazy(p) and p.ndim < 2]
        groups = [group for group in ({"params": matrices}, {"params": others, "weight_decay": 0.0}) if group["params"]]
        try:
            return instantiate("optimizer", self.config.optimizer, params=groups, fused=True)
        except UserError:
            raise
        except (TypeError, ValueError) as failure:  # its own checks do not name the key
            given = " ".join(f"optimizer.{key}={value}" for key, value in self.config.optimizer.items())
            raise UserError(f"{failure}, given {given}") from failure

    def initialize(self, verbose: bool = True) -> Plan:
        if self.resumed:
            return Plan([])
        given: dict[str, Any] = {
            "data": self.loader(self.train),
            "step": self.task.step,
            "pretrained": self.config.pretrained,
        }
        given["adaptive"] = not self.config.optimizer["_target_"].endswith("SGD")
        return construct(initialize, "init", self.config.init, model=self.model, verbose=verbose, **given)

    def preflight(self) -> Report:
        options, optimizer = self.config.preflight, self.optimizer()
        return preflight(
            self.model,
            self.loader(self.train),
            step=self.task.step,
            optimizer=optimizer,
            scheduler=schedule(optimizer, self.config.trainer),
            val_data=self.loader(self.val),
            pretrained=self.config.pretrained,
            resumed=self.resumed,
            ignore=options.ignore,
            thresholds=options.thresholds,
            raise_on_error=False,
            verbose=False,
        )

    def try_validation(self) -> None:
        """Meet a fault in the validation or its metrics now, rather than after the first stretch of training."""
        options, world, count = self.config.trainer, World(self.world.device), len(self.val.dataset)
        last_batches = range(max(0, ((count - 1) // self.part_size - 1) * self.part_size), count)
        sample = Reader(Subset(self.val.dataset, last_batches), self.task.collate, self.config.seed, 0)
        with sandbox(self.model, self.task.step, self.val.dataset):
            try:
                options.score(validate(self.task, self.model, sample, self.part_size, world))
            except Exception:  # a metric may need the whole split
                options.score(validate(self.task, self.model, self.val, self.part_size, world))

    def engine(self) -> Engine:
        return Engine(self.task, self.model, self.optimizer, self.config.trainer, self.world, self.config.seed)


def build(config: Config, world: World, resumed: dict[str, Any] | None = None) -> Setup:
    earlier = checkpoint.read(config.finetune) if config.finetune and not resumed else {}
    # Fine-tuning keeps the earlier preprocessing, and the earlier labels unless some layer starts anew.
    dropped = ("fingerprint", *(["target"] if config.fresh else []))
    facts = resumed["facts"] if resumed else {k: v for k, v in earlier.get("facts", {}).items() if k not in dropped}
    task = make_task(config.task, facts, config.seed)
    datasets = read_data(task, config.seed)
    train, val = (Reader(part, task.collate, config.seed, config.trainer.workers) for part in datasets)
    seed_all(config.seed)
    model = instantiate("model", config.model, **task.facts.get("sizes", {}))
    if resumed:
        model.load_state_dict(resumed["model"])
    elif earlier:
        print(f"loaded {len(load_weights(model, earlier, config.fresh))} tensors from {config.finetune}")
    return Setup(config, world, task, model.to(world.device), train, val, bool(resumed))


def parse(raw: dict[str, Any]) -> Config:
    """Check every key and value, and make the data's path absolute, so that the run folder is enough later."""
    if "_target_" not in raw["task"] or "model" not in raw:
        raise UserError("a task's config needs `# @package _global_` as its first line, then `task:` and `model:`")
    if isinstance(path := raw["task"].get("path"), str):
        raw["task"]["path"] = str(Path(path).expanduser().absolute())
    if not 0 <= (config := construct(Config, "", raw)).seed < 2**63:
        raise UserError(f"seed must be 0 or more, not {config.seed}")
    return config
