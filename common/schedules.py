"""Learning-rate schedules, as factors on the peak rate."""

import math

__all__ = ["one_cycle"]


def one_cycle(step: int, steps: int) -> float:
    """Up in a line over the first twentieth of the steps, then down to 0 along a cosine."""
    return min((step + 1) / (0.05 * steps + 1), (1 + math.cos(math.pi * step / steps)) / 2)
