"""Moved to common.tables."""

from common.tables.cells import Chunk
from common.tables.numbers import MISSING, is_number, looks_like_time, may_be_thousands, numeric_share
from common.tables.vocabulary import Vocabulary

__all__ = ["MISSING", "Chunk", "Vocabulary", "is_number", "looks_like_time", "may_be_thousands", "numeric_share"]
