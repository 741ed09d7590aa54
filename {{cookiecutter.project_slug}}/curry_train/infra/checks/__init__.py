"""The built-in checks, by topic. Each is a short function that reads the probe and yields findings."""

from collections.abc import Iterable


def some(names: Iterable[object], most: int = 4) -> str:
    """A list for a message, cut short."""
    names = list(dict.fromkeys(map(str, names)))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
