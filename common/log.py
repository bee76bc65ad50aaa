"""Messages: whole flushed lines for files and pipes, and a progress line besides for a terminal."""

import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO, TypeVar

from common import ranks, stop

Item = TypeVar("Item")
CLEAR_LINE = "\r\x1b[K"
CONTROL_CHARACTER = re.compile("[\x00-\x08\n-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")

_muted = ContextVar("muted", default=False)
_silent = False
_path: Path | None = None
_backlog: list[str] = []  # lines from before the run's folder was ready
_progress_shown = False


def reset(silent: bool = False) -> None:
    global _silent, _path
    _silent = silent or ranks.rank() > 0
    _path = None
    _backlog.clear()


@contextmanager
def muted() -> Iterator[None]:
    """This thread's messages go nowhere, except that its warnings become Python's."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def copy_to(path: Path) -> None:
    """Append every message, earlier ones included, to a file."""
    global _path
    _path = path
    _write_backlog()


def info(*lines: str) -> None:
    for line in lines:
        _say(line, None if _silent else sys.stdout)


def warn(message: str) -> None:
    if _muted.get():
        warnings.warn(message, stacklevel=2)
    _say(f"WARNING: {message}", None if _silent else sys.stderr)


def error(message: str) -> None:
    _say(f"error: {message}", sys.stderr)


def fields(values: Mapping[str, object]) -> str:
    """`name=value` pairs for one line, without those that are None."""
    pairs = []
    for name, value in values.items():
        if isinstance(value, float):
            pairs.append(f"{name}={value:.5g}")
        elif value is not None:
            pairs.append(f"{name}={value}")
    return " ".join(pairs)


def scores(found: Mapping[str, object], rival: str, baseline: Mapping[str, object]) -> None:
    info(f"{fields(found)} | baseline ({rival}): {fields(baseline)}")


def counted(items: Sequence[Item], label: str, unit: str = "batches") -> Iterator[Item]:
    """Yield the items, and show the progress through them."""
    progress = Progress(label, len(items), unit)
    for done, item in enumerate(items):
        progress.update(done)
        yield item


class Progress:
    """A long piece of work. Each update is also a point at which the command can be stopped."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self.label = label
        self.total = total
        self.unit = unit
        self.done_before = done
        self.started = time.monotonic()
        self.shown = self.started

    def update(self, done: float) -> None:
        global _progress_shown
        stop.check()
        now = time.monotonic()
        if now - self.shown < 0.25 or _silent or _muted.get() or done <= self.done_before:
            return
        self.shown = now
        if sys.stderr and sys.stderr.isatty():
            rate = (done - self.done_before) / (now - self.started)
            seconds_left = max(self.total - done, 0) / rate
            minutes, seconds = divmod(round(seconds_left), 60)
            line = f"{self.label} {done:,.0f}/{self.total:,}, {rate:,.1f} {self.unit}/s, {minutes}:{seconds:02} left"
            room = shutil.get_terminal_size().columns - 1
            _print(CLEAR_LINE + line[-room:], sys.stderr)
            _progress_shown = True


def _say(line: str, stream: TextIO | None) -> None:
    global _progress_shown
    if _muted.get():
        return
    line = CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], line)  # a label must not steer the terminal
    if _progress_shown:
        _print(CLEAR_LINE, sys.stderr)
        _progress_shown = False
    if stream:
        _print(line + "\n", stream)
    _backlog.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
    _write_backlog()


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:  # whoever was reading has gone, which is no reason to lose the run
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write_backlog() -> None:
    if _path:  # a full disk is reported by the next save
        with suppress(OSError), _path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(_backlog)
        _backlog.clear()
