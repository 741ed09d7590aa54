"""Which operations run on Apple's GPUs, from the table of kernels that torch is built from and ships with."""

import functools
from importlib.resources import files

import yaml

TABLE = files("torchgen") / "packaged/ATen/native/native_functions.yaml"


@functools.cache
def _entries():
    entries = yaml.load(TABLE.read_text("utf-8"), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}


@functools.cache
def runs_on_mps(name):
    """`name` is an operation with its overload, such as "add.Tensor"."""
    entry = _entries()[name]
    backends = {backend.strip() for key in entry.get("dispatch", {}) for backend in key.split(",")}
    if "MPS" in backends or any(backend.startswith("Composite") for backend in backends):
        return True
    if "structured_delegate" in entry:
        return runs_on_mps(entry["structured_delegate"])
    return not backends  # with no kernel of its own, it is made of other operations
