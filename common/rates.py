"""Learning-rate schedules that several trainers use. Each is a function of the step, so a resume needs no state."""

import math


def one_cycle(step: int, steps: int) -> float:
    """A factor on the peak rate: up in a line over the first twentieth of the steps, then down to 0 along a cosine."""
    rising = (step + 1) / (0.05 * steps + 1)
    falling = (1 + math.cos(math.pi * step / steps)) / 2
    return min(rising, falling)
