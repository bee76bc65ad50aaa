"""Moved to common.tables.predictions."""

from common.tables.predictions import output_path, writer

__all__ = ["output_path", "writer"]
