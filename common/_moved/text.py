"""Moved to common.tables.text."""

from common.tables.text import MAX_LINE_BYTES, TextFile, parts

__all__ = ["MAX_LINE_BYTES", "TextFile", "parts"]
