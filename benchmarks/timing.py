"""Measuring time and memory."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def compare(label: str, plain: Callable[[], object], tuned: Callable[[], object], rounds: int) -> None:
    """Print the ratio of median times. The two take turns, so that a busy spell of the machine slows both."""
    times = [(seconds(plain), seconds(tuned)) for _ in range(rounds + 1)][1:]
    slow, fast = map(statistics.median, zip(*times, strict=True))
    print(f"{label}: plain {slow * 1e3:,.2f} ms, tuned {fast * 1e3:,.2f} ms, ratio {slow / fast:.2f}", flush=True)


def peak_bytes(code: str, flags: Sequence[str] = ()) -> int:
    """The peak resident memory of a fresh Python that runs `code`, which must print nothing."""
    report = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    return 1024 * int(subprocess.check_output([sys.executable, "-c", f"{code}; {report}", *flags]))
