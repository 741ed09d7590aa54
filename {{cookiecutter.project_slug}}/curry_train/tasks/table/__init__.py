"""The table starter: predict one column of a file from the others."""

from curry_train.tasks.table.task import MLP, Table

__all__ = ["MLP", "Table"]
