"""Moved to common.tables."""

from argparse import Namespace
from collections.abc import Collection
from typing import cast

from common.tables import dialect
from common.tables.columns import name_key
from common.tables.dialect import Dialect
from common.tables.options import FLAGS, ReadOptions, add_flags
from common.tables.text import TextFile

__all__ = ["FLAGS", "Dialect", "add_flags", "name_key", "sniff"]


def sniff(file: TextFile, args: Namespace, known: Collection[str]) -> Dialect:
    return dialect.sniff(file, cast(ReadOptions, args), known)  # the flags have the options' names
