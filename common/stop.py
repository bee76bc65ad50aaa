"""Requests to stop. A signal only sets a flag, which long loops poll at points where saving is safe."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from common import ranks
from common.errors import Stopped

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP]

_received: list[int] = []
_deadline = math.inf
_is_deadline_held = False
_in_step = False


def _note(number: int, frame: object) -> None:
    _received.append(number)


@contextmanager
def on_signals() -> Iterator[None]:
    global _deadline
    handled = list(SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        handled.remove(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        handled = []
    before = {number: signal.signal(number, _note) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()
        _deadline = math.inf


def is_catching() -> bool:
    return signal.getsignal(signal.SIGINT) is _note


def after_minutes(minutes: float) -> None:
    """Ask for a stop that long from now; 0 means never."""
    global _deadline
    _deadline = time.monotonic() + 60 * minutes if minutes else math.inf


def hold_deadline(is_held: bool) -> None:
    """A run holds it until it has something new to save. So even under a short limit, every start gets further."""
    global _is_deadline_held
    _is_deadline_held = is_held


@contextmanager
def in_step() -> Iterator[None]:
    """Marks the time in which all ranks run the same code, and so can agree on a stop at each check.

    They see a signal at different moments, and one that stopped alone would leave the others waiting.
    """
    global _in_step
    _in_step = True
    try:
        yield
    finally:
        _in_step = False


def check() -> None:
    """Raise Stopped if a signal has come or the time is up."""
    cause = None
    if _received:
        cause = signal.Signals(_received[0]).name
    elif time.monotonic() > _deadline and not _is_deadline_held:
        cause = "--max_minutes"
    due = ranks.total(bool(cause)) if _in_step else (cause and ranks.rank() == 0)
    if due:
        raise Stopped(f"stopped by {cause or 'another rank'}")
