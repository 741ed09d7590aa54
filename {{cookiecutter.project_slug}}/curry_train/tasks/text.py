"""A decoder that continues text, by character: task=text task.path=FILE"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curry_train.infra.findings import Findings, check, error
from curry_train.infra.probe import Probe
from curry_train.infra.task import Batched, Task, UserError, device_of

LARGEST = 4 * 2**30  # bytes
CODE_POINTS = 0x110000  # in Unicode
CONTINUATION, TEMPERATURE = 500, 0.8  # characters that predict adds, and how boldly


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary positions. x is [batch, heads, time, width]; turns holds the cosines and the signed sines."""
    return x * turns[0] + x.roll(x.shape[-1] // 2, -1) * turns[1]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 3 * width, bias=False), nn.Linear(3 * width, width, bias=False)
        self.recall = nn.Parameter(torch.linspace(0, 1, width))

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q, turns), rotate(k, turns), v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        h = self.norm2(x)
        h = h + self.recall * (F.pad(h, (0, 0, 1, -1)) - h)  # some of the character before: spelling is mostly local
        return x + self.dropout(self.down(F.gelu(self.up(h))))


class Decoder(nn.Module):
    turns: Tensor

    def __init__(
        self, outputs: int, context: int, width: int = 128, depth: int = 3, heads: int = 4, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise UserError("model.width must be a multiple of twice model.heads")
        self.embedding = nn.Embedding(outputs, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, outputs)
        self.embedding.weight = self.head.weight
        angles = torch.arange(context)[:, None] * 1000 ** -torch.linspace(0, 1, width // heads // 2)
        turns = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)])
        self.register_buffer("turns", turns, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.turns[:, : ids.shape[1]])
        return self.head(self.norm(x))


@dataclass
class Windows(Batched):
    """The text, cut into consecutive windows. Labels past its end are ignored, so every character counts once."""

    ids: np.ndarray
    context: int

    def __len__(self) -> int:
        return -(-(len(self.ids) - 1) // self.context)

    def __getitems__(self, indices: Any) -> tuple[Tensor, Tensor]:
        places = np.asarray(indices)[:, None] * self.context + np.arange(self.context + 1)
        ids = torch.from_numpy(self.ids.take(places, mode="clip").astype(np.int64))
        return ids[:, :-1], ids[:, 1:].masked_fill(torch.from_numpy(places[:, 1:] >= len(self.ids)), -100)


def code_points(path: Path | None, encoding: str) -> Iterator[np.ndarray]:
    """In pieces, with plain line ends and no byte order mark."""
    if path is None:
        from pydoc_data.topics import topics

        sample = "".join(topics[name] for name in ("types", "specialnames", "compound"))
        yield np.frombuffer(sample.encode("utf-32-le"), np.uint32)
        return
    if not path.is_file():
        raise UserError(f"there is no file at {path}")
    if path.stat().st_size > LARGEST:
        raise UserError(f"{path} is above the limit of {LARGEST // 2**30} GiB")
    try:
        with path.open(encoding=encoding) as file:
            while piece := file.read(2**22):
                yield np.frombuffer(piece.replace("\ufeff", "").encode("utf-32-le"), np.uint32)
    except (UnicodeError, LookupError) as failure:
        hint = "set task.encoding, such as cp1252 or utf-16"
        raise UserError(f"{path} is not {encoding} text ({failure}); {hint}") from None


@dataclass
class Text(Task):
    path: str | None = None
    context: int = 64
    encoding: str = "utf-8"

    def read(self) -> tuple[Windows, Windows]:
        path = Path(self.path) if self.path else None
        counts = np.zeros(CODE_POINTS, int)
        for piece in code_points(path, self.encoding):
            counts += np.bincount(piece, minlength=CODE_POINTS)
        present = "".join(map(chr, np.flatnonzero(counts)))
        if counts.sum() < 20 * self.context or len(present) < 2:
            needs = f"it needs {20 * self.context}, of two or more"
            raise UserError(f"{path} has {counts.sum()} characters of {len(present)} kinds; {needs}")
        alphabet = self.facts.setdefault("target", present)
        if new := set(present) - set(alphabet):
            raise UserError(f"the earlier run has no character {min(new)!r}; pass fresh=[embedding,head]")
        table = np.zeros(CODE_POINTS, np.min_scalar_type(len(alphabet) - 1))
        table[list(map(ord, alphabet))] = np.arange(len(alphabet))
        ids, end = np.empty(counts.sum(), table.dtype), 0
        for piece in code_points(path, self.encoding):
            start, end = end, end + len(piece)
            ids[start:end] = table[piece]
        sizes = {"outputs": len(alphabet), "context": self.context}
        self.facts |= {"sizes": sizes, "fingerprint": hashlib.sha256(ids.data).hexdigest()}
        print(f"{path or 'sample'}: {len(ids):,} characters of {len(alphabet)} kinds; the last tenth validates")
        cut = len(ids) * 9 // 10
        return Windows(ids[:cut], self.context), Windows(ids[cut:], self.context)

    def metrics(self, totals: Tensor) -> dict[str, float]:
        return {"accuracy": super().metrics(totals)["accuracy"]}

    def predict(self, model: nn.Module, input: Path) -> str:
        """The input holds a prompt, and the output is that prompt continued."""
        alphabet = self.facts["target"]
        prompt = "".join(chr(c) for piece in code_points(input, self.encoding) for c in piece)
        if unseen := set(prompt) - set(alphabet):
            print(f"the model skips characters that it never saw: {''.join(sorted(unseen))!r}")
        if not (ids := [alphabet.index(character) for character in prompt if character not in unseen]):
            raise UserError(f"{input} holds no prompt in the model's alphabet")
        dice = torch.Generator().manual_seed(0)
        for _ in range(CONTINUATION):
            scores = model(torch.tensor([ids[-self.context :]], device=device_of(model)))[0, -1].cpu()
            ids.append(int((scores / TEMPERATURE).softmax(0).multinomial(1, generator=dice)))
        return prompt + "".join(alphabet[i] for i in ids[-CONTINUATION:])


@check(explained_by=["validation_overlap"])
def repeated_text(probe: Probe, error_above: float = 0.25) -> Findings:
    """Passages of the last tenth also stand earlier, at any offset."""
    train, val = (getattr(data, "dataset", None) for data in (probe.train_data, probe.val_data))
    if isinstance(train, Windows) and isinstance(val, Windows) and len(val.ids) > 256:
        passages = [val.ids[at : at + 256].tobytes() for at in np.linspace(0, len(val.ids) - 256, 20, dtype=int)]
        pieces = (train.ids[at : at + 2**24 + 256].tobytes() for at in range(0, len(train.ids), 2**24))
        found = {index for piece in pieces for index, passage in enumerate(passages) if passage in piece}
        if len(found) > error_above * len(passages):
            message = f"{len(found)} of {len(passages)} sampled validation passages are also in training, so the splits overlap"
            yield error(message, "the last tenth of the text", "remove the repeated text")
