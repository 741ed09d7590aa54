"""A checkpoint names the code that rebuilds its task and model, and it may come from anyone.

So what it names is called only if it is a task or a model of the user's own, or the user has named it too.
"""

import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..core.errors import UserError
from ..core.targets import locate

PACKAGE = __name__.partition(".")[0]
RUN_DOWNLOADED_CODE = ("trust_remote_code", "weights_only", "pickle_module")  # options of transformers and torch


def require_trusted(
    section: str, options: dict[str, Any], kind: type, run_folder: Path, in_configs: Collection[str]
) -> None:
    """`kind` is the class that the section must build, and `in_configs` the targets that the project's configs name."""
    name = str(options.get("_target_"))
    is_known = name in in_configs or _is_own(section, name, kind, run_folder)
    risky = [key for key in RUN_DOWNLOADED_CODE if key in options]
    if is_known and not risky:
        return
    what = f"passes {risky[0]} to {name}" if is_known else f"calls {name}, which is no {section} of this project's own"
    raise UserError(f"to build its {section}, this run {what}. If you trust it, add {section}._target_={name}")


def _is_own(section: str, name: str, kind: type, run_folder: Path) -> bool:
    if not _is_own_module(name, run_folder):  # before anything is imported, since that runs code too
        return False
    target = locate(section, name)
    if inspect.isclass(target):
        return issubclass(target, kind) and _is_own_module(target.__module__, run_folder)
    if not inspect.isroutine(target) or not _is_own_module(getattr(target, "__module__", None) or "sys", run_folder):
        return False  # such as curry_train.train.sys.exit
    # The template's functions all say what they return. One that does not is the user's, and may build a model.
    returned = inspect.signature(target, eval_str=True).return_annotation
    return returned is inspect.Signature.empty or (inspect.isclass(returned) and issubclass(returned, kind))


def _is_own_module(dotted_name: str, run_folder: Path) -> bool:
    """Whether it lies in this project, or in other code that the user has put on the path but not installed."""
    top, *rest = dotted_name.split(".")
    if top == "__main__":  # a notebook or a script
        return True
    if not top.isidentifier() or top in sys.stdlib_module_names:
        return False
    spec = importlib.util.find_spec(top)
    if spec is None:
        return False
    places = [Path(place).resolve() for place in spec.submodule_search_locations or [spec.origin or ""]]
    run_folder = run_folder.resolve()
    came_with_the_run = any(place.joinpath(*rest).is_relative_to(run_folder) for place in places)
    if came_with_the_run and not Path.cwd().is_relative_to(run_folder):
        return False
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    is_installed = any(place.is_relative_to(Path(library).resolve()) for place in places for library in libraries)
    return top == PACKAGE or not is_installed
