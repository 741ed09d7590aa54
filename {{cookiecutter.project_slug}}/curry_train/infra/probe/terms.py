"""The parts of a loss: each comparison of the model's scores with a target, stock or hand-written."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .trace import PRODUCTS, Op, Trace

STOCK = {  # the kind of target, and what the scores must be
    "cross_entropy": ("classes", "logits"),
    "nll_loss": ("classes", "log-probabilities"),
    "kl_div": ("classes", "log-probabilities"),
    "binary_cross_entropy_with_logits": ("binary", "logits"),
    "binary_cross_entropy": ("binary", "probabilities"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), ("values", "values")),
}
PAIRWISE = PRODUCTS | {"cdist", "pdist", "cosine_similarity", "pairwise_distance", "normalize", "norm", "linalg_norm"}


@dataclass(eq=False)
class Term:
    trace: Trace
    kind: str  # "classes", "binary" or "values"
    expects: str  # "logits", "log-probabilities", "probabilities" or "values"; empty for a hand-written loss
    scores: Tensor
    target: Tensor
    op: Op  # the stock loss; for a hand-written one, the head
    axis: int = 1  # of the classes

    @property
    def name(self) -> str:
        return self.op.name if self.expects else "the loss"

    @property
    def classes(self) -> int:
        return self.scores.shape[self.axis] if self.kind == "classes" else 2

    @cached_property
    def path(self) -> list[Op]:
        """The operations from the scores back to their heads."""
        maker = self.trace.maker(self.scores) if self.expects else self.op
        leading = maker.ancestors(lambda op: not op.layer and not op.body) if maker else []
        return [op for op in leading if op.learned and not op.body]

    @cached_property
    def heads(self) -> list[Op]:
        return [op for op in self.path if op in self.trace.heads]

    @cached_property
    def direct(self) -> bool:
        """Whether one head gives the scores, rather than a comparison of embeddings."""
        return len(self.heads) == 1 and not any(op.name in PAIRWISE and not op.layer for op in self.path)

    @cached_property
    def supervised(self) -> bool:
        """False when the target comes from a model too, as in distillation."""
        maker = self.trace.maker(self.target)
        return not (maker and maker.learned) and not self.target.requires_grad

    @cached_property
    def origin(self) -> str | None:
        """The one batch field that the target comes from."""
        maker = self.trace.maker(self.target)
        return next(iter(maker.sources)) if maker and self.supervised and len(maker.sources) == 1 else None

    @cached_property
    def field(self) -> str | None:
        """The origin, if the loss receives its values unchanged."""
        if self.origin is None:
            return None
        given, target = self.trace.fields[self.origin], self.target
        if given.numel() == target.numel() and given.flatten().to(target).equal(target.flatten()):
            return self.origin
        shifted = given.ndim > 1 and given.dtype == target.dtype == torch.long
        return self.origin if shifted and torch.isin(target[target >= 0], given).all() else None

    @property
    def labelled(self) -> bool:
        """Whether the target holds class numbers."""
        return self.kind == "classes" and not self.target.is_floating_point()

    @property
    def ignored(self) -> int:
        return self.op.kwargs.get("ignore_index", -100)

    @cached_property
    def counted(self) -> Tensor:
        """Which labels the loss counts, flat."""
        counted = self.target.flatten() != self.ignored
        if self.reduced and self.op.kwargs.get("weight") is None:
            return counted
        return counted & (self.rows(self.pull) != 0).any(1)

    @property
    def reduced(self) -> bool:
        """Whether the stock loss alone makes one number of it, with no mask or weights applied by hand."""
        return bool(self.expects) and not self.op.shape

    @cached_property
    def pull(self) -> Tensor:
        """The gradient of the whole loss at uninformed scores."""
        return self.gradient(self.blank, self.target)

    def gradient(self, scores: Tensor, target: Tensor) -> Tensor:
        with torch.enable_grad():
            scores = scores.detach().clone().requires_grad_()
            loss = self.trace.replay([(self.scores, scores), (self.target, target.detach())])(self.trace.result)
            return torch.autograd.grad(loss, scores)[0] if loss.requires_grad else torch.zeros_like(scores)

    def rows(self, scores: Tensor) -> Tensor:
        return scores.detach().movedim(self.axis, -1).reshape(-1, scores.shape[self.axis])

    @property
    def blank(self) -> Tensor:
        """The scores of a model that knows nothing."""
        value = {"log-probabilities": -math.log(self.classes), "probabilities": 0.5}.get(self.expects, 0.0)
        return self.scores.new_full((), value).expand_as(self.scores)

    @cached_property
    def blank_loss(self) -> float:
        return self.loss(self.blank)

    @cached_property
    def own_loss(self) -> float:
        if self.reduced and self.op.name != "kl_div":
            return float(self.op.out.detach())
        return self.loss(self.scores.detach())

    @property
    def average(self) -> Tensor:
        """The model's own mean scores for every example: what its bias alone predicts."""
        scores = self.scores.detach()
        if self.kind == "classes" and self.expects == "log-probabilities":
            return self.rows(scores).mean(0).log_softmax(0).view(-1, *[1] * (scores.ndim - 2)).expand_as(scores)
        axis = self.axis % scores.ndim if self.kind == "classes" or scores.ndim == 2 else None
        others = [dim for dim in range(scores.ndim) if dim != axis]
        return (scores.mean(others, keepdim=True) if others else scores).expand_as(scores)

    def given(self, head_output: Tensor) -> Tensor:
        """The scores that would follow from another output of the head."""
        return self.trace.replay([(self.heads[0].out, head_output)])(self.scores)

    @property
    def gain(self) -> float:
        """How much the operations after the head scale its output."""
        zero = torch.zeros_like(self.heads[0].out)
        return float((self.given(zero + 1) - self.given(zero)).abs().mean())

    @torch.no_grad()
    def loss(self, scores: Tensor) -> float:
        """The user's own loss on other scores."""
        if self.op.name == "kl_div":  # with the target's entropy added back, so that ratios mean the same
            target = self.target.exp() if self.op.kwargs.get("log_target") else self.target
            return float(F.cross_entropy(self.rows(scores).float(), self.rows(target).float()))
        if self.reduced:
            return float(self.op.func(scores.float(), self.target, **self.op.kwargs))
        return float(self.trace.replay([(self.scores, scores)])(self.trace.result))


def find_terms(trace: Trace) -> list[Term]:
    terms = []
    for op in trace.tail:
        if op.name in STOCK and op.learned and op.args[0].ndim:
            (kind, expects), (scores, target) = STOCK[op.name], op.args[:2]
            if kind == "values" and target.requires_grad and not scores.requires_grad:
                scores, target = target, scores
            axis = -1 if op.name == "kl_div" or scores.ndim == 1 else 1
            terms.append(Term(trace, kind, expects, scores, target, op, axis))
    taken = {head for term in terms for head in term.heads}
    by_hand = (_by_hand(trace, head) for head in trace.heads if head not in taken and head.out.requires_grad)
    return terms + [term for term in by_hand if term]


def _by_hand(trace: Trace, head: Op) -> Term | None:
    """Match a head with the one target that fits its shape."""
    after = {head}
    for op in trace.tail:
        if after.intersection(op.parents):
            after.add(op)
    size, units = head.out.numel(), head.shape[head.axis]
    unusual = ("_loss", "grad", "multinomial", "cumsum", "cumsumexp")
    if any(op.name.endswith(unusual) or math.prod(op.shape) > size for op in after):
        return None  # a stock margin loss, a derivative, a sampled action, a ranking, or pairs of examples
    compares = any(op.name in PAIRWISE for op in after - {head})
    met = {name for op in after for parent in op.parents if not parent.learned for name in parent.sources}
    candidates = [trace.fields[name] for name in met]
    for fits in (size,) if compares else (size, size // units):
        match [t for t in candidates if t.numel() == fits and (fits == size or t.dtype == torch.long)]:
            case [target] if fits == size:
                binary = bool(((target == 0) | (target == 1)).all())
                return Term(trace, "binary" if binary else "values", "", head.out, target, head, head.axis)
            case [target] if int(target.max()) < units:
                return Term(trace, "classes", "", head.out, target, head, head.axis)
    return None
