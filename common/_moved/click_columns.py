"""Moved to common.clicks.columns."""

from argparse import Namespace
from collections.abc import Iterator

from common import cli
from common.clicks import columns
from common.clicks.columns import FLAGS, ColumnFlags, Schema, add_flags, labels, new_schema
from common.tables.cells import Chunk
from common.tables.options import ReadOptions

__all__ = ["FLAGS", "Schema", "add_flags", "choose", "labels", "new_schema", "read"]


def read(path: str | list[str], args: Namespace, schema: Schema) -> Iterator[Chunk]:
    return columns.read(path, cli.pick(ReadOptions, args), schema)


def choose(path: str, args: Namespace) -> Schema:
    return columns.choose(path, cli.pick(ReadOptions, args), cli.pick(ColumnFlags, args))
