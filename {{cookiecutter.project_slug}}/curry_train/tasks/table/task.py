"""A table of numbers, categories and dates: task=table task.path=FILE task.target=COLUMN"""

import hashlib
import math
import re
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curry_train.infra.task import Task, UserError, device_of, split
from curry_train.tasks.spreadsheet import to_csv
from curry_train.tasks.table.columns import Parser, categories, kind_of
from curry_train.tasks.table.features import Rows, measure
from curry_train.tasks.table.reading import column_named, key, read_table

SAMPLE = Path(__file__).with_name("table_sample.csv")  # made-up subscriptions
MOST_CLASSES = 20  # whole numbers with more values than this are a quantity
COUNTER = re.compile(r"(id|index|idx|number|\b(no|nr)\.?|#)$|^(row|column \d|unnamed)")


class MLP(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, width: int = 128, dropout: float = 0.1) -> None:
        super().__init__(*(m for n in (inputs, width) for m in (nn.Linear(n, width), nn.ReLU(), nn.Dropout(dropout))))
        self.head = nn.Linear(width, outputs)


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
        inputs, kinds, labels, spelled = self._parse()
        val = split(strata(labels), first_copies(inputs), self.fold, self.folds)
        if "columns" not in self.facts:  # by name, so that their order in the file does not matter
            names = sorted(kinds, key=key)
            self.facts["columns"] = {name: measure(inputs[name].filter(~val), kinds[name]) for name in names}
        y = self._classes(labels, spelled) if labels.dtype == pl.String else self._quantity(labels, val)
        rows = Rows(inputs, self.facts["columns"], y)
        if not rows.feature_names:
            raise UserError("no value of any column repeats in training, so there is nothing to learn from")
        digest = hashlib.sha256()
        for tensor in (rows.numbers, rows.slots, y):
            digest.update(tensor.numpy().ravel().data)
        sizes = {"inputs": len(rows.feature_names), "outputs": len(self.facts["target"].get("labels", [0]))}
        self.facts |= {"sizes": sizes, "fingerprint": digest.hexdigest()}
        return rows.only(~val), rows.only(val)

    def _parse(self) -> tuple[pl.DataFrame, dict[str, str], pl.Series, pl.Series]:
        """For the rows that have a target: the inputs, their kinds, the labels, and how the file spells those."""
        if self.path and not self.target:
            raise UserError("name the column to predict: task.target=COLUMN")
        path, target = Path(self.path or SAMPLE), self.target or "churned"
        frame = read_table(path, [target], self.encoding)
        print(f"{path.name}: {len(frame):,} rows")
        refuse_total(frame)
        spelled = column_named(frame, target)
        forced = [column_named(frame, name).name for name in self.categorical]
        frame = frame.drop({column_named(frame, name).name for name in self.drop} - {spelled.name})
        parser = Parser(self.decimal, self.dayfirst)
        parser.look_at(frame.drop(forced, strict=False))
        labels = self._read_target(frame.drop_in_place(spelled.name), parser, spelled.name in forced)
        inputs, kinds = self._read_inputs(frame, parser, forced)
        self.facts["spelling"] = [parser.decimal, parser.dayfirst]
        known = labels.is_not_null()
        return inputs.filter(known), kinds, labels.filter(known), spelled.filter(known)

    def _read_target(self, cells: pl.Series, parser: Parser, forced: bool) -> pl.Series:
        """Text for classes, and floats for a quantity."""
        if self.kind == "regression" or (not forced and kind_of(cells) == "number"):
            labels = parser.numbers(cells)
            few = labels.drop_nulls().n_unique() <= min(MOST_CLASSES, max(2, labels.count() / 3))
            if self.kind == "classification" or (self.kind == "auto" and few and (labels % 1 == 0).all()):
                labels = categories(labels)
        else:
            labels = categories(cells)
            if self.kind == "auto" and labels.n_unique() > max(MOST_CLASSES, len(labels) / 2):
                raise UserError(f"the target {cells.name!r} seldom repeats; for classes, set task.kind=classification")
        if (count := labels.drop_nulls().n_unique()) < 2:
            found = f"only one class or value, {labels.drop_nulls()[0]!r}" if count else "no values"
            raise UserError(f"the target {cells.name!r} has {found}")
        how = f"classification into {count} classes" if labels.dtype == pl.String else "regression"
        print(f"  {cells.name}: the target, for {how}")
        if labels.has_nulls():
            print(f"    left out: {labels.null_count():,} rows with no target")
        return labels

    def _read_inputs(
        self, frame: pl.DataFrame, parser: Parser, forced: list[str]
    ) -> tuple[pl.DataFrame, dict[str, str]]:
        """Takes each column out of `frame`, to free its text. An earlier run's choice of columns holds."""
        earlier, columns, kinds = self.facts.get("columns"), {}, {}
        for name in earlier or frame.columns:
            cells = frame.drop_in_place(column_named(frame, name).name)
            kind = earlier[name]["kind"] if earlier else "category" if name in forced else kind_of(cells)
            values = parser.read(cells, kind)
            if not earlier and name not in forced and (reason := useless(values, kind)):
                print(f"  {name}: left out, since it {reason}")
                continue
            how = f"{values.drop_nulls().n_unique():,} categories" if kind == "category" else kind
            print(f"  {name}: {how}" + (f", {values.null_count():,} missing" if values.has_nulls() else ""))
            columns[name], kinds[name] = values, kind
        if not columns:
            raise UserError("the table has no column to learn from besides the target")
        return pl.DataFrame(columns), kinds

    def _classes(self, labels: pl.Series, spelled: pl.Series) -> Tensor:
        pairs = pl.DataFrame({"key": labels, "text": spelled.cast(pl.String)})
        usual = pairs.group_by("key").agg(pl.col("text").mode().min()).sort("key")
        if (ways := spelled.n_unique()) > len(usual):
            print(f"  {spelled.name}: {ways} spellings count as {len(usual)} classes, since case and spacing do not")
        fact = self.facts.setdefault("target", {"keys": usual["key"].to_list(), "labels": usual["text"].to_list()})
        if new := set(usual["key"]) - set(fact.get("keys", ())):
            raise UserError(f"the earlier run has no class {min(new)!r}; start a new head with fresh=[head]")
        return torch.tensor(labels.cast(pl.Enum(fact["keys"])).to_physical().cast(pl.Int64).to_numpy())

    def _quantity(self, values: pl.Series, val: np.ndarray) -> Tensor:
        fact = self.facts.setdefault("target", measure(values.filter(~val), "number"))
        if "mean" not in fact:
            raise UserError("the earlier run predicts classes; start a new head with fresh=[head]")
        return torch.tensor((values.to_numpy() - fact["mean"]) / fact["std"], dtype=torch.float32)[:, None]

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
        (_, absolute, square, mean, power), unit = (totals / totals[0]).tolist(), self.facts["target"]["std"]
        errors, variance = {"mae": absolute * unit, "rmse": square**0.5 * unit}, power - mean**2
        return errors | ({"r2": 1 - square / variance} if variance > 1e-12 else {})

    def predict(self, model: nn.Module, input: Path) -> str:
        """One row for each of the input's, with the prediction before its cells."""
        facts = self.facts["columns"]
        frame, parser = read_table(input, list(facts), self.encoding), Parser()
        cells = pl.DataFrame({name: column_named(frame, name) for name in facts})
        parser.look_at(cells, usual=Parser(*self.facts["spelling"]))
        inputs = pl.DataFrame({name: parser.read(cells[name], fact["kind"]) for name, fact in facts.items()})
        rows = Rows(inputs, facts, torch.empty(len(frame)))
        batches = (rows.__getitems__(part)[0] for part in torch.arange(len(rows)).split(4096))
        answers = self._answers(torch.cat([model(batch.to(device_of(model))).cpu() for batch in batches]).double())
        header = [*answers, *(f"{name} (input)" if name in answers else name for name in frame.columns)]
        return to_csv(chain([header], (new + old for new, old in zip(zip(*answers.values()), frame.iter_rows()))))

    def _answers(self, output: Tensor) -> dict[str, list[str] | list[float]]:
        """In the user's own labels or units."""
        fact = self.facts["target"]
        if "labels" not in fact:
            decimals = 5 - math.floor(math.log10(fact["std"]))  # any more would be rounding noise
            return {"prediction": [round(y * fact["std"] + fact["mean"], decimals) for y in output[:, 0].tolist()]}
        confidence, classes = output.softmax(1).max(1)
        labels = [fact["labels"][index] for index in classes.tolist()]
        return {"prediction": labels, "confidence": confidence.round(decimals=4).tolist()}


def refuse_total(frame: pl.DataFrame) -> None:
    for name, cell in frame.row(-1, named=True).items():
        if key(str(cell)).rstrip(":") in ("total", "totals", "sum", "grand total") and (frame[name] == cell).sum() == 1:
            raise UserError(f"the last row is a total ({cell!r} in column {name!r}), not an example; remove it")


def useless(values: pl.Series, kind: str) -> str | None:
    """Why a column cannot help a model, if so."""
    distinct, rows = values.n_unique(), len(values)
    if distinct == 1:
        return "never varies"
    if kind == "category" and distinct > max(20, 0.9 * rows):
        return "names the rows"
    if kind == "number" and distinct == rows and COUNTER.search(key(values.name)):
        if (values.sort().diff() == 1).all():
            return "numbers the rows"  # which gives the class away in a sorted file
    return None


def strata(labels: pl.Series) -> np.ndarray:
    """The classes, or up to ten bands of a quantity."""
    if labels.dtype == pl.String:
        return labels.rank("dense").cast(pl.Int64).to_numpy()
    return labels.rank("min").cast(pl.Int64).to_numpy() * min(10, len(labels) // 10) // (len(labels) + 1)


def first_copies(inputs: pl.DataFrame) -> np.ndarray:
    """For each row, the index of the first with the same inputs."""
    _, firsts, copies = np.unique(inputs.hash_rows().to_numpy(), return_index=True, return_inverse=True)
    if 5 * math.prod(column.n_unique() for column in inputs[firsts[:10_000]]) <= min(len(inputs), 10_000):
        # Keeping these together would validate only on combinations that training never sees.
        print("  the columns have so few combinations that equal rows count as separate examples")
        return np.arange(len(inputs))
    return firsts[copies]
