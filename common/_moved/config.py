"""Moved to common.upstream.config."""

from common.upstream.config import as_flags, by_last_name, read

__all__ = ["as_flags", "by_last_name", "read"]
