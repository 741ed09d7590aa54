"""Images in one folder for each class: task=images task.path=FOLDER"""

import hashlib
import random
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torch.utils.data import Dataset

from curry_train.infra.findings import Findings, check, error, warning
from curry_train.infra.probe import Probe
from curry_train.infra.run import RUNS
from curry_train.infra.task import Task, UserError, device_of, split
from curry_train.tasks.spreadsheet import to_csv

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
HELD_OUT = ("val", "valid", "validation", "test")
MOST_IMAGES = 5_000_000


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs))
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.branch(x))


class ResNet(nn.Module):
    def __init__(self, outputs: int, width: int = 24) -> None:
        super().__init__()
        self.stem = nn.Sequential(convolution(3, width, 3, 2), nn.ReLU())
        self.blocks = nn.Sequential(Block(width, width), Block(width, 2 * width), Block(2 * width, 4 * width))
        self.head = nn.Linear(4 * width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as failure:
        raise UserError(f"the image {path} is broken ({failure}); replace or remove it") from None


def load(path: Path, size: int, augment: bool = False, flip: bool = False) -> Tensor:
    """Upright, in RGB over white, cropped to a square and scaled to about unit variance."""
    with opened(path) as image:
        image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes many times faster at a lower scale
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode == "F" and np.asarray(image).max() <= 1:  # which it would make black
            image = image.point(lambda value: value * 255)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    zoom, across, down, mirror = torch.rand(4).tolist() if augment else (0.0, 0.5, 0.5, 1.0)
    side = min(image.size) * (1 - 0.2 * zoom)
    left, top = across * (image.width - side), down * (image.height - side)
    image = image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 64 - 2
    return pixels.flip(2) if flip and mirror < 0.5 else pixels


@dataclass
class Files(Dataset[tuple[Tensor, int]]):
    paths: list[Path]
    labels: list[int]
    size: int
    augment: bool = False
    flip: bool = False
    leaked: tuple[Path, ...] = ()  # those that are also in training

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return load(self.paths[index], self.size, self.augment, self.flip), self.labels[index]


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))


def files_in(path: Path) -> list[Path]:
    return [file for inner in visible(path) for file in files_in(inner)] if path.is_dir() else [path]


def images_among(files: list[Path]) -> list[Path]:
    if others := [file for file in files if file.suffix.lower() not in SUFFIXES]:
        print(f"left out: {len(others):,} files with no known image suffix, such as {others[0]}")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def layout(root: Path) -> list[Path]:
    """The folder that holds the training classes, and then the one for validation, if there is one."""
    folders = {folder.name.lower(): folder for folder in visible(root) if folder.is_dir()}
    nested = {name for name, folder in folders.items() if any(inner.is_dir() for inner in visible(folder))}
    if "train" not in nested:  # with images directly in it, train/ is a class, like bus/
        return [root]
    return [folders["train"], *[folders[name] for name in HELD_OUT if name in nested][:1]]


def labelled(folder: Path) -> dict[Path, str]:
    """Each image, with the name of its class."""
    names = {path: path.relative_to(folder).parts for path in images_among(files_in(folder))}
    if loose := [path for path, parts in names.items() if len(parts) == 1]:
        print(f"left out: {len(loose):,} images in no class folder, such as {loose[0]}")
    if len(loose) == len(names):
        raise UserError(f"{folder} has no class folder with images in it")
    return {path: unicodedata.normalize("NFC", parts[0]) for path, parts in names.items() if len(parts) > 1}


def first_copies(paths: list[Path]) -> np.ndarray:
    """For each file, the index of the first with the same bytes. Only files of equal size have to be read."""
    sizes = [path.stat().st_size for path in paths]
    counts, first = Counter(sizes), dict[object, int]()
    keys = (
        hashlib.sha256(path.read_bytes()).digest() if counts[size] > 1 else size for path, size in zip(paths, sizes)
    )
    return np.array([first.setdefault(key, index) for index, key in enumerate(keys)])


@dataclass
class Images(Task):
    path: str | None = None
    size: int = 32
    flip: bool = False
    fold: int = 0
    folds: int = 5

    def read(self) -> tuple[Files, Files]:
        root = Path(self.path) if self.path else draw_shapes(RUNS / "shapes")
        if not root.is_dir():
            raise UserError(f"there is no folder at {root}")
        parts = [labelled(folder) for folder in layout(root)]
        if len(trained := set(parts[0].values())) < 2:
            raise UserError(f"{root} needs a folder of images for each of two or more classes; it has {list(trained)}")
        if untrained := set(parts[-1].values()) - trained:
            raise UserError(f"the class {min(untrained)!r} has validation images, but none to train on")
        found = {path: name for part in parts for path, name in part.items()}
        paths, labels = list(found), self._number(list(found.values()))
        if len(paths) > MOST_IMAGES:
            raise UserError(f"{root} is above the limit of {MOST_IMAGES:,} images")
        for path in paths:
            with opened(path):  # reads only the header
                pass
        copies = first_copies(paths)
        val = np.arange(len(paths)) >= len(parts[0]) if parts[1:] else split(labels, copies, self.fold, self.folds)

        listing = repr([(path.relative_to(root).as_posix(), path.stat().st_size) for path in paths])
        classes = len(self.facts["target"])
        sizes = {"inputs": 3 * self.size**2, "outputs": classes}
        self.facts |= {"sizes": sizes, "fingerprint": hashlib.sha256(listing.encode()).hexdigest()}
        print(f"{root.name}: {classes} classes, {(~val).sum():,} images to train on and {val.sum():,} to validate")
        leaked = tuple(compress(paths, val & np.isin(copies, copies[~val])))
        train = Files(list(compress(paths, ~val)), labels[~val].tolist(), self.size, augment=True, flip=self.flip)
        return train, Files(list(compress(paths, val)), labels[val].tolist(), self.size, leaked=leaked)

    def _number(self, names: list[str]) -> np.ndarray:
        known = {name: index for index, name in enumerate(self.facts.setdefault("target", sorted(set(names))))}
        if new := set(names) - set(known):
            raise UserError(f"the earlier run has no class {min(new)!r}; start a new head with fresh=[head]")
        return np.array([known[name] for name in names])

    def predict(self, model: nn.Module, input: Path) -> str:
        """The input is one image, or a folder of them."""
        if not (paths := images_among(files_in(input))):
            raise UserError(f"there is no image at {input}")
        rows = [["prediction", "confidence", "file"]]
        for start in range(0, len(paths), 64):
            batch = torch.stack([load(path, self.size) for path in paths[start : start + 64]])
            for path, shares in zip(paths[start : start + 64], model(batch.to(device_of(model))).softmax(1).cpu()):
                rows.append([self.facts["target"][shares.argmax()], f"{shares.max():.4f}", str(path)])
        return to_csv(rows)


@check(explained_by=["validation_overlap"])
def copied_images(probe: Probe, error_above: float = 0.02) -> Findings:
    """Validation files are also training files. Augmentation hides that from a comparison of batches."""
    files = getattr(probe.val_data, "dataset", None)
    if isinstance(files, Files) and files.leaked:
        report = error if len(files.leaked) > error_above * len(files) else warning
        message = f"{len(files.leaked)} of {len(files)} validation images are also in training, so the splits overlap"
        yield report(message, str(files.leaked[0]), "remove the copies from one side")


def draw_shapes(root: Path) -> Path:
    """A sample data set, drawn once."""
    if root.exists():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    draft, dice = Path(tempfile.mkdtemp(dir=root.parent, prefix=".")), random.Random(0)
    for name, corners in (("triangle", 3), ("square", 4), ("circle", 24)):
        (draft / name).mkdir()
        for index in range(150):
            dark, light = (tuple(dice.randrange(low, low + 100) for _ in range(3)) for low in (0, 156))
            image = Image.new("RGB", (48, 48), dark)
            circle = (dice.uniform(20, 28), dice.uniform(20, 28), dice.uniform(12, 18))
            ImageDraw.Draw(image).regular_polygon(circle, corners, dice.uniform(0, 360), light)
            image.save(draft / name / f"{index}.png")
    with suppress(OSError):  # another rank got there first
        draft.rename(root)
    return root
