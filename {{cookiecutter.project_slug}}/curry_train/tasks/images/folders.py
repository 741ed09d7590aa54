"""Finding the images in a folder, and their classes."""

import hashlib
import random
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from curry_train.infra.task import UserError
from curry_train.tasks.images.pixels import opened

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
HIDDEN = (".", "__MACOSX", "@eaDir")  # how the names start that systems leave in folders
HELD_OUT = ("val", "valid", "validation", "test")  # the first of these that exists validates
MOST_FILES = 5_000_000

SHAPES = {"triangle": 3, "square": 4, "circle": 24}  # the sample's classes, with their corners
DRAWINGS = 150  # of each shape


def split_folders(root: Path) -> dict[str, Path]:
    """The folders that hold class folders, by their role: "train", and "val" and "test" where they are given."""
    if not root.is_dir():
        raise UserError(f"there is no folder at {root}")
    # With images directly in it, train/ is a class, like bus/.
    nested = {folder.name.lower(): folder for folder in _subfolders(root) if _subfolders(folder)}
    if "train" not in nested:
        return {"train": root}

    folders = {"train": nested["train"]}
    held_out = [name for name in HELD_OUT if name in nested]
    if held_out:
        folders["val"] = nested[held_out[0]]
    if "test" in held_out[1:]:
        folders["test"] = nested["test"]
    return folders


def labelled_images(folder: Path) -> dict[Path, str]:
    """Each image in a class folder, with the name of its class."""
    classes = {}
    loose = []
    for path in images_in(folder):
        parts = path.relative_to(folder).parts
        if len(parts) > 1:
            classes[path] = unicodedata.normalize("NFC", parts[0])  # macOS may spell an accent in two parts
        else:
            loose.append(path)
    if not classes:
        raise UserError(f"{folder} has no class folder with images in it")
    if loose:
        print(f"left out: {len(loose):,} images in no class folder, such as {loose[0]}")
    for path in classes:
        with opened(path):  # meet a broken file now, not in the middle of training
            pass
    return classes


def images_in(path: Path) -> list[Path]:
    """The image at this path, or those at any depth under it."""
    files = list(islice(_files_in(path), MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise UserError(f"{path} is above the limit of {MOST_FILES:,} files")
    others = [file for file in files if file.suffix.lower() not in SUFFIXES]
    if others:
        print(f"left out: {len(others):,} files with no known image suffix, such as {others[0]}")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def first_copies(paths: list[Path]) -> np.ndarray:
    """For each file, the index of the first with the same bytes."""
    sizes = [path.stat().st_size for path in paths]
    files_of_size = Counter(sizes)
    first_with: dict[bytes | int, int] = {}
    firsts = []
    for index, (path, size) in enumerate(zip(paths, sizes)):
        # A file with a size of its own has no copy, and need not be read.
        content = size if files_of_size[size] == 1 else hashlib.sha256(path.read_bytes()).digest()
        firsts.append(first_with.setdefault(content, index))
    return np.array(firsts)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(HIDDEN))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for inner in _visible(path):
        yield from _files_in(inner)


def draw_shapes(root: Path) -> Path:
    """A sample data set, drawn once."""
    if root.exists():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=root.parent, prefix="."))  # so that nobody reads half a sample
    generator = random.Random(0)
    for name, corners in SHAPES.items():
        (draft / name).mkdir()
        for index in range(DRAWINGS):
            _draw_shape(corners, generator).save(draft / name / f"{index}.png")
    with suppress(OSError):  # another rank got there first
        draft.rename(root)
    return root


def _draw_shape(corners: int, generator: random.Random) -> Image.Image:
    dark = tuple(generator.randrange(0, 100) for _ in "RGB")
    light = tuple(generator.randrange(156, 256) for _ in "RGB")
    centre = (generator.uniform(20, 28), generator.uniform(20, 28))
    radius = generator.uniform(12, 18)
    rotation = generator.uniform(0, 360)
    image = Image.new("RGB", (48, 48), dark)
    ImageDraw.Draw(image).regular_polygon((*centre, radius), corners, rotation, fill=light)
    return image
