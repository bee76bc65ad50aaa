"""Moved to common.clicks."""

from argparse import Namespace

from common.clicks import data
from common.clicks.cache import Data, cached
from common.clicks.encoder import Encoder
from common.clicks.rows import Arrays, Rows, Store, select
from common.tables.options import Sources

__all__ = ["Arrays", "Data", "Encoder", "Rows", "Store", "cached", "held_out", "select"]


def held_out(raw: Store, args: Namespace, has_valid_data: bool) -> data.HeldOut:
    fraction = 0 if has_valid_data else args.valid_fraction
    sources = Sources(None, valid_fraction=fraction, split=args.split, split_seed=args.split_seed)
    return data.held_out(raw.open(), sources)
