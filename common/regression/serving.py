"""Fitting a table from Python."""

from dataclasses import dataclass
from typing import Any

from common.errors import InputError
from common.regression.answers import write_predictions
from common.regression.fitted import Method, Network, Regression, require_room
from common.regression.reading import read_table
from common.tables import serving
from common.tables.options import ReadOptions
from common.tables.typed import Frame


@dataclass(frozen=True)
class Fitter:
    """What train_gp's `load` returns."""

    network: Network
    method: Method

    def fit(self, rows: Any, target: Any = None, *, ignore: Any = (), **flags: Any) -> serving.Model:
        """A model whose `predict` gives a "prediction" and a "std".

        `target` is a column's name, or its values, and otherwise the last column. `ignore` lists columns to leave out.
        `flags` are refine, seasons and blend, and those for reading a file.
        """
        source = serving.as_source(rows)
        if hasattr(target, "__len__") and not isinstance(target, str):
            if not isinstance(source, Frame):
                raise InputError("with a file, the target is the name of one of its columns")
            source = source.with_column("the target", target)
            target = len(source.names)
        method = self.method._replace(**{name: flags.pop(name) for name in Method._fields if name in flags})
        ignored = ignore if isinstance(ignore, str) else ",".join(ignore)
        with serving.quietly():
            data = read_table(source, ReadOptions(**flags), target and str(target), ignored)
            require_room(self.network, len(data.y))
            gp = Regression(self.network, data.x, data.y, *method)
        return serving.Model(lambda path, new, reading: write_predictions(path, gp, data.columns, new, reading))
