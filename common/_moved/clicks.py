"""Moved to common.clicks.data and common.clicks.encoder."""

from argparse import Namespace
from pathlib import Path

from common import cli
from common.clicks.cache import Data
from common.clicks.columns import ColumnFlags, Schema
from common.clicks.data import load_log
from common.clicks.encoder import encode, field_names, row_ids
from common.tables.options import ReadOptions, Sources

__all__ = ["encode", "field_names", "load", "row_ids"]


def load(cache: Path, args: Namespace, given: Schema | None = None) -> Data:
    return load_log(
        cache,
        cli.pick(Sources, args),
        cli.pick(ReadOptions, args),
        cli.pick(ColumnFlags, args),
        min_count=args.min_count,
        buckets=args.buckets,
        given=given,
    )
