"""Timing two ways of doing one thing."""

import statistics
import time
from collections.abc import Callable

import torch

__all__ = ["compare", "seconds"]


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
    print(
        f"{label}: plain {slow * 1e3:,.1f} ms, tuned {fast * 1e3:,.1f} ms, {slow / fast:.2f} times faster", flush=True
    )
