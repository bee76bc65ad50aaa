"""A process that has the two devices, and runs the scripts' `main` on request.

Nothing here imports torch before the guard is loaded.
"""

import ctypes
import importlib
import importlib.util
import multiprocessing
import os
import subprocess
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch


class Outcome(NamedTuple):
    status: int
    totals: Counter
    per_step: Counter  # the mean, without the first step, which also sets up the optimizer


def start(folder):
    """The guard is compiled into `folder`. Submit `run_main` to the result."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    library = folder / "guard.so"
    source = Path(__file__).with_name("guard.cpp")
    linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", source, f"-I{torch}/include", *linking, "-o", library]
    subprocess.run(command, check=True)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (library,))


def _set_up(library):
    ctypes.CDLL(library)
    importlib.import_module("tests.standin.patches").install()


def run_main(script, flags, folder):
    from common.run import Run
    from tests.standin.tensors import COUNTS, available

    steps = []
    timed = Run.timed

    @contextmanager
    def counted(*args):
        before = COUNTS.copy()
        with timed(*args):
            yield
        steps.append(COUNTS - before)

    os.chdir(folder)
    COUNTS.clear()
    with patch.object(Run, "timed", counted), patch("common.metrics.Metrics.plot"), available():
        status = importlib.import_module(script).main(flags)
    sums = sum(steps[1:], Counter())
    return Outcome(status, COUNTS.copy(), Counter({name: total / len(steps[1:]) for name, total in sums.items()}))
