"""The command line: Hydra, made to take values as people type them, and errors shown without a traceback."""

import argparse
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from curry_train.infra.core.console import escape_unprintable
from curry_train.infra.findings import PreflightError
from curry_train.infra.runs.environment import stand_ins
from curry_train.infra.runs.locating import latest_sweep, new_folder
from curry_train.infra.runs.sweeps import record_job, summarize
from curry_train.infra.task import UserError, unknown

Command = Callable[[dict[str, Any]], Any]

CONFIGS = f"{__package__}.configs"
HYDRA_VERSION = "1.3"
INTERRUPTED = 130  # the shell's exit code for Ctrl-C
EXPLAINED_FAILURES = (UserError, PreflightError, OSError, OmegaConfBaseException)  # their messages need no traceback

# Values that are taken as typed, whatever commas, brackets or dollar signs they hold.
TEXT_KEYS = ("run_dir", "resume", "finetune", "task.path", "task.target", "task.group", "wandb.project")
TEXT_LIST_KEYS = ("task.drop", "task.categorical")
# Hydra lets any key under these through, and what receives it says "did you mean".
OPEN_SECTIONS = (
    "task.",
    "model.",
    "optimizer.",
    "scheduler.",
    "phases.",
    "callbacks.",
    "init.",
    "preflight.",
    "trainer.",
)
SWEEP_FLAGS = ("-m", "--multirun")
SHOWING_FLAGS = ("-c", "--cfg", "-i", "--info", "-h", "--help", "--hydra-help")


def compose(*overrides: str) -> dict[str, Any]:
    """The training config with these command-line overrides, for tests and notebooks."""
    with hydra.initialize_config_module(CONFIGS, version_base=HYDRA_VERSION):
        return _resolved(hydra.compose("train", to_overrides(overrides)))


def launch(command: Command, config_name: str) -> None:
    """Run `command` on the composed config; with -m, once for each job, and then rank them."""
    arguments = sys.argv[1:]
    is_sweep = any(flag in arguments for flag in SWEEP_FLAGS)
    overrides = [argument for argument in arguments if _is_override(argument)]
    flags = [argument for argument in arguments if not _is_override(argument)]
    only_shows = any(flag.partition("=")[0] in SHOWING_FLAGS for flag in flags)

    def job(config: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return _run_sweep_job(command, config)
        with clean_exit():
            command(_resolved(config))
        return None

    if sys.version_info >= (3, 14):  # argparse checks help texts at once, and Hydra's are lazy
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    with clean_exit():
        folder = _take_sweep_folder(overrides) if is_sweep and not only_shows else None
        overrides = to_overrides(overrides, is_sweep)
        if is_sweep and only_shows:  # Hydra refuses to show a sweep, so it is shown the first job
            overrides = [choice for override in overrides for choice in _first_choice(override)]
            flags = [flag for flag in flags if flag not in SWEEP_FLAGS]
        if folder:
            overrides.append(f"hydra.sweep.dir={literal(str(folder))}")
        sys.argv[1:] = [*overrides, *flags]  # Hydra needs the overrides in one piece
        hydra.main(f"pkg://{CONFIGS}", config_name, version_base=HYDRA_VERSION)(job)()
        if folder and not summarize(folder):
            sys.exit(1)


def call(command: Callable[..., Any]) -> None:
    """Run a function on key=value arguments. Each is plain text, but for true and false."""
    arguments = sys.argv[1:]
    if not arguments or "-h" in arguments or "--help" in arguments:
        print(inspect.getdoc(sys.modules[command.__module__]))
        sys.exit(0 if arguments else 2)
    with clean_exit():
        signature = inspect.signature(command)
        options: dict[str, Any] = {"trusted": []}
        for argument in arguments:
            key, _, value = argument.lstrip("+").partition("=")
            value = value[1:-1] if _is_quoted(value) else value
            if key in ("task._target_", "model._target_"):  # the user vouches for what the run calls
                options["trusted"].append(value)
            elif key not in signature.parameters or key == "trusted":
                raise unknown("option", key, signature.parameters.keys() - {"trusted"})
            elif signature.parameters[key].annotation is bool:
                options[key] = _flag(key, value)
            else:
                options[key] = value
        try:
            signature.bind(**options)
        except TypeError as mismatch:
            raise UserError(f"{mismatch}; see --help") from None
        command(**options)


@contextmanager
def clean_exit() -> Iterator[None]:
    escape_unprintable()
    try:
        yield
    except EXPLAINED_FAILURES as failure:
        _show(failure)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def to_overrides(arguments: Sequence[str], is_sweep: bool = False) -> list[str]:
    """Arguments as the user typed them, in Hydra's grammar."""
    keys = [argument.partition("=")[0].lstrip("+") for argument in arguments]
    if "trainer.max_steps" in keys and "trainer.max_epochs" not in keys:
        arguments = [*arguments, "trainer.max_epochs=null"]  # or a config's epochs would overrule what was just typed
    return [_to_override(argument, is_sweep) for argument in arguments]


def _to_override(argument: str, is_sweep: bool) -> str:
    key, equals, value = argument.partition("=")
    if not equals:
        return argument
    if key == "init":
        key = "init.strategy"
    if key in TEXT_KEYS and value != "null" and not _is_quoted(value):
        is_several = is_sweep and not Path(value).expanduser().exists()
        value = ",".join(map(literal, value.split(",") if is_several else [value]))
    elif key in TEXT_LIST_KEYS and not re.search(r"['\"]", value):
        names = [name.strip() for name in value.strip("[]").split(",")]
        value = f"[{','.join(literal(name) for name in names if name)}]"
    prefix = "++" if key.startswith(OPEN_SECTIONS) else ""
    return f"{prefix}{key}={value}"


def literal(text: str) -> str:
    """Quoted for Hydra, with no interpolation. Backslashes are doubled only where they would escape something."""
    text = re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", text)
    text = re.sub(r"(\\*)'", r"\1\1\\'", text)
    text = re.sub(r"(\\+)$", r"\1\1", text)
    return f"'{text}'"


def _is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def _first_choice(override: str) -> list[str]:
    """As the first job of a sweep has it. An interval has no first value, and is left out."""
    parsed = OverridesParser.create().parse_override(override)
    if parsed.is_interval_sweep():
        return []
    if parsed.is_discrete_sweep():
        return [f"{parsed.get_key_element()}={next(parsed.sweep_string_iterator())}"]
    return [override]


def _is_quoted(value: str) -> bool:
    return re.fullmatch(r"'.*'|\".*\"", value) is not None


def _flag(key: str, value: str) -> bool:
    if value.lower() not in ("true", "false"):
        raise UserError(f"{key} must be true or false, not {value!r}")
    return value.lower() == "true"


def _resolved(config: DictConfig) -> Any:
    """Plain values, with a note of those that came from the environment."""
    resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    resolved["environment"] = stand_ins(OmegaConf.to_container(config), resolved)
    return resolved


def _show(failure: Exception) -> None:
    if isinstance(failure, PreflightError):
        failure.report.print()
    elif isinstance(failure, EXPLAINED_FAILURES):
        print(f"error: {failure}", file=sys.stderr)
    else:
        traceback.print_exception(failure)


def _take_sweep_folder(overrides: list[str]) -> Path:
    """With -m, `run_dir` is the folder of the whole sweep, so it is taken out of the jobs' overrides."""
    folder = None
    for override in list(overrides):
        key, _, value = override.partition("=")
        if key in ("run_dir", "hydra.sweep.dir"):
            folder = Path(value).expanduser()
            overrides.remove(override)
    resumes = "resume=latest" in overrides
    if folder is None:
        folder = latest_sweep() if resumes else new_folder("sweep")
    if any(folder.glob("*/config.yaml")) and not resumes:
        raise UserError(f"{folder} already holds a sweep; pass resume=latest, or another run_dir")
    return folder


def _run_sweep_job(command: Command, config: DictConfig) -> float:
    """Returns the number that a sweeper such as Optuna's optimizes. A job that fails gets the worst, and the rest go on."""
    hydra_config = HydraConfig.get()
    run_dir = hydra_config.runtime.output_dir
    summary = None
    try:
        summary = command(_resolved(config) | {"run_dir": run_dir}) or {}
    except Exception as failure:
        _show(failure)
    record_job(Path(run_dir), list(hydra_config.overrides.task), summary)

    score = (summary or {}).get("score", math.inf)  # lower is better
    maximizes = "maximize" in str(hydra_config.sweeper.get("direction"))
    return -score if maximizes else score
