"""Many a data set only looks up rows: `return self.x[index], self.y[index]`. Its batch can be taken in one piece.

To see that, `__getitem__` is given a stand-in for the index, which can do nothing but subscript a tensor. So code that
does any more with the index or a row stops there, and is then read one example at a time.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor


class DoesMore(BaseException):  # not an Exception, which a data set that skips bad examples would catch
    """The data set did something with a stand-in."""


def _refuse(*_: Any) -> NoReturn:
    raise DoesMore


class StandIn:
    """Whatever it has no method for raises. So do these, which every object has, or a library may try and get over."""

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __index__ = _refuse


class Row(StandIn):
    """The row of `table` that the index would have picked."""

    def __init__(self, table: Tensor) -> None:
        self.table = table

    __getattr__ = _refuse
    __class__ = property(_refuse)  # type: ignore[assignment]  # or isinstance(row, Tensor) would take the wrong branch


class Index(StandIn):
    __class__ = int  # type: ignore[assignment]  # so that isinstance(index, int) takes the branch that it would

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), _options: Any = None) -> Row:
        if function is Tensor.__getitem__:
            table, index = arguments
            if type(table) is Tensor and table.layout == torch.strided and type(index) is cls:
                return Row(table)
        raise DoesMore


def looked_up(dataset: Any, indices: Tensor) -> Any:
    """The batch that `default_collate` would make of these examples, or None if the data set does more than look up."""
    try:
        example = dataset[Index()]
        if type(example) is tuple:
            return [_rows(part, indices) for part in example]
        if type(example) is dict:
            return {key: _rows(part, indices) for key, part in example.items()}
        return _rows(example, indices)
    except (DoesMore, Exception):  # a fault of its own shows again when it is read by example
        return None


def _rows(row: Any, indices: Tensor) -> Tensor:
    if type(row) is not Row:
        raise DoesMore
    return row.table.index_select(0, indices.to(row.table.device))
