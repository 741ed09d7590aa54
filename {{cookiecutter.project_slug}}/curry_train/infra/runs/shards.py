"""The sharded tensors of a checkpoint, which each rank writes and reads for itself with torch.distributed.checkpoint.

They go in a folder beside the checkpoint's file. That file holds a reference in the place of each, and is written
last, so a checkpoint is still whole or absent.
"""

import pickle
import re
import secrets
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UserError
from ..core.world import World
from .storable import map_parts

REFERENCE = "shards.key"  # marks a dict that stands for a tensor in the folder
FOLDER = re.compile(r"shards-[0-9a-f]{16}")
BLOCK_BYTES = 2**22

# torch keeps the folder's index as a pickle, which could call anything. A real one names only these, and dtypes.
INDEX_GLOBALS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


def write(state: dict[str, Any], parent: Path, world: World) -> dict[str, Any]:
    """The state with its sharded tensors written out, if it has any. Every rank must call this."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> Any:
        if not hasattr(value, "device_mesh"):
            return map_parts(set_aside, value)
        key = str(len(tensors))
        tensors[key] = value
        return {REFERENCE: key, "shape": list(value.shape), "dtype": value.dtype}

    references = set_aside(state)
    if not tensors:
        return state

    import torch.distributed.checkpoint as dcp  # here, since it is slow to import

    folder = parent / world.from_main(lambda: f"shards-{secrets.token_hex(8)}")
    try:
        dcp.save(tensors, checkpoint_id=folder, process_group=world.cpu_group)
    except dcp.CheckpointException as failure:
        if world.is_main:
            shutil.rmtree(folder, ignore_errors=True)
        cause, _ = next(iter(failure.failures.values()))
        raise UserError(f"could not write {folder} ({cause}); earlier checkpoints are whole") from failure

    names = world.from_main(lambda: sorted(path.name for path in folder.iterdir()))
    own = {name: _checksum(folder / name) for name in names[world.rank :: world.size]}
    checksums = {name: value for part in world.gather(own) for name, value in part.items()}
    return references | {"shards": {"folder": str(folder), "checksums": checksums}}


def placed_in(parent: Path, state: dict[str, Any]) -> dict[str, Any]:
    """The state as a checkpoint in `parent` stores it: with its shards there too, named so that the run can move."""
    if "shards" not in state:
        return state
    folder = Path(state["shards"]["folder"])
    if folder.parent.resolve() != parent.resolve():
        shutil.copytree(folder, parent / folder.name, dirs_exist_ok=True)
    return state | {"shards": state["shards"] | {"folder": folder.name}}


def found_in(parent: Path, state: dict[str, Any]) -> dict[str, Any]:
    """The reverse, for a checkpoint that has been read. It raises if a shard is missing or damaged."""
    if "shards" not in state:
        return state
    name = state["shards"]["folder"]
    if not FOLDER.fullmatch(name):
        raise ValueError(f"{name!r} is no folder of shards")
    for file, known in state["shards"]["checksums"].items():
        if _checksum(parent / name / Path(file).name) != known:
            raise ValueError(f"the checksum of {name}/{file} is wrong")
    return state | {"shards": state["shards"] | {"folder": str(parent / name)}}


def remove_unused(parent: Path) -> None:
    """Those of pruned and replaced checkpoints, and of saves that never finished."""
    unused = {path.name for path in parent.iterdir() if FOLDER.fullmatch(path.name)}
    if not unused:
        return
    for path in parent.iterdir():
        try:
            unused.discard(torch.load(path, "cpu", weights_only=True, mmap=True)["shards"]["folder"])
        except OSError:
            if path.is_file():  # it may be a checkpoint that reads again in a moment
                return
        except Exception:  # it is no sharded checkpoint
            continue
    for name in unused:
        shutil.rmtree(parent / name, ignore_errors=True)


def with_weights(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of either kind, with its weights and their average whole and on the host."""
    if "shards" not in state:
        return state
    return state | {key: _read(state, key) for key in ("model", "average")}


def read_weights(state: dict[str, Any], weights: dict[str, Any], built: dict[str, Any]) -> dict[str, Any]:
    """Some of a checkpoint's weights, read straight into a model's tensors so that the host holds only one copy."""
    tensors: dict[str, Tensor] = {}
    for name, value in weights.items():
        if _is_reference(value):
            fits = name in built and list(built[name].shape) == value["shape"]  # if not, loading them says so
            room = built[name] if fits else _empty(value["shape"], value["dtype"], None)
            weights[name] = tensors.setdefault(value[REFERENCE], room)  # tied weights may share a reference
    if tensors:
        _read_into(tensors, Path(state["shards"]["folder"]))
    return weights


def with_training_state(state: dict[str, Any], mesh: Any) -> dict[str, Any]:
    """With the optimizers' state and the average: whole or, given a mesh, only this rank's shards of them."""
    if "shards" not in state:
        return state
    return state | {key: _read(state, key, mesh) for key in ("optimizer", "later_phases", "average")}


def _read(state: dict[str, Any], key: str, mesh: Any = None) -> Any:
    tensors: dict[str, Tensor] = {}

    def allocate(value: Any) -> Any:
        if not _is_reference(value):
            return map_parts(allocate, value)
        tensors[value[REFERENCE]] = _empty(value["shape"], value["dtype"], mesh)
        return tensors[value[REFERENCE]]

    filled = allocate(state[key])
    if tensors:
        _read_into(tensors, Path(state["shards"]["folder"]))
    return filled


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and REFERENCE in value


def _empty(shape: list[int], dtype: torch.dtype, mesh: Any) -> Tensor:
    if mesh is None:
        return torch.empty(shape, dtype=dtype)
    from torch.distributed.tensor import Shard, empty

    return empty(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])


def _read_into(tensors: dict[str, Tensor], folder: Path) -> None:
    """What `dcp.load` does, but with an index that runs no code, and without waiting for the other ranks."""
    import torch.distributed.checkpoint as dcp

    with (folder / ".metadata").open("rb") as file:
        index = _IndexUnpickler(file).load()
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(index, True)
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner(tensors, index, True)
    reader.read_data(planner.create_local_plan(), planner).wait()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if module.partition(".")[0] == "pathlib":  # where it was written, which nothing needs
            return lambda *_: None
        if name not in INDEX_GLOBALS.get(module, ()):
            raise UserError(f"the index of the checkpoint's shards would call {module}.{name}, so it is not read")
        return super().find_class(module, name)


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return total
