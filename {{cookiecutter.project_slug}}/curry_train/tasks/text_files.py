"""Opening a user's text file, compressed or not."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from curry_train.infra.task import UserError

LARGEST = 4 * 2**30  # bytes, once unpacked: the starters hold their data in memory
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".zst")


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"there is no file at {path}")
    require_size(path, path.stat().st_size)


def require_size(path: Path, size: int) -> None:
    if size > LARGEST:
        raise UserError(f"{path} is above the limit of {LARGEST // 2**30} GiB")


@contextmanager
def open_text(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """The text, with plain line ends and no byte order mark. A failure to read it becomes a UserError."""
    require_file(path)
    suffix = path.suffix.lower()
    if suffix in ARCHIVES or path.stem.lower().endswith(".tar"):
        raise UserError(f"{path} is an archive; unpack it, and name the file inside")
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
    except LookupError:
        raise UserError(f"unknown task.encoding {encoding!r}; try utf-8, cp1252 or utf-16") from None

    opener = UNPACKERS.get(suffix, open)
    try:
        if suffix in UNPACKERS:
            with opener(path, "rb") as packed:
                require_size(path, packed.seek(LARGEST + 1))  # stops at the end, and keeps nothing in memory
        with opener(path, "rt", encoding="utf-8-sig" if is_utf8 else encoding) as file:
            yield file
    except UnicodeError as failure:
        hint = "save it as UTF-8, or set task.encoding, such as cp1252 or utf-16"
        raise UserError(f"{path} is not {encoding} text ({failure}); {hint}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as failure:
        raise UserError(f"{path} cannot be read: {failure}") from None
