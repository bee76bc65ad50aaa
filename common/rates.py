"""Learning-rate schedules. Each gives a factor on the peak rate from a step or an epoch, so a resume needs no state."""

import math
from collections.abc import Iterable

from torch.optim import Optimizer


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def linear_decay(step: int, steps: int) -> float:
    return 1 - step / steps


def cosine_decay(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def power_decay(step: int, speed: float, power: float) -> float:
    return (1 + speed * step) ** -power


def step_decay(step: int, milestones: Iterable[int], factor: float) -> float:
    """The rate is multiplied by `factor` at each milestone."""
    return factor ** sum(step >= milestone for milestone in milestones)


def warm_up(step: int, steps: float) -> float:
    return min(1, (step + 1) / max(steps, 1))


def one_cycle(step: int, steps: int) -> float:
    """Up in a line over the first twentieth of the steps, then down to 0 along a cosine."""
    return min(warm_up(step, 0.05 * steps + 1), cosine_decay(step, steps))


def cosine_restarts(epoch: int, length: int, growth: int) -> float:
    """Cosine cycles, each `growth` times as long as the one before (Loshchilov and Hutter 2017)."""
    while epoch >= length:
        epoch -= length
        length *= growth
    return cosine_decay(epoch, length)
