"""Hogwild (Niu et al. 2011): processes that share a model's weights, and update them without locks."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch

from common import stop
from common.errors import Diverged, Failure

Step = Callable[[int, bool], np.ndarray]  # from a step's number, and whether this is worker 0, to a table for scoring
ROUND_SECONDS = 0.5  # long enough to hide the pause between two rounds, and short enough to stop promptly


class Workers:
    """`round_size` is how many steps to give them next."""

    def __init__(self, pipes: list[Connection]) -> None:
        self.pipes = pipes
        self.round_size = 4 * len(pipes)

    def do(self, steps: range) -> np.ndarray:
        """The steps' tables, joined. The workers are idle again on return, so that a checkpoint is of one moment."""
        began = time.perf_counter()
        count = len(self.pipes)
        answers = self._ask(steps)
        for answer in answers:
            if isinstance(answer, Diverged):
                raise answer
        steps_per_second = len(steps) / (time.perf_counter() - began)
        self.round_size = count * max(1, math.ceil(ROUND_SECONDS * steps_per_second / count))
        in_order = [answers[k % count][k // count] for k in range(len(steps))]
        return np.concatenate(in_order, axis=1)

    def _ask(self, steps: range) -> list[Any]:
        answers = {}
        waiting: list[Any] = list(self.pipes)
        try:
            for number, pipe in enumerate(self.pipes):
                pipe.send(steps[number :: len(self.pipes)])
            while waiting:  # in any order, so that a dead worker is noticed at once
                ready: Any = wait(waiting)[0]
                answers[ready] = ready.recv()
                waiting.remove(ready)
        except (EOFError, OSError):
            raise Failure("a hogwild worker died. Run the same command to go on from the last checkpoint") from None
        return [answers[pipe] for pipe in self.pipes]


@contextmanager
def start_workers(step: Step, count: int) -> Iterator[Workers]:
    """Fork them. Whatever `step` updates must be in shared memory already."""
    context = multiprocessing.get_context("fork")
    pipes = []
    with ExitStack() as cleanup:
        for number in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            worker = context.Process(target=_work, args=(step, number, theirs, pipes), daemon=True)
            worker.start()
            theirs.close()
            cleanup.callback(worker.join)
            cleanup.callback(worker.kill)
        yield Workers(pipes)


def _work(step: Step, number: int, pipe: Connection, parent_ends: list[Connection]) -> None:
    """Do the steps that the parent sends, and end when the parent does."""
    torch.set_num_threads(1)  # first, or a forked process hangs in its first threaded operation
    torch.manual_seed(int(torch.randint(2**31, ())) + number)  # or all would draw the same dropout
    parent = os.getppid()
    for end in parent_ends:
        end.close()
    for signal_number in stop.SIGNALS:  # a scheduler signals every process, and saving is the parent's job
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            steps = pipe.recv()
            try:
                pipe.send([step(own, number == 0) for own in steps if os.getppid() == parent])
            except Diverged as error:
                pipe.send(error)
