"""trainer.strategy=fsdp_large: the set-up for a model that no one device can hold. See docs/scale.md."""

import gc
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from curry_train.build import Setup, assemble, known_facts, make_validator, read_data, read_finetuned, starting_model
from curry_train.config import Config
from curry_train.infra.distributed import World
from curry_train.infra.findings import Report
from curry_train.infra.init import Plan
from curry_train.infra.preflight import all_checks
from curry_train.infra.task import Task
from curry_train.infra.training.placement import Placement
from curry_train.infra.training.settings import TrainerSettings
from curry_train.infra.training.source import Source
from curry_train.infra.training.spread import Spread
from curry_train.infra.training.validation import Validator

T = TypeVar("T")
HOST = torch.device("cpu")


@dataclass
class StandInSetup(Setup):
    """What rank 0 checks. Its model borrows each weight from the shards."""

    plan: Plan

    def initialize(self, verbose: bool = True) -> Plan:
        return self.plan  # it was carried out before the model was sharded

    def preflight(self) -> Report:
        print("the model is sharded, so of stage 2 only init_loss runs")
        return super().preflight()

    def chosen_checks(self) -> list[str]:
        """The rest of stage 2 trains the model, or changes it."""
        return [name for name, check in all_checks().items() if check.stage == 1 or name == "init_loss"]

    def state_holders(self) -> dict[str, Any]:
        return {"the task": self.task, **self.callbacks}  # the model's state was tried on the host


@dataclass
class LargeSetup(Setup):
    spread: Spread
    plan: Plan

    def on_main(self, use: Callable[[Setup], T]) -> T:
        def with_stand_in(model: nn.Module) -> T:
            parts: dict[str, Any] = vars(self) | {"model": model, "blueprint": replace(self.blueprint, model=model)}
            del parts["spread"]
            return use(StandInSetup(**parts))

        return self.spread.lend(with_stand_in)

    def validator(self) -> Validator:
        return _validator(self.spread, self.task, self.val, self.blueprint.placement)


def is_large(settings: TrainerSettings, world: World) -> bool:
    return settings.strategy == "fsdp_large" and world.size > 1


def build_large(config: Config, world: World, resumed: dict[str, Any] | None = None) -> LargeSetup:
    """Rank 0 builds and initializes the weights in host memory, just as for any other strategy, and hands them out."""
    finetuned = read_finetuned(config, resumed) if world.is_main else None
    facts = world.from_main(lambda: known_facts(config, resumed, finetuned))
    task, splits = read_data(config, world, facts, resumed)
    built: list[nn.Module] = []

    def start_on_the_host() -> tuple[Plan, dict[str, set[str]]]:
        model = starting_model(config, task, resumed, finetuned)[0]
        without_callbacks = config.model_copy(update={"callbacks": {}})
        matches: dict[str, set[str]] = {}
        setup = assemble(without_callbacks, replace(world, device=HOST), task, splits, model, resumed, matches)
        plan = setup.initialize()
        setup.require_storable_state()
        built.append(model)
        return plan, matches

    plan, matches = world.from_main(start_on_the_host)
    finetuned = None
    spread = Spread(built.pop() if built else None, config.trainer, world)
    gc.collect()  # the whole weights, before anything else needs the memory

    setup = assemble(config, world, task, splits, spread.model, resumed, matches)
    setup.blueprint.parallel = spread.parallel
    return LargeSetup(**vars(setup), spread=spread, plan=plan)


def score_large(
    load: Callable[[torch.device], nn.Module], task: Task, source: Source, settings: TrainerSettings
) -> dict[str, float]:
    """The metrics of a split, by the model that `load` puts on a device."""
    world = source.reading.world
    built: list[nn.Module] = []
    world.from_main(lambda: built.append(load(HOST)))
    spread = Spread(built.pop() if built else None, settings, world)
    validator = _validator(spread, task, source, Placement(world.device, settings.precision))
    with closing(source):
        return validator.validate(spread.model, source.one_pass(), world, spread.parallel.call, source.first_batch)


def _validator(spread: Spread, task: Task, source: Source, placement: Placement) -> Validator:
    example_axis = spread.lend(lambda model: make_validator(task, model, source, placement).example_axis)
    return Validator(task, placement, source.reading.seed, example_axis)
