"""Printing users' text, whatever the stream's encoding."""

import io
import sys


def escape_unprintable() -> None:
    """Have stdout escape what it cannot encode, as stderr does. On Windows, a pipe or a file is cp1252 or the like."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def show(text: object) -> None:
    """Print from within someone else's program, whose stdout is not ours to reconfigure."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
