"""A run's learning curves, as metrics.csv, TensorBoard events and curves.png, and the times of its steps."""

import importlib.util
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from common import files, log

COLOURS = {"train": "C0", "valid": "C1"}
PROFILED_STEPS = 20  # a trace of a whole run would not fit in memory


class Metrics:
    """Rows of named numbers. `rows` goes into the checkpoint, so that a resume drops the rows it will repeat."""

    def __init__(self, folder: Path | None, columns: list[str], rows: list[dict[str, str]]) -> None:
        self.folder = folder
        self.rows = rows
        self.columns = list(rows[-1]) if rows else ["step", *columns, "seconds"]
        self.board: Any = None

    def open_board(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self.folder:
            self.board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def rewrite(self) -> None:
        if self.folder:
            header = ",".join(self.columns) + "\n"
            files.write_text(self.folder / "metrics.csv", header + "".join(map(self._line, self.rows)))

    def _line(self, row: Mapping[str, str]) -> str:
        return ",".join(row.get(name, "") for name in self.columns) + "\n"

    def add(self, row: Mapping[str, float | None]) -> None:
        """A name that is new becomes a column."""
        log.info(log.fields(row))
        new_names = [name for name in row if name not in self.columns]
        if new_names:
            self.columns[-1:-1] = new_names  # "seconds" stays last
            self.rewrite()
        cells = {name: f"{value:.10g}" for name, value in row.items() if value is not None}
        self.rows.append(dict.fromkeys(self.columns, "") | cells)
        if self.folder:
            path = self.folder / "metrics.csv"
            with files.writing(path), path.open("a") as file:
                file.write(self._line(self.rows[-1]))

    def add_events(self, step: int, scalars: Mapping[str, float | None]) -> None:
        for name, value in scalars.items():
            if self.board and value is not None:
                self.board.add_scalar(name, value, step)

    def close(self) -> None:
        if self.board:
            self.board.close()

    def plot(self, baseline: Mapping[str, float | None], best_step: int) -> None:
        """A panel for each of the first three quantities, with its train_ and valid_ columns and the best step."""
        if not (self.folder and self.rows and importlib.util.find_spec("matplotlib")):
            return
        from matplotlib.figure import Figure

        columns_of: dict[str, list[str]] = {}
        for name in self.columns:
            part, _, quantity = name.partition("_")
            if part in COLOURS and any(row.get(name) for row in self.rows):
                columns_of.setdefault(quantity, []).append(name)
        quantities = list(columns_of)[:3]
        figure = Figure(figsize=(5 * len(quantities), 3.6), layout="constrained")
        for place, quantity in enumerate(quantities, 1):
            axes = figure.add_subplot(1, len(quantities), place, xlabel="step", ylabel=quantity)
            for name in columns_of[quantity]:
                steps = [int(row["step"]) for row in self.rows if row.get(name)]
                values = [float(row[name]) for row in self.rows if row.get(name)]
                colour = COLOURS[name.partition("_")[0]]
                axes.plot(steps, values, ".-", color=colour, markevery=math.ceil(len(steps) / 50), label=name)
            level = baseline.get(quantity)
            if level is not None:
                axes.set_ylim(axes.get_ylim())  # a baseline that is far off must not flatten the curves
                axes.axhline(level, color="grey", linestyle="--", label=f"baseline, {level:.3g}")
            axes.axvline(best_step, color="grey", linestyle=":", label="best step")
            axes.legend()
        with files.atomic(self.folder / "curves.png") as file:
            figure.savefig(file, format="png", dpi=120)


class StepTimer:
    """With a `trace` path, the first steps are profiled too."""

    def __init__(self, trace: Path | None) -> None:
        self.trace = trace
        self.warm = False
        self.steps = 0
        self.examples = 0
        self.seconds = 0.0
        self.profiler: torch.profiler.profile | None = None

    @contextmanager
    def measuring(self, examples: int, steps: int) -> Iterator[None]:
        if self.trace and not self.warm:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it announces itself on stderr, even under --silent
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        self.latest_examples = examples  # which the block may correct
        started = time.perf_counter()
        yield
        self.latest_seconds = time.perf_counter() - started
        if self.warm:  # the first step pays for allocations, and is left out
            self.steps += steps
            self.examples += self.latest_examples
            self.seconds += self.latest_seconds
        self.warm = True
        if self.steps + 1 >= PROFILED_STEPS:
            self.report_profile()

    def rates(self) -> dict[str, float | None]:
        return {
            "seconds_per_step": self.seconds / self.steps if self.steps else None,
            "examples_per_second": self.examples / self.seconds if self.steps else None,
        }

    def report_profile(self) -> None:
        profiler = self.profiler
        if not (profiler and self.trace):
            return
        self.profiler = None
        profiler.stop()
        log.info(*profiler.key_averages().table(sort_by="cpu_time_total", row_limit=10).splitlines())
        partial = self.trace.with_name(".trace.json.partial")
        with files.writing(self.trace):
            profiler.export_chrome_trace(str(partial))
            partial.replace(self.trace)
        log.info(f"wrote {self.trace}")
