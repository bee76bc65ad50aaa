"""Moved to common.kernels."""

from common.kernels.dropout import dropout
from common.kernels.ranges import ranges

__all__ = ["dropout", "ranges"]
