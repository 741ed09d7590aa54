"""Images in one folder for each class: task=images task.path=FOLDER"""

import hashlib
import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from torch.utils.data import Dataset

from curry_train.infra.batches import device_of
from curry_train.infra.data import split
from curry_train.infra.errors import UserError
from curry_train.infra.files import RUNS
from curry_train.infra.findings import Findings, check, error, warning
from curry_train.infra.probe import Probe
from curry_train.infra.spreadsheet import to_csv
from curry_train.infra.task import Task

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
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


def images_in(path: Path) -> list[Path]:
    if path.is_dir():
        return [image for inner in visible(path) for image in images_in(inner)]
    return [path] if path.suffix.lower() in SUFFIXES else []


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
        folders = {folder.name.lower(): folder for folder in visible(root) if folder.is_dir()}
        held_out = next((folders[name] for name in ("val", "valid", "validation", "test") if name in folders), None)
        parts = [folders["train"], held_out] if "train" in folders and held_out else [root]
        found = [
            (p, f.name, part is held_out) for part in parts for f in visible(part) if f.is_dir() for p in images_in(f)
        ]
        classes = sorted({name for _, name, _ in found})
        if len(classes) < 2 or len(found) > MOST_IMAGES:
            raise UserError(
                f"{root} needs two or more class folders, with {MOST_IMAGES:,} images at most; it has {classes}"
            )
        known = {name: index for index, name in enumerate(self.facts.setdefault("target", classes))}
        if new := set(classes) - set(known):
            raise UserError(f"the earlier run has no class {min(new)!r}; start a new head with fresh=[head]")
        paths, labels = [path for path, _, _ in found], np.array([known[name] for _, name, _ in found])
        for path in paths:
            with opened(path):  # reads only the header
                pass
        copies = first_copies(paths)
        val = np.array([held for _, _, held in found]) if parts[1:] else split(labels, copies, self.fold, self.folds)
        listing = repr([(path.relative_to(root).as_posix(), path.stat().st_size) for path in paths])
        self.facts |= {"sizes": {"outputs": len(known)}, "fingerprint": hashlib.sha256(listing.encode()).hexdigest()}
        print(f"{root.name}: {len(classes)} classes, {(~val).sum():,} images to train on and {val.sum():,} to validate")
        leaked = tuple(paths[i] for i in np.flatnonzero(val & np.isin(copies, copies[~val])))
        train = Files([paths[i] for i in np.flatnonzero(~val)], labels[~val].tolist(), self.size, True, self.flip)
        return train, Files([paths[i] for i in np.flatnonzero(val)], labels[val].tolist(), self.size, leaked=leaked)

    def predict(self, model: nn.Module, input: Path) -> str:
        """The input is one image, or a folder of them."""
        if not (paths := images_in(input)):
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
            image, circle = (
                Image.new("RGB", (48, 48), dark),
                (dice.uniform(20, 28), dice.uniform(20, 28), dice.uniform(12, 18)),
            )
            ImageDraw.Draw(image).regular_polygon(circle, corners, dice.uniform(0, 360), light)
            image.save(draft / name / f"{index}.png")
    with suppress(OSError):  # another rank got there first
        draft.rename(root)
    return root
