"""Errors that the user can fix, which the commands show as one line with no traceback."""

import difflib
from collections.abc import Iterable

MOST_CHOICES = 60  # a longer list no longer helps anyone to choose


class UserError(ValueError):
    """Bad input or a bad option. The message names the cause."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist, with the one that was probably meant."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    if close:
        return UserError(f"unknown {kind} {name!r}; did you mean {close[0]!r}?")
    listed = ", ".join(choices[:MOST_CHOICES]) or "nothing"
    return UserError(f"unknown {kind} {name!r}; choose from {listed}")


def some(names: Iterable[object], most: int = 4) -> str:
    """A list for a message, cut short."""
    texts = list(dict.fromkeys(map(str, names)))
    shown = ", ".join(texts[:most])
    if len(texts) <= most:
        return shown
    return f"{shown} and {len(texts) - most} more"
