"""Hogwild (Niu et al. 2011): processes that share a model's weights, and update them without locks."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from common import stop
from common.clicks.rows import Batch, Order
from common.clicks.scores import Tally, table
from common.errors import Diverged, Failure
from common.run import Run

# Takes the step of a number, and gives its batch, its logits and the figures to note.
Step = Callable[[int], tuple[Batch, Tensor, dict[str, Any]]]
ROUND_SECONDS = 0.5  # long enough to hide the pause between two rounds, and short enough to stop promptly


class Workers:
    def __init__(self, pipes: list[Connection]) -> None:
        self.pipes = pipes
        self.round_size = 4 * len(pipes)

    def learn(self, run: Run, order: Order, tally: Tally) -> None:
        """Take the stretch's remaining steps, in rounds. Between two, the workers are idle for a save."""
        while run.step < run.stretch_end:
            run.stop_if_asked()
            run.save_if_due()
            count = min(self.round_size, run.steps_allowed(), run.stretch_end - run.step)
            steps = range(run.step, run.step + count)
            with run.timed(sum(len(order(step)) for step in steps), count):
                for scored, figures in self.do(steps):
                    tally.add_table(torch.from_numpy(scored))
                    run.note(scored.shape[1], **figures)
            run.step += count
            steps_per_second = count / run.timer.latest_seconds
            self.round_size = max(len(self.pipes), math.ceil(ROUND_SECONDS * steps_per_second))

    def do(self, steps: range) -> list[Any]:
        """Each step's table for scoring, and its figures. The workers take the steps in turn."""
        results: dict[int, Any] = {}
        try:
            for number, pipe in enumerate(self.pipes):
                pipe.send([step for step in steps if step % len(self.pipes) == number])
            for pipe in self.pipes:
                answer = pipe.recv()
                if isinstance(answer, Diverged):
                    raise answer
                results |= answer
        except (EOFError, OSError):
            raise Failure("a hogwild worker died. Run the same command to go on from the last checkpoint") from None
        return [results[step] for step in steps]


@contextmanager
def start_workers(step: Step, count: int, model: torch.nn.Module, optimizer: Any) -> Iterator[Workers | None]:
    """Fork them, unless one is enough. They share the model and the optimizer's sums."""
    if count == 1:
        yield None
        return
    model.share_memory()
    if optimizer.state:
        optimizer.share_memory()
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
    for end in parent_ends:
        end.close()
    for signal_number in stop.SIGNALS:  # a scheduler signals every process, and saving is the parent's job
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            steps = pipe.recv()
            try:
                results = {}
                for own in steps:
                    batch, logits, figures = step(own)
                    results[own] = table(logits, batch), {name: float(value) for name, value in figures.items()}
                pipe.send(results)
            except Diverged as error:
                pipe.send(error)
