"""Moved to common.tables."""

from common.tables.cells import Chunk
from common.tables.numbers import MISSING, is_number, may_be_thousands, numeric_share
from common.tables.times import looks_like_time
from common.tables.vocabulary import Vocabulary

__all__ = ["MISSING", "Chunk", "Vocabulary", "is_number", "looks_like_time", "may_be_thousands", "numeric_share"]
