"""English prose as character ids, and the language models that read it."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .examples import Split
from .models import Net, mlp

VOCAB = 128
CONTEXT = 32


@functools.cache
def characters() -> Tensor:
    prose = " ".join(" ".join(topics[name].split()) for name in ("types", "compound", "specialnames"))
    return torch.tensor(list(prose.encode("ascii", "ignore")))


def text(shift: int = 1) -> Split:
    """English prose in windows of characters, with targets `shift` places ahead."""
    windows = characters().unfold(0, CONTEXT + 2, CONTEXT + 2)[:2000].clone()
    x = windows[:, :CONTEXT]
    y = windows[:, shift : CONTEXT + shift]
    return x[:1600], y[:1600], x[1600:], y[1600:]


def padded_text() -> Split:
    """The same windows cut to 4-12 characters and padded with id 0."""
    x, y, vx, vy = text()

    def cut(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        length = torch.randint(4, 13, (len(a), 1))
        place = torch.arange(CONTEXT)
        return a * (place < length), b * (place < length - 1)

    return (*cut(x, y), *cut(vx, vy))


def token_loss(logits: Tensor, targets: Tensor, ignore_index: int = -100) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=ignore_index)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def gpt(attend: Callable[..., Tensor] = causal, embedding_std: float = 0.02, width: int = 48) -> Net:
    """A two-block decoder whose head shares the embedding matrix."""

    def run_block(m: Net, x: Tensor) -> Tensor:
        q, k, v = m.qkv(m.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + m.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + m.ffn(m.norm2(x))

    def run(m: Net, x: Tensor) -> Tensor:
        return m.head(m.norm(m.blocks(m.tokens(x) + m.places.weight[: x.shape[1]])))

    blocks = [
        Net(
            run_block,
            norm1=nn.LayerNorm(width),
            qkv=nn.Linear(width, 3 * width),
            out=nn.Linear(width, width),
            norm2=nn.LayerNorm(width),
            ffn=mlp(width, width, depth=1, act=nn.GELU),
        )
        for _ in range(2)
    ]
    model = Net(
        run,
        tokens=nn.Embedding(VOCAB, width),
        places=nn.Embedding(CONTEXT, width),
        blocks=nn.Sequential(*blocks),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, VOCAB, bias=False),
    )
    model.head.weight = model.tokens.weight
    nn.init.normal_(model.tokens.weight, std=embedding_std)
    nn.init.normal_(model.places.weight, std=0.02)
    return model


def attention_lm(weigh):
    """One hand-written attention head; `weigh(scores, lower_triangle)` gives its weights."""

    def run(m, x):
        h = m.embed(x) + m.places.weight[: x.shape[1]]
        q, k, v = m.qkv(h).chunk(3, -1)
        lower = torch.ones(x.shape[1], x.shape[1]).tril()
        h = h + weigh(q @ k.mT / 32**0.5, lower) @ v
        return m.fc(m.norm(h + m.ffn(h)))

    return Net(
        run,
        embed=nn.Embedding(VOCAB, 32),
        places=nn.Embedding(32, 32),
        qkv=nn.Linear(32, 96),
        ffn=mlp(32, 32, depth=1),
        norm=nn.LayerNorm(32),
        fc=nn.Linear(32, VOCAB),
    )


def language_model(mix, **parts):
    """A next-character model whose context comes from `mix(m, embeddings)`."""
    return Net(
        lambda m, x: m.head(mix(m, m.embed(x))), embed=nn.Embedding(VOCAB, 32), head=nn.Linear(32, VOCAB), **parts
    )


def char_rnn(outputs=VOCAB, finish=lambda scores: scores, cell=nn.GRU, **options):
    """A recurrent model that scores every position; `finish` is applied to its scores."""
    options.setdefault("batch_first", True)
    return Net(
        lambda m, x: finish(m.fc(m.rnn(m.embed(x))[0])),
        embed=nn.Embedding(VOCAB, 24),
        rnn=cell(24, 32, **options),
        fc=nn.Linear(64 if options.get("bidirectional") else 32, outputs),
    )


def bag(outputs=10, **options):
    """A classifier of `pixel_tokens`, which ignores their order."""
    return nn.Sequential(nn.EmbeddingBag(VOCAB, 32, **options), nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, outputs))
