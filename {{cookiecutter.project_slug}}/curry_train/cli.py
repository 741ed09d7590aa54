"""The command line: Hydra, made to take values as people type them, and errors shown without a traceback."""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from curry_train.infra import sweep
from curry_train.infra.core.errors import UserError
from curry_train.infra.core.safe_files import new_folder
from curry_train.infra.findings import PreflightError

CONFIGS = f"{__package__}.configs"
TEXT = ("run_dir", "resume", "finetune", "task.path", "task.target", "wandb.project", "hydra.sweep.dir")
OPEN = ("model.", "optimizer.", "init.", "preflight.thresholds.")  # their keys are checked by what receives them


def literal(text: str) -> str:
    """Quoted for Hydra, with no interpolation."""
    text = re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", text)
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def to_override(argument: str, sweeping: bool = False) -> str:
    key, equals, value = argument.partition("=")
    if not equals or key.startswith("-"):
        return argument
    if key == "init":
        key = "init.strategy"
    if key in TEXT and value != "null" and not re.fullmatch(r"'.*'|\".*\"", value):
        several = sweeping and not Path(value).expanduser().exists()
        value = ",".join(map(literal, value.split(",") if several else [value]))
    elif key in ("task.drop", "task.categorical") and not re.search(r"['\"]", value):
        value = f"[{','.join(literal(name.strip()) for name in value.strip('[]').split(',') if name.strip())}]"
    return f"{'++' * key.startswith(OPEN)}{key}={value}"


def compose(*overrides: str) -> dict[str, Any]:
    """The training config with these command-line overrides, for tests and notebooks."""
    with hydra.initialize_config_module(CONFIGS, version_base="1.3"):
        return _plain(hydra.compose("train", [to_override(override) for override in overrides]))


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _show(failure: Exception) -> None:
    if isinstance(failure, PreflightError):
        failure.report.print()
    else:
        print(f"error: {failure}", file=sys.stderr)


@contextmanager
def clean_exit() -> Iterator[None]:
    try:
        yield
    except (UserError, PreflightError, OSError, OmegaConfBaseException) as failure:
        _show(failure)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def launch(command: Callable[[dict[str, Any]], Any], config_name: str) -> None:
    """Run `command` on the composed config; with -m, once for each job, and then rank them."""
    arguments = sys.argv[1:]
    sweeping = bool({"-m", "--multirun"} & set(arguments))
    if sweeping:
        given = [argument for argument in arguments if argument.startswith(("run_dir=", "hydra.sweep.dir="))]
        folder = Path(given[-1].partition("=")[2]).expanduser() if given else new_folder("sweep")
        arguments = ["-m", *(a for a in arguments if a not in (*given, "-m", "--multirun"))]
    sys.argv[1:] = [to_override(argument, sweeping) for argument in arguments]
    if sweeping:
        sys.argv.append(f"hydra.sweep.dir={literal(str(folder))}")

    def job(config: DictConfig) -> None:
        if HydraConfig.get().mode != RunMode.MULTIRUN:
            with clean_exit():
                command(_plain(config))
            return
        run_dir, overrides = HydraConfig.get().runtime.output_dir, list(HydraConfig.get().overrides.task)
        summary = None
        try:
            summary = command(_plain(config) | {"run_dir": run_dir})
        except (UserError, PreflightError) as failure:  # the other jobs go on
            _show(failure)
        sweep.record(Path(run_dir), overrides, summary)

    if sys.version_info >= (3, 14):  # argparse now checks help texts at once, and Hydra's are lazy
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    with clean_exit():
        if sweeping and any(folder.glob("*/config.yaml")) and "resume=latest" not in arguments:
            raise UserError(f"{folder} already holds a sweep; pass resume=latest, or another run_dir")
        hydra.main(f"pkg://{CONFIGS}", config_name, version_base="1.3")(job)()
        if sweeping and not sweep.summarize(folder):
            sys.exit(1)


def call(command: Callable[..., Any]) -> None:
    """Run a function on key=value arguments, each taken as plain text."""
    if not sys.argv[1:] or {"-h", "--help"} & set(sys.argv):
        print(inspect.getdoc(sys.modules[command.__module__]))
        sys.exit(0 if sys.argv[1:] else 2)
    pairs = (argument.lstrip("+").partition("=") for argument in sys.argv[1:])
    options = {key: re.sub(r"^(['\"])(.*)\1$", r"\2", value) for key, _, value in pairs}
    with clean_exit():
        try:
            inspect.signature(command).bind(**options)
        except TypeError as mismatch:
            raise UserError(f"{mismatch}; see --help") from None
        command(**options)
