"""Work that must not meet a signal: RDKit takes Ctrl-C for itself within its calls, and then gives wrong answers."""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from typing import TypeVar

from common import log, stop
from common.errors import Failure

Item = TypeVar("Item")


def shielded(items: Iterator[Item]) -> Iterator[Item]:
    """The items, computed in a forked process. Only there can a signal be kept from every thread.

    Unless a command is catching the signals, they are computed here, so that no program is forked by its calls.
    """
    if not stop.is_catching():
        yield from items
        return
    reader, writer = Pipe(duplex=False)
    child = os.fork()
    if not child:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, stop.SIGNALS)
            reader.close()  # so that writing fails, and ends this process, if the parent is killed
            with log.muted(), suppress(OSError):
                try:
                    for item in items:
                        writer.send([item])
                    writer.send([])
                except Exception as error:
                    writer.send(error)
        finally:
            os._exit(0)
    writer.close()
    try:
        while message := reader.recv():
            if isinstance(message, Exception):
                raise message
            yield from message
    except EOFError:
        raise Failure("the process that converts molecules has died") from None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
