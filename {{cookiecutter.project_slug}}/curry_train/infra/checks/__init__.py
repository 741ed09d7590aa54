"""The built-in checks, by topic. Each is a short function that reads the probe and yields findings."""

from collections.abc import Iterable


def some(names: Iterable[object], most: int = 4) -> str:
    """A list for a message, cut short."""
    texts = list(dict.fromkeys(map(str, names)))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
