"""Writes docs/checks.md from the code: make docs"""

import inspect
from itertools import groupby

from curry_train.infra.preflight import STAGE_1, STAGE_2

INTRODUCTION = """# The checks

Generated from the code by `make docs`. They run in this order, except that a check waits for any that could explain
its finding. [Preflight](preflight.md) says how to ignore one, change its thresholds or add your own.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for module, checks in groupby(STAGE_1 + STAGE_2, key=lambda check: inspect.getmodule(check.function)):
        lines += [f"## `{str(module and module.__name__).rpartition('.')[2]}.py`\n", f"{module.__doc__}\n"]
        lines += ["| Check | Stage | Finds | Thresholds |", "|---|---|---|---|"]
        for check in checks:
            thresholds = ", ".join(f"`{name}={value:g}`" for name, value in check.thresholds.items())
            lines.append(f"| `{check.name}` | {check.stage} | {check.function.__doc__} | {thresholds} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
