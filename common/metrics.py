"""A run's learning curves, as metrics.csv, TensorBoard events and curves.png."""

import csv
import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import files, log

__all__ = ["Metrics"]


class Metrics:
    """Rows of named numbers. `lines` goes into the checkpoint, so that a resume drops the rows it will repeat."""

    def __init__(self, folder: Path | None, columns: Sequence[str]) -> None:
        self.folder, self.columns, self.lines = folder, columns, list[str]()
        self.board: Any = None

    def rewrite(self, step: int, tensorboard: bool) -> None:
        if self.folder:
            files.write_text(self.folder / "metrics.csv", "".join([",".join(self.columns) + "\n", *self.lines]))
        if self.folder and tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def add(self, row: Mapping[str, float | None]) -> None:
        log.info(log.fields(row))
        cells = (row.get(name) for name in self.columns)
        self.lines.append(",".join("" if cell is None else f"{cell:.10g}" for cell in cells) + "\n")
        if self.folder:
            with files.writing(self.folder / "metrics.csv"), (self.folder / "metrics.csv").open("a") as file:
                file.write(self.lines[-1])

    def add_events(self, step: int, scalars: Mapping[str, float | None]) -> None:
        for name, value in scalars.items():
            if self.board and value is not None:
                self.board.add_scalar(name, value, step)

    def close(self) -> None:
        if self.board:
            self.board.close()

    def plot(self, baseline: Mapping[str, float | None]) -> None:
        """A panel for each of the first three quantities, with its train_ and valid_ columns and the baseline."""
        if not (self.folder and self.lines and importlib.util.find_spec("matplotlib")):
            return
        from matplotlib.figure import Figure

        rows = list(csv.DictReader(self.lines, self.columns))
        panels: dict[str, list[str]] = {}
        for name in self.columns:
            if name.startswith(("train_", "valid_")) and any(row[name] for row in rows):
                panels.setdefault(name.partition("_")[2], []).append(name)
        panels = dict(list(panels.items())[:3])
        figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
        for place, (quantity, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), place, xlabel="step", ylabel=quantity)
            for name in names:
                steps, values = zip(*((int(row["step"]), float(row[name])) for row in rows if row[name]), strict=True)
                colour = "C0" if name.startswith("train_") else "C1"
                axes.plot(steps, values, ".-", color=colour, markevery=math.ceil(len(steps) / 50), label=name)
            if (level := baseline.get(quantity)) is not None:
                axes.axhline(level, color="grey", linestyle="--", label="baseline")
            axes.legend()
        with files.atomic(self.folder / "curves.png") as file:
            figure.savefig(file, format="png", dpi=120)
