"""Requests to stop. A signal only sets a flag, which long loops poll at points where saving is safe."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from common.errors import Stopped

__all__ = ["after_minutes", "check", "on_signals"]

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]

_received: list[int] = []
_deadline = math.inf


@contextmanager
def on_signals() -> Iterator[None]:
    global _deadline
    handled = SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, lambda number, _: _received.append(number)) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()
        _deadline = math.inf


def after_minutes(minutes: float) -> None:
    """Ask for a stop that long from now; 0 means never."""
    global _deadline
    _deadline = time.monotonic() + 60 * minutes if minutes else math.inf


def check() -> None:
    if _received:
        raise Stopped(f"stopped by {signal.Signals(_received[0]).name}")
    if time.monotonic() > _deadline:
        raise Stopped("stopped by --max_minutes")
