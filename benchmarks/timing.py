"""Measuring time and memory."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.kernels.linear import linear

with_mkl_alone = patch("common.kernels.linear._mkl_is_slow", lambda: False)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def compare(label: str, plain: Callable[[], object], tuned: Callable[[], object], rounds: int) -> None:
    """Print the ratio of median times. The two take turns, so that a busy spell of the machine slows both."""
    plain = with_mkl_alone(plain)  # a baseline may borrow the tuned model's layers, but not their kernel
    times = [(seconds(plain), seconds(tuned)) for _ in range(rounds + 1)][1:]
    slow, fast = map(statistics.median, zip(*times, strict=True))
    print(f"{label}: plain {slow * 1e3:,.2f} ms, tuned {fast * 1e3:,.2f} ms, ratio {slow / fast:.2f}", flush=True)


class ProductTimer(TorchDispatchMode):
    """Sums the time and the operations of the dense products."""

    seconds = 0.0
    operations = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name == "mkldnn_linear_backward":  # which calls two operators that a mode does not see
            x, _, weight, wanted = args
            multiplications = x.numel() * len(weight) * sum(wanted[:2])
        elif name == "mkldnn_linear_backward_input":
            multiplications = args[1].numel() * args[2].shape[1]
        elif name in ("linear", "mkldnn_linear"):
            multiplications = args[0].numel() * len(args[1])
        elif name in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
            left, right = args[1:3] if "add" in name else args[:2]
            multiplications = 0 if left.is_sparse_csr else left.numel() * right.shape[-1]
        else:
            multiplications = 0
        started = time.perf_counter()
        result = operator(*args, **kwargs or {})
        if multiplications:
            self.seconds += time.perf_counter() - started
            self.operations += 2 * multiplications
        return result


def report_products(label: str, work: Callable[[], object], rounds: int = 5) -> None:
    """Print the share of the work's time that is dense products, and their rate beside that of a large one."""
    if torch.cuda.is_initialized():
        return
    timer = ProductTimer()
    large = torch.randn(2048, 2048)
    whole = 0.0
    large_times = []
    for _ in range(rounds):
        whole += seconds(work)  # apart, since the timer slows down all else
        with timer:
            work()
        large_times += [seconds(lambda: linear(large, large)) for _ in range(3)]
    limit = 2 * len(large) ** 3 / statistics.median(large_times)
    rates = f"{timer.operations / timer.seconds / 1e9:.0f} GFLOP/s, and a large one at {limit / 1e9:.0f}"
    print(f"{label}: dense products take {timer.seconds / whole:.0%} of the time, at {rates}", flush=True)


def peak_bytes(code: str, flags: Sequence[str] = ()) -> int:
    """The peak resident memory of a fresh Python that runs `code`, which must print nothing."""
    report = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    return 1024 * int(subprocess.check_output([sys.executable, "-c", f"{code}; {report}", *flags]))
