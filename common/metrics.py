"""A run's learning curves, as metrics.csv, TensorBoard events and curves.png."""

import csv
import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import files, log

COLOURS = {"train": "C0", "valid": "C1"}


class Metrics:
    """Rows of named numbers. `lines` goes into the checkpoint, so that a resume drops the rows it will repeat."""

    def __init__(self, folder: Path | None, columns: Sequence[str]) -> None:
        self.folder = folder
        self.columns = columns
        self.lines: list[str] = []
        self.board: Any = None

    def rewrite(self, step: int, tensorboard: bool) -> None:
        """Bring the files in line with a run that is at this step."""
        if not self.folder:
            return
        header = ",".join(self.columns) + "\n"
        files.write_text(self.folder / "metrics.csv", header + "".join(self.lines))
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def add(self, row: Mapping[str, float | None]) -> None:
        log.info(log.fields(row))
        cells = ("" if cell is None else f"{cell:.10g}" for cell in map(row.get, self.columns))
        self.lines.append(",".join(cells) + "\n")
        if self.folder:
            path = self.folder / "metrics.csv"
            with files.writing(path), path.open("a") as file:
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
        columns_of: dict[str, list[str]] = {}
        for name in self.columns:
            part, _, quantity = name.partition("_")
            if part in COLOURS and any(row[name] for row in rows):
                columns_of.setdefault(quantity, []).append(name)
        quantities = list(columns_of)[:3]
        figure = Figure(figsize=(5 * len(quantities), 3.6), layout="constrained")
        for place, quantity in enumerate(quantities, 1):
            axes = figure.add_subplot(1, len(quantities), place, xlabel="step", ylabel=quantity)
            for name in columns_of[quantity]:
                steps = [int(row["step"]) for row in rows if row[name]]
                values = [float(row[name]) for row in rows if row[name]]
                colour = COLOURS[name.partition("_")[0]]
                axes.plot(steps, values, ".-", color=colour, markevery=math.ceil(len(steps) / 50), label=name)
            level = baseline.get(quantity)
            if level is not None:
                axes.axhline(level, color="grey", linestyle="--", label="baseline")
            axes.legend()
        with files.atomic(self.folder / "curves.png") as file:
            figure.savefig(file, format="png", dpi=120)
