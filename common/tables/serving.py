"""Using a trained model from Python. Rows go through the code of --predict, and the answer stays in memory."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from common import log
from common.errors import InputError
from common.hardware import Hardware
from common.tables.options import ReadOptions
from common.tables.predictions import Collected, Target
from common.tables.typed import Frame, Source

Answer = dict[str, np.ndarray]  # the columns of the prediction file
Write = Callable[[Target, Source, ReadOptions], None]  # of a prediction for each row of the source
Location = str | os.PathLike[str]


@contextmanager
def quietly() -> Iterator[None]:
    """Nothing is printed, and a file that cannot be read is an InputError, as on the command line."""
    try:
        with log.muted():
            yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


@contextmanager
def loading(device: str | torch.device) -> Iterator[Hardware]:
    """Making a model draws its starting weights, so the caller's random state is put back afterwards."""
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InputError("torch sees no GPU. Check the driver and the torch build, or load on the CPU")
    with quietly(), torch.random.fork_rng([]):
        yield Hardware(torch.device(device))


def as_source(rows: Any, single_name: str | None = None) -> Source:
    return os.fspath(rows) if isinstance(rows, str | os.PathLike) else Frame(rows, single_name)


class Model:
    """What `load` returns. `write` is what --predict calls, and `single_name` the column that a plain list fills.

    Calls from several threads take turns.
    """

    def __init__(self, write: Write, single_name: str | None = None) -> None:
        self._write = write
        self._single_name = single_name
        self._lock = threading.Lock()

    def predict(self, rows: Any, **reading: Any) -> Answer:
        """`rows` is a path, a mapping of columns, a frame or a list. `reading` are flags such as delimiter=";"."""
        source = as_source(rows, self._single_name)
        return self._collect(lambda target: self._write(target, source, ReadOptions(**reading)))

    def _collect(self, write: Callable[[Target], None]) -> Answer:
        collected = Collected()
        with self._lock, quietly(), torch.no_grad():
            write(collected)
        return collected.columns()
