"""Upstream's pickled data, read without letting it run code."""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.errors import InputError

# What numpy's own pickles call, under the module names of numpy 1 and 2.
_ALLOWED: dict[str, Any] = {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype, "_codecs.encode": str.encode}
for _package in ("numpy.core", "numpy._core"):
    _ALLOWED[f"{_package}.multiarray._reconstruct"] = np.zeros(1).__reduce_ex__(2)[0]
    _ALLOWED[f"{_package}.multiarray.scalar"] = np.float64().__reduce_ex__(2)[0]
    _ALLOWED[f"{_package}.numeric._frombuffer"] = np.zeros(1).__reduce_ex__(5)[0]


class _Ignored(dict[Any, Any]):
    """Stands in for an object that the reader has no use for."""

    def __init__(self, *_: object) -> None:
        pass


def load(path: Path, ignoring: Collection[str] = ()) -> dict[str, Any]:
    """A dict of plain values and numpy arrays. The classes and functions named in `ignoring` come back as dicts."""

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            full = f"{module}.{name}"
            if full not in _ALLOWED and full not in ignoring:
                raise InputError(f"{path} holds {full}, which is not plain data; loading it could run code")
            return _ALLOWED.get(full, _Ignored)

    with path.open("rb") as file:
        try:
            return dict(Restricted(file, encoding="latin1").load().items())
        except InputError:
            raise
        except Exception as error:  # broken bytes surface as almost any type
            raise InputError(f"{path} is damaged or is not a pickled dict") from error


def save(path: Path, content: object) -> None:
    with files.atomic(path) as file:
        pickle.dump(content, file)
