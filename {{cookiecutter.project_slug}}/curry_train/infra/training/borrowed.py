"""A weight that holds no values, and fetches them for each operation that reads it.

With these, one rank can run and check a model whose weights lie in shards on all of them. Views and casts stay
borrowed, so that autograd saves the means to fetch a weight and not the weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
View = Callable[[Tensor], Tensor]


@dataclass
class Loan:
    """The values that a weight and its views share."""

    fetch: Callable[[], Tensor]
    changed: Tensor | None = None  # a write goes to a copy of its own, never to the shards

    def values(self) -> Tensor:
        return self.fetch() if self.changed is None else self.changed


class Borrowed(Tensor):
    like: Tensor  # on the meta device, with its shape, strides and type
    loan: Loan
    views: tuple[View, ...]  # from the loan's values to its own

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, loan: Loan, views: tuple[View, ...] = ()) -> "Borrowed":
        offset: Any = like.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device)
        self.like = like
        self.loan = loan
        self.views = views
        return self

    def whole(self) -> Tensor:
        return _viewed(self.loan.values(), self.views)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy(force=force)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        is_borrowed = isinstance(values, Borrowed)
        self.loan = values.loan if is_borrowed else Loan(values.detach)  # type: ignore[attr-defined]
        self.views = values.views if is_borrowed else ()  # type: ignore[attr-defined]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Borrowed):
            if func in (aten.detach.default, aten.alias.default):
                return Borrowed(first.like, first.device, first.loan, first.views)
            if func.is_view:
                return first._view(lambda tensor: func(tensor, *args[1:], **kwargs))
            if func is aten._to_copy.default and first.loan.changed is None:
                return first._copy(kwargs)
            if func is aten.copy_.default and first._can_share(args[1]):
                first._share(args[1])
                return first

        for tensor in _written_by(func, args, kwargs):
            if tensor.loan.changed is None:
                tensor.loan.changed = tensor.loan.fetch().clone()
        args, kwargs = tree_map_only(Borrowed, Borrowed.whole, (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, view: Callable[[Tensor], Any]) -> Any:
        likes = view(self.like)
        if isinstance(likes, Tensor):
            return Borrowed(likes, self.device, self.loan, (*self.views, view))
        return [self._view(lambda tensor, part=part: view(tensor)[part]) for part in range(len(likes))]  # type: ignore[misc]

    def _as_it_is_now(self) -> Callable[[], Tensor]:
        """For one that has not been written to. Later writes do not show in what this gives."""
        fetch = self.loan.fetch
        views = self.views
        return lambda: _viewed(fetch(), views)

    def _copy(self, options: dict[str, Any]) -> "Borrowed":
        source = self._as_it_is_now()
        like = aten._to_copy(self.like, **options | {"device": self.like.device})
        device = options.get("device") or self.device
        return Borrowed(like, device, Loan(lambda: aten._to_copy(source(), **options)))

    def _can_share(self, other: Any) -> bool:
        if not isinstance(other, Borrowed) or other.loan.changed is not None or self.views:
            return False
        return (other.shape, other.stride(), other.dtype) == (self.shape, self.stride(), self.dtype)

    def _share(self, other: "Borrowed") -> None:
        """Take another's values without fetching them, as when an experiment is undone."""
        source = other._as_it_is_now()
        device = self.device
        self.loan.fetch = lambda: source().to(device)
        self.loan.changed = None


def keep_only_the_gradients_norm(weight: Tensor) -> None:
    """A hook. Whole gradients would not fit, and the checks ask only whether each arrives and how large it is."""
    gradient = weight.grad
    if gradient is None or gradient.is_sparse or not gradient.numel():
        return
    precise = torch.promote_types(gradient.dtype, torch.float32)
    level = (torch.linalg.vector_norm(gradient.to(precise)) / gradient.numel() ** 0.5).to(gradient.dtype)
    like = torch.empty(gradient.shape, dtype=gradient.dtype, device="meta")
    weight.grad = Borrowed(like, gradient.device, Loan(lambda: level.expand(like.shape).contiguous()))


def _viewed(values: Tensor, views: tuple[View, ...]) -> Tensor:
    for view in views:
        values = view(values)
    return values


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Borrowed]:
    written = []
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            written += [tensor for tensor in tree_leaves(given) if isinstance(tensor, Borrowed)]
    return written
