"""Timing the training steps, and profiling the first few."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from common import files, log

PROFILED_STEPS = 20  # a trace of a whole run would not fit in memory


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
        started = time.perf_counter()
        yield
        self.latest_seconds = time.perf_counter() - started
        if self.warm:  # the first step pays for allocations, and is left out
            self.steps += steps
            self.examples += examples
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
        log.info(profiler.key_averages().table(sort_by="cpu_time_total", row_limit=10))
        partial = self.trace.with_name(".trace.json.partial")
        with files.writing(self.trace):
            profiler.export_chrome_trace(str(partial))
            partial.replace(self.trace)
        log.info(f"wrote {self.trace}")
