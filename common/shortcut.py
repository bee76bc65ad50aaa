"""Checking a shortcut that assumes something of the whole model, which an edit may have made untrue."""

from collections.abc import Callable

from torch import Tensor

from common import log

TOLERANCE = 1e-3  # of the plain result's size. Rounding stays far below it


def agrees(name: str, quick: Callable[[], Tensor], plain: Callable[[], Tensor]) -> bool:
    """Whether the shortcut gives what the plain way does. If it does not, or fails, the log says so."""
    expected = plain()
    try:
        found = quick()
        is_same = bool((found - expected).norm() <= TOLERANCE * expected.norm())
    except (RuntimeError, NotImplementedError):
        is_same = False
    if not is_same:
        log.info(f"{name} does not suit this model, so it is switched off")
    return is_same
