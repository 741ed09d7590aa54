"""report.html: one file with no scripts and no outside links."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from .core.batches import fields
from .core.safe_files import write_text

Series = dict[str, Sequence[tuple[float, float | None]]]
WIDTH, HEIGHT, MOST_POINTS = 320, 150, 400


def _ticks(low: float, high: float) -> list[float]:
    """Three to seven round values that cover the range."""
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    unit *= next(k for k in (1, 2, 5, 10) if span / (unit * k) <= 5)
    first = math.floor(low / unit)
    return [unit * k for k in range(first, max(math.ceil(high / unit), first + 1) + 1)]


def chart(title: str, axis: str, series: Series, log: bool = False, names: Sequence[str] = ()) -> dict[str, Any] | None:
    """The geometry of one line chart. `names` label the points."""
    lines = {
        label: [(x, math.log10(y) if log else y, y) for x, y in points if y is not None and (y > 0 or not log)]
        for label, points in series.items()
    }
    if not (points := [point for line in lines.values() for point in line]):
        return None
    xs, ys = [p[0] for p in points], [p[1] for p in points]
    left, right = min(xs), max(max(xs), min(xs) + 1)
    y_ticks = _ticks(min(ys), max(ys))
    if log and max(ys) - min(ys) > 1:
        y_ticks = [tick for tick in _ticks(math.floor(min(ys)), math.ceil(max(ys))) if tick % 1 == 0]

    def place(x: float, y: float) -> tuple[float, float]:
        across, down = (x - left) / (right - left), (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0])
        return round(WIDTH * across, 1), round(HEIGHT * down, 1)

    return {
        "title": title,
        "axis": axis,
        "x": [(place(x, 0)[0], f"{x:g}") for x in _ticks(left, right) if left <= x <= right and x % 1 == 0],
        "y": [(place(left, y)[1], f"{round(10**y, 2 - math.floor(y)) if log else y:g}") for y in y_ticks],
        "lines": {
            label: [
                (*place(x, y), f"{names[int(x) - 1] if names else x}: {value:.4g}")
                for x, y, value in line[:: len(line) // MOST_POINTS + 1]
            ]
            for label, line in lines.items()
            if line
        },
    }


def _picture(values: Tensor) -> str:
    from PIL import Image

    pixels = ((values - values.min()) / (values.max() - values.min()).clamp_min(1e-12) * 255).byte()
    Image.fromarray(pixels.numpy()).save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


def sample_inputs(batch: Any, names: list[str]) -> list[dict[str, Any]]:
    """The first examples of each input: as pictures if they are shaped like images, and otherwise as numbers."""
    samples = []
    for name, tensor in fields(batch).items():
        if (names and name not in names) or tensor.is_sparse or not tensor.ndim or not tensor.numel():
            continue
        values = tensor.detach()[:12].float().cpu()
        facts = f"{name}: {str(tensor.dtype)[6:]}{list(tensor.shape)}, from {values.min():.3g} to {values.max():.3g}"
        if values.ndim == 4 and values.shape[1] in (1, 3):
            stride = max(values.shape[2:]) // 128 + 1
            small = values.nan_to_num(0, 0, 0)[..., ::stride, ::stride].movedim(1, -1).squeeze(-1)
            samples.append({"facts": facts, "pictures": [_picture(image) for image in small]})
        else:
            samples.append({"facts": facts, "rows": values.reshape(len(values), -1)[:6, :16].tolist()})
    return samples


def render(path: Path, **content: Any) -> None:
    import jinja2

    template = jinja2.Template(Path(__file__).with_name("report.html.jinja").read_text("utf-8"), autoescape=True)
    write_text(path, template.render(width=WIDTH, height=HEIGHT, **content))


def write_report(folder: Path, page: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    measured = page.get("report", {}).get("measurements", {})
    layers = measured.get("layers", [])

    def by_depth(title: str, *keys: str, log: bool = False) -> dict[str, Any] | None:
        series: Series = {key: [(depth, layer[key]) for depth, layer in enumerate(layers, 1)] for key in keys}
        return chart(title, "layer", series, log, [layer["name"] for layer in layers])

    def by_step(title: str, *keys: str, log: bool = False) -> dict[str, Any] | None:
        series: Series = {key: [(row["step"], row[key]) for row in rows if key in row] for key in keys}
        return chart(title, "step", series, log and all((y or 0) >= 0 for line in series.values() for _, y in line))

    others = dict.fromkeys(key for row in rows for key in row if key not in ("step", "train/loss", "val/loss"))
    sections = {
        "Training": [by_step("loss", "train/loss", "val/loss", log=True), *(by_step(key, key) for key in others)],
        "Before the first step": [
            by_depth("activation mean", "mean"),
            by_depth("activation spread", "std", log=True),
            by_depth("gradient size (rms)", "gradient", log=True),
            by_depth("share of dead units", "dead"),
            chart("overfitting a few examples", "step", {"loss": list(enumerate(measured.get("overfit", [])))}),
        ],
    }
    render(folder / "report.html", title=folder.name, sections=sections, **page)
