"""Moved to common.upstream.pickles."""

from common.upstream.pickles import load, save

__all__ = ["load", "save"]
