"""Moved to common.tables.table and common.tables.columns."""

from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from common import cli
from common.tables import table
from common.tables.columns import find_column
from common.tables.options import ReadOptions
from common.tables.table import SUFFIXES

__all__ = ["SUFFIXES", "Table", "find_column"]


class Table(table.Table):
    def __init__(
        self,
        path: str | Path | list[str],
        args: Namespace,
        known: Collection[str] = (),
        suffixes: Collection[str] = SUFFIXES,
        ragged_after: int | None = None,
    ) -> None:
        super().__init__(path, cli.pick(ReadOptions, args), known, suffixes, ragged_after)
        self.decimal = args.decimal
