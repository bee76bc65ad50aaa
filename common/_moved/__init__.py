"""The import paths and signatures of release 404238c, for programs that were written against it.

This folder is on `common.__path__`, so that `common.cells` still means `cells.py` here. Today's trainers use none
of these modules.
"""

import importlib
from collections.abc import Callable, Collection
from typing import Any

__all__ = ["released_names"]


def released_names(module: str, names: Collection[str]) -> Callable[[str], Any]:
    """A `__getattr__` for a package that has taken the name of a released module."""

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module 'common.{module}' has no attribute {name!r}")
        return getattr(importlib.import_module(f"common._moved.{module}"), name)

    return look_up
