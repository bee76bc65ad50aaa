"""Measuring time and memory."""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import torch

from common.kernels.linear import linear

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mkldnn_linear"}
PRODUCTS |= {"mkldnn_linear_backward_input", "mkldnn_linear_backward_weights"}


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


def _multiplications(name: str, shapes: list[list[int]]) -> int:
    if name.startswith("mkldnn"):  # its arguments are among (rows, inputs), (rows, outputs) and (outputs, inputs)
        matrices = [shape for shape in shapes if len(shape) >= 2]
        return math.prod(matrices[0][:-1]) * math.prod(matrices[-1])
    left, right = shapes[1:3] if "add" in name else shapes[:2]
    return math.prod(left) * right[-1]


def report_products(label: str, work: Callable[[], object], repeats: int = 3) -> None:
    """Print the share of the work's time that is dense products, and their rate beside that of a large one."""
    if torch.cuda.is_initialized():
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        whole = sum(seconds(work) for _ in range(repeats))
    taken = operations = 0.0
    for event in profile.key_averages(group_by_input_shape=True):
        name = event.key.removeprefix("aten::")
        if name in PRODUCTS:
            taken += event.cpu_time_total / 1e6
            operations += 2 * event.count * _multiplications(name, event.input_shapes)
    large = torch.randn(2048, 2048)
    limit = 2 * 2048**3 / min(seconds(lambda: linear(large, large)) for _ in range(5))
    rates = f"{operations / taken / 1e9:.0f} GFLOP/s, and a large one at {limit / 1e9:.0f}"
    print(f"{label}: dense products take {taken / whole:.0%} of the time, at {rates}", flush=True)


def peak_bytes(code: str, flags: Sequence[str] = ()) -> int:
    """The peak resident memory of a fresh Python that runs `code`, which must print nothing."""
    report = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    return 1024 * int(subprocess.check_output([sys.executable, "-c", f"{code}; {report}", *flags]))
