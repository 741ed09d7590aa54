"""A table of numbers, categories and dates: task=table task.path=FILE task.target=COLUMN"""

import hashlib
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curry_train.infra.batches import device_of
from curry_train.infra.data import Batched, split
from curry_train.infra.errors import UserError
from curry_train.infra.spreadsheet import to_csv
from curry_train.infra.tables.columns import Parser, categories
from curry_train.infra.tables.files import column_named, key, read_table
from curry_train.infra.task import Task

SAMPLE = Path(__file__).with_name("table_sample.csv")  # made-up subscriptions
MOST_CATEGORIES = 256  # in one column; rarer ones count as unseen
MOST_CLASSES = 20  # whole numbers with more values than this are a quantity
CYCLES = (365.2425, 7.0, 1.0)  # days


class MLP(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, width: int = 128, dropout: float = 0.1) -> None:
        super().__init__(*(m for n in (inputs, width) for m in (nn.Linear(n, width), nn.ReLU(), nn.Dropout(dropout))))
        self.head = nn.Linear(width, outputs)


class Rows(Batched):
    """Keeps each category as one number, and spreads it into indicators only for a batch."""

    def __init__(self, numbers: Tensor, slots: Tensor, target: Tensor, feature_names: list[str]) -> None:
        self.numbers, self.slots, self.target, self.feature_names = numbers, slots, target, feature_names

    def __len__(self) -> int:
        return len(self.target)

    def __getitems__(self, indices: Any) -> tuple[Tensor, Tensor]:
        indices, width = torch.as_tensor(indices), len(self.feature_names)
        features = F.pad(self.numbers[indices], (0, width + 1 - self.numbers.shape[1]))
        features.scatter_(1, self.slots[indices].long(), 1.0)  # an unseen category goes to the spare last slot
        return features[:, :width], self.target[indices]


def measure(column: pl.Series, kind: str) -> dict[str, Any]:
    """A column's statistics, from training rows."""
    if kind == "category":
        counts = column.fill_null("").alias("value").value_counts().sort("count", "value", descending=[True, False])
        return {"kind": kind, "values": counts.filter(pl.col("count") > 1)["value"][:MOST_CATEGORIES].to_list()}
    values = column.drop_nulls().to_numpy() if column.count() else np.zeros(1)
    facts = {"kind": kind, "mean": float(values.mean()), "std": float(values.std()) or 1.0, "gaps": column.has_nulls()}
    return facts | {
        "cycles": [c for c in CYCLES if kind == "date" and np.ptp(values) > 2 * c and np.ptp(values % c) > 0]
    }


def encode(columns: dict[str, pl.Series], facts: dict[str, dict[str, Any]]) -> tuple[Tensor, Tensor, list[str]]:
    """Standardized numbers, the feature that each category switches on, and every feature's name."""
    numbers, slots, names = [], [], []
    for name, fact in facts.items():
        if fact["kind"] != "category":
            values = columns[name].to_numpy()
            parts = [(values - fact["mean"]) / fact["std"], *([np.isnan(values)] if fact["gaps"] else [])]
            parts += [wave(values * 2 * np.pi / cycle) for cycle in fact["cycles"] for wave in (np.sin, np.cos)]
            numbers += [np.nan_to_num(part.astype(np.float32)) for part in parts]
            names += [name] * len(parts)
    width = len(names) + sum(len(fact.get("values", ())) for fact in facts.values())
    for name, fact in facts.items():
        if fact["kind"] == "category":
            places = {value: place for place, value in enumerate(fact["values"], len(names))}
            slots.append(columns[name].fill_null("").replace_strict(places, default=width, return_dtype=pl.Int32))
            names += [name] * len(places)
    empty = np.empty((len(next(iter(columns.values()))), 0), np.float32)
    return *(torch.from_numpy(np.stack(part, 1) if part else empty) for part in (numbers, slots)), names  # type: ignore[return-value]


@dataclass
class Table(Task):
    path: str | None = None
    target: str | None = None
    kind: Literal["auto", "classification", "regression"] = "auto"
    drop: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    decimal: Literal["auto", "point", "comma"] = "auto"
    dayfirst: bool | None = None
    encoding: str = "utf-8"
    fold: int = 0
    folds: int = 5

    def read(self) -> tuple[Rows, Rows]:
        if self.path and not self.target:
            raise UserError("name the column to predict: task.target=COLUMN")
        path, target = Path(self.path or SAMPLE), self.target or "churned"
        frame = read_table(path, [target], self.encoding)
        if any(
            key(cell) in ("total", "totals", "sum", "grand total")
            for cell in frame.row(-1)[:2]
            if isinstance(cell, str)
        ):
            raise UserError(f"the last row of {path} is a total, not an example; remove it")
        parser = Parser(self.decimal, self.dayfirst)
        parser.look_at(frame)
        forced = [column_named(frame, name).name for name in self.categorical]
        raw = column_named(frame, target)
        labels = self._read_target(raw, parser, raw.name in forced)
        known = labels.is_not_null()
        print(
            f"{path.name}: {len(frame):,} rows"
            + (f", less {labels.null_count():,} with no target" if labels.has_nulls() else "")
        )
        frame = frame.drop(raw.name, *(column_named(frame, name).name for name in self.drop))
        kinds = {name: fact["kind"] for name, fact in self.facts.get("columns", {}).items()} or self._kinds(
            frame, parser, forced
        )
        columns = {name: parser.read(column_named(frame, name), kind).filter(known) for name, kind in kinds.items()}
        del frame
        labels = labels.filter(known)
        classifies = labels.dtype == pl.String
        if labels.n_unique() < 2:
            raise UserError(f"the target {raw.name!r} has only one class or value: {raw.drop_nulls().first()!r}")
        strata = (
            labels.rank("dense") if classifies else labels.rank("min") * min(10, len(labels) // 10) // (len(labels) + 1)
        )
        hashes = pl.DataFrame(columns).hash_rows().to_numpy()
        _, firsts, copies = np.unique(hashes, return_index=True, return_inverse=True)
        val = split(strata.to_numpy().astype(np.int64), firsts[copies], self.fold, self.folds)
        if "columns" not in self.facts:
            self.facts["columns"] = {
                name: measure(column.filter(~val), kinds[name]) for name, column in columns.items()
            }
        y = self._encode_target(raw.filter(known), labels, val)
        numbers, slots, names = encode(columns, self.facts["columns"])
        for name, fact in self.facts["columns"].items():
            how = f"{len(fact['values'])} categories" if fact["kind"] == "category" else fact["kind"]
            print(f"  {name}: {how}" + (f", {count:,} missing" if (count := columns[name].null_count()) else ""))
        classes = self.facts["target"].get("labels")
        print(
            f"  {raw.name}: the target, for "
            + (f"classification into {len(classes)} classes" if classes else "regression")
        )
        digest = hashlib.sha256(
            b"".join(hashlib.sha256(t.numpy().tobytes()).digest() for t in (numbers, slots, y))
        ).hexdigest()
        self.facts |= {
            "sizes": {"inputs": len(names), "outputs": len(classes or "y")},
            "fingerprint": digest,
            "spelling": [parser.decimal, parser.dayfirst],
        }
        return Rows(numbers[~val], slots[~val], y[~val], names), Rows(numbers[val], slots[val], y[val], names)

    def _kinds(self, frame: pl.DataFrame, parser: Parser, forced: list[str]) -> dict[str, str]:
        kinds: dict[str, str] = {}
        for column in frame:
            kind = "category" if column.name in forced else parser.kind(column)
            values = parser.read(column, kind)
            counts_rows = kind == "number" and len(values) > 20 and values.sort().diff().eq(1).sum() == len(values) - 1
            if values.n_unique() == 1:
                print(f"  {column.name}: left out, since it never varies")
            elif counts_rows or (kind == "category" and values.n_unique() > max(20, 0.9 * len(values))):
                print(f"  {column.name}: left out, since it names the rows")
            else:
                kinds[column.name] = kind
        if not kinds:
            raise UserError("the table has no column to learn from besides the target")
        return kinds

    def _read_target(self, raw: pl.Series, parser: Parser, forced: bool) -> pl.Series:
        """Text for classes, and floats for a quantity."""
        if self.kind != "regression" and (forced or parser.kind(raw) != "number"):
            labels = categories(raw)
            if self.kind == "auto" and labels.n_unique() > max(MOST_CLASSES, len(labels) / 2):
                raise UserError(
                    f"the target {raw.name!r} is text that seldom repeats; if those are classes, set task.kind=classification"
                )
            return labels
        values = parser.numbers(raw)
        few = values.drop_nulls().n_unique() <= min(MOST_CLASSES, max(2, len(values) / 3)) and (values % 1 == 0).all()
        return categories(values) if self.kind == "classification" or (self.kind == "auto" and few) else values

    def _encode_target(self, raw: pl.Series, labels: pl.Series, val: np.ndarray) -> Tensor:
        if labels.dtype != pl.String:
            fact = self.facts.setdefault("target", measure(labels.filter(~val), "number") | {"name": raw.name})
            return torch.tensor((labels.to_numpy() - fact["mean"]) / fact["std"], dtype=torch.float32)[:, None]
        spelled = (
            pl.DataFrame({"key": labels, "text": raw.cast(pl.String)})
            .group_by("key")
            .agg(pl.col("text").mode().min())
            .sort("key")
        )
        fact = self.facts.setdefault(
            "target", {"name": raw.name, "keys": spelled["key"].to_list(), "labels": spelled["text"].to_list()}
        )
        if new := set(spelled["key"]) - set(fact.get("keys", ())):
            raise UserError(f"the earlier run has no class {min(new)!r}; start a new head with fresh=[head]")
        return torch.tensor(
            labels.replace_strict(fact["keys"], list(range(len(fact["keys"]))), return_dtype=pl.Int64).to_numpy()
        )

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output, target) if target.is_floating_point() else super().loss(output, target)

    def totals(self, output: Tensor, target: Tensor) -> Tensor:
        if not target.is_floating_point():
            return super().totals(output, target)
        miss, target = (output - target).double(), target.double()
        return torch.stack([torch.ones_like(miss), miss.abs(), miss**2, target, target**2]).sum((1, 2))

    def metrics(self, totals: Tensor) -> dict[str, float]:
        if totals.ndim > 1:
            return super().metrics(totals)
        (_, absolute, square, mean, power), unit = totals / totals[0], self.facts["target"]["std"]
        return {
            "mae": float(absolute * unit),
            "rmse": float(square.sqrt() * unit),
            "r2": float(1 - square / (power - mean**2)),
        }

    def predict(self, model: nn.Module, input: Path) -> str:
        """One row for each of the input's, with the prediction before its cells."""
        facts, target = self.facts["columns"], self.facts["target"]
        frame, parser = read_table(input, list(facts), self.encoding), Parser(usual=Parser(*self.facts["spelling"]))
        parser.look_at(frame)
        columns = {name: parser.read(column_named(frame, name), fact["kind"]) for name, fact in facts.items()}
        numbers, slots, names = encode(columns, facts)
        rows = Rows(numbers, slots, torch.empty(len(frame)), names)
        output = torch.cat(
            [
                model(rows.__getitems__(part)[0].to(device_of(model))).cpu()
                for part in torch.arange(len(rows)).split(4096)
            ]
        )
        if "labels" in target:
            confidence, classes = output.double().softmax(1).max(1)
            added = {
                "prediction": [target["labels"][i] for i in classes.tolist()],
                "confidence": confidence.round(decimals=4).tolist(),
            }
        else:
            added = {"prediction": (output[:, 0].double() * target["std"] + target["mean"]).tolist()}
        cells = zip(zip(*added.values()), frame.iter_rows())
        header = [*added, *(f"{name} (input)" if name in added else name for name in frame.columns)]
        return to_csv(chain([header], (new + old for new, old in cells)))
