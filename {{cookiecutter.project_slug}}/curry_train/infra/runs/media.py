"""The images, texts and tables that a task logs. media.jsonl lists them, and the images are files in media/."""

import hashlib
import io
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .metrics import append_row, copy_rows, read_rows

MEDIA = "media.jsonl"
CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
WHITE = 255
TILES_ACROSS = 8


def store(folder: Path, step: int, name: str, value: Any) -> dict[str, Any]:
    """Write one logged value. Its entry has `step`, `name`, and one of `image`, `table` and `text`."""
    entry: dict[str, Any] = {"step": step, "name": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    png = _as_png(value)
    if png is not None:
        content = hashlib.sha256(png).hexdigest()[:16]  # a logged name may be no file name
        entry["image"] = f"media/step-{step:09d}-{content}.png"
        (folder / "media").mkdir(exist_ok=True)
        (folder / entry["image"]).write_bytes(png)
    elif isinstance(value, list) and value and all(isinstance(row, Mapping) for row in value):
        columns = list(dict.fromkeys(column for row in value for column in row))
        cells = [[_cell(row.get(column)) for column in columns] for row in value]
        entry["table"] = [list(map(str, columns)), *cells]
    elif isinstance(value, list):
        entry["text"] = "\n".join(map(str, value))
    else:
        entry["text"] = str(value)
    append_row(folder / MEDIA, entry)
    return entry


def latest_entries(folder: Path) -> list[dict[str, Any]]:
    """The last one of each name."""
    return list({entry["name"]: entry for entry in read_rows(folder, MEDIA)}.values())


def copy_media(source: Path, destination: Path, last_step: int) -> None:
    copy_rows(source, destination, MEDIA, last_step)
    if (source / "media").is_dir() and source.resolve() != destination.resolve():
        shutil.copytree(source / "media", destination / "media", symlinks=True, dirs_exist_ok=True)


def png_of(images: Tensor) -> bytes:
    """[images, channels, height, width] as one picture. Values outside 0 to 1 are stretched to fit."""
    from PIL import Image

    values = images.detach().cpu().float().nan_to_num(0, 0, 0)
    if images.dtype == torch.uint8:
        values /= WHITE
    elif values.min() < 0 or values.max() > 1:
        values = (values - values.min()) / (values.max() - values.min()).clamp_min(torch.finfo().tiny)
    pixels = (_tiled(values) * WHITE).round().byte().movedim(0, -1).squeeze(-1)
    return _encoded(Image.fromarray(pixels.numpy()))


def _tiled(images: Tensor) -> Tensor:
    if len(images) == 1:
        return images[0]
    across = min(len(images), TILES_ACROSS)
    blanks = math.ceil(len(images) / across) * across - len(images)
    images = torch.cat([images, images.new_ones(blanks, *images.shape[1:])])
    framed = F.pad(images, (1, 1, 1, 1), value=1)
    rows = [torch.cat(list(row), dim=-1) for row in framed.split(across)]
    return torch.cat(rows, dim=-2)


def _as_png(value: Any) -> bytes | None:
    """A PIL image, a Matplotlib figure, or a tensor that is shaped like one image or several."""
    from PIL import Image

    if isinstance(value, Image.Image):
        return _encoded(value.convert("RGBA"))
    if hasattr(value, "savefig"):
        file = io.BytesIO()
        value.savefig(file, format="png")
        return file.getvalue()
    if not isinstance(value, Tensor) or value.ndim not in (2, 3, 4) or not value.numel():
        return None
    if value.ndim == 2:
        return png_of(value[None, None])
    images = value if value.ndim == 4 else value[None]
    if images.shape[-1] in CHANNELS and images.shape[-1] < images.shape[1]:  # as NumPy's images are laid out
        return png_of(images.movedim(-1, 1))
    if images.shape[1] in CHANNELS:
        return png_of(images)
    return png_of(images.flatten(0, 1)[:, None])  # each channel as a grey image


def _encoded(image: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
