"""Moved to common.folder and common.tables.predictions."""

from common.folder import output_path
from common.tables.predictions import writer

__all__ = ["output_path", "writer"]
