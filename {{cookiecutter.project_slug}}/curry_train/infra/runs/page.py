"""report.html: one file with no scripts and no outside links."""

import base64
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.batches import fields
from ..core.safe_files import write_text
from .charts import HEIGHT, WIDTH, Chart, Series, chart
from .media import latest_entries, png_of
from .metrics import read_rows

PICTURES_SHOWN = 12
LONGEST_PICTURE_SIDE = 128
ROWS_SHOWN = 6
COLUMNS_SHOWN = 16


def render(path: Path, **content: Any) -> None:
    import jinja2

    source = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True)
    write_text(path, template.render(width=WIDTH, height=HEIGHT, **content))


def write_report(folder: Path, inputs: list[dict[str, Any]]) -> None:
    """From the files in the run folder, and what `sample_inputs` gave."""
    report = _read_json(folder / "preflight.json")
    sections = {
        "Training": _training_charts(read_rows(folder)),
        "Before the first step": _preflight_charts(report.get("measurements", {})),
    }
    media = latest_entries(folder)
    for entry in media:
        if "image" in entry:
            entry["picture"] = _inline((folder / "media" / Path(entry["image"]).name).read_bytes())
    test = _read_json(folder / "test.json")
    content = {"report": report, "test": test, "sections": sections, "media": media, "inputs": inputs}
    render(folder / "report.html", title=folder.name, **content)


def sample_inputs(batch: Any, names: list[str]) -> list[dict[str, Any]]:
    """The first examples of each input: as pictures if they are shaped like images, and otherwise as numbers."""
    samples = []
    for name, tensor in fields(batch).items():
        is_input = name in names or not names
        if is_input and tensor.ndim and tensor.numel() and not tensor.is_sparse:
            samples.append(_sample(name, tensor))
    return samples


def _sample(name: str, tensor: Tensor) -> dict[str, Any]:
    values = tensor.detach()[:PICTURES_SHOWN].cpu().float()
    kind = str(tensor.dtype).removeprefix("torch.")
    facts = f"{name}: {kind}{list(tensor.shape)}, from {values.min():.3g} to {values.max():.3g}"
    if values.ndim == 4 and values.shape[1] in (1, 3):
        stride = max(values.shape[2:]) // LONGEST_PICTURE_SIDE + 1
        pictures = [_inline(png_of(image)) for image in values[..., ::stride, ::stride].split(1)]
        return {"facts": facts, "pictures": pictures}
    rows = values.reshape(len(values), -1)[:ROWS_SHOWN, :COLUMNS_SHOWN]
    return {"facts": facts, "rows": rows.tolist()}


def _training_charts(rows: list[dict[str, Any]]) -> list[Chart | None]:
    def curves(*keys: str) -> Series:
        return {key: [(row["step"], row[key]) for row in rows if key in row] for key in keys}

    losses = curves("train/loss", "val/loss")
    never_negative = all((loss or 0) >= 0 for curve in losses.values() for _, loss in curve)
    others = dict.fromkeys(key for row in rows for key in row if key != "step" and key not in losses)
    return [chart("loss", "step", losses, log=never_negative), *(chart(key, "step", curves(key)) for key in others)]


def _preflight_charts(measurements: dict[str, Any]) -> list[Chart | None]:
    layers = measurements.get("layers", [])
    names = [layer["name"] for layer in layers]

    def by_depth(title: str, key: str, log: bool = False) -> Chart | None:
        points = [(depth, layer[key]) for depth, layer in enumerate(layers, 1)]
        return chart(title, "layer", {key: points}, log, names)

    return [
        by_depth("activation mean", "mean"),
        by_depth("activation spread", "std", log=True),
        by_depth("gradient size (rms)", "gradient", log=True),
        by_depth("share of dead units", "dead"),
        chart("overfitting a few examples", "step", {"loss": list(enumerate(measurements.get("overfit", [])))}),
    ]


def _inline(png: bytes) -> str:
    return base64.b64encode(png).decode()


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
