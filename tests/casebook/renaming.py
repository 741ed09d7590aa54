"""Give a set-up other names, and change nothing else about it.

The new names replace the old ones in the modules, classes and batches themselves, so the product finds only those.
The case's own code still reaches everything by the old names. What torch defines keeps torch's names: a `Linear`
is a `Linear`, with a `weight`, whoever uses it. The keys of a `ModuleDict` stay too, and batch keys are renamed
only in data that is stored in lists.
"""

import contextlib
import dataclasses
import sys
import zlib

from torch import nn
from torch.utils.data import DataLoader

PRODUCT = "curry_train."
NAMED_BY_THEIR_USER = (nn.Module, nn.Sequential, nn.ModuleList)


def meaningless(name):
    return f"n{zlib.crc32(name.encode()):08x}"


@contextlib.contextmanager
def renamed(setup, rename=meaningless):
    """The set-up, with `rename` applied to every name that its author chose. This uses up the original."""
    with contextlib.ExitStack() as undo:  # other set-ups share the classes
        for kind in user_classes(setup):
            undo.callback(_name_class, kind, kind.__name__, kind.__qualname__)
            _name_class(kind, rename(kind.__name__), rename(kind.__name__))

        pretrained = setup.pretrained
        if isinstance(pretrained, list):
            pretrained = [".".join(map(rename, path.split("."))) for path in pretrained]
        for module in user_modules(setup):
            _rename_parts(module, rename)

        # A user's optimizer is often one of torch's, subclassed under another name.
        kind = type(setup.optimizer)
        if _is_torchs(kind):
            setup.optimizer.__class__ = type(rename(kind.__name__), (kind,), {})

        yield dataclasses.replace(setup, step=_rename_batches(setup, rename), pretrained=pretrained)


def user_modules(setup):
    """The modules whose author named their parts."""
    modules = list(setup.model.modules())
    if isinstance(setup.loss_fn, nn.Module):
        modules += setup.loss_fn.modules()
    return [module for module in modules if _torch_base(type(module)) in NAMED_BY_THEIR_USER]


def user_classes(setup):
    """The classes of everything in the set-up, with their bases, but for torch's and Python's."""
    objects = [*setup.model.modules(), setup.loss_fn, setup.optimizer, setup.scheduler]
    for data in (setup.train_data, setup.val_data):
        objects.append(data)
        if isinstance(data, DataLoader):
            objects += [data.dataset, data.sampler, data.batch_sampler]
    kinds = {kind for thing in objects for kind in type(thing).__mro__}
    return [kind for kind in kinds if not _is_torchs(kind) and _package(kind) not in sys.stdlib_module_names]


def chosen_names(module):
    """The names of a module's children, parameters, buffers and plain attributes. Indices are not names."""
    names = [*module._modules, *module._parameters, *module._buffers]
    for name in vars(module):
        if name != "training" and not name.startswith("_") and not hasattr(type(module), name):
            names.append(name)
    return [name for name in names if not name.isdigit()]


def _package(kind):
    return kind.__module__.partition(".")[0]


def _is_torchs(kind):
    return _package(kind) == "torch"


def _torch_base(kind):
    return next(base for base in kind.__mro__ if _is_torchs(base))


def _name_class(kind, name, qualified_name):
    kind.__name__ = name
    kind.__qualname__ = qualified_name


def _rename_parts(module, rename):
    new = {name: rename(name) for name in chosen_names(module) if rename(name) != name}
    if not new:
        return
    if set(new.values()) & set(chosen_names(module)):
        raise ValueError(f"one of the new names is taken: {new}")
    for table in (module._modules, module._parameters, module._buffers, vars(module)):
        entries = list(table.items())
        table.clear()
        table.update((new.get(name, name), value) for name, value in entries)
    module._non_persistent_buffers_set = {new.get(name, name) for name in module._non_persistent_buffers_set}
    module.__class__ = _with_old_names(type(module), new)


def _with_old_names(kind, new):
    """A subclass on which the old names work, for every caller but the product."""

    def resolve(name):
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return name if caller.startswith(PRODUCT) else new.get(name, name)

    def __getattr__(self, name):
        name = resolve(name)
        return vars(self)[name] if name in vars(self) else kind.__getattr__(self, name)

    def __setattr__(self, name, value):
        kind.__setattr__(self, resolve(name), value)

    return type(kind.__name__, (kind,), {"__getattr__": __getattr__, "__setattr__": __setattr__})


def _rename_batches(setup, rename):
    """Rename the keys in the stored examples, and return a step that gives the case's own step its keys back."""
    old = {}

    def record(key):
        old[rename(key)] = key
        return rename(key)

    for data in (setup.train_data, setup.val_data):
        stored = data.dataset if isinstance(data, DataLoader) else data
        if isinstance(stored, list):
            stored[:] = _with_keys(stored, record)
    if not old:
        return setup.step

    own_step = setup.step

    def step(model, batch):
        return own_step(model, _with_keys(batch, old.__getitem__))

    return step


def _with_keys(value, rename):
    if isinstance(value, dict):
        return {rename(key): _with_keys(part, rename) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_keys(part, rename) for part in value]
    return value
