"""Errors that the user can fix, which the commands show as one line with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or a bad option. The message names the cause."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known[:60]) or 'nothing'}"
    return UserError(f"unknown {kind} {name!r}; {hint}")
