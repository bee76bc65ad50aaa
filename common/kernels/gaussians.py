"""The terms of a Gaussian kernel, without the tiny numbers on which a CPU is slow."""

from torch import Tensor

LOWEST_EXPONENT = -60  # exp(-60) is about 1e-26
LARGEST_SAFE_FACTOR = 1e14  # times 1e-26, this is still far below float32's precision


def gaussians(squares: Tensor, rates: Tensor) -> Tensor:
    """exp(-rates * squares), broadcast, but never below exp(-60). Neither argument may be negative."""
    exponents = squares * -rates
    if exponents.requires_grad and _may_hide_clamp(squares.detach(), rates.detach()):
        exponents.detach().clamp_(min=LOWEST_EXPONENT)  # which spares the backward pass a copy and a mask
    else:
        exponents.clamp_(min=LOWEST_EXPONENT)
    return exponents.exp_()


def _may_hide_clamp(squares: Tensor, rates: Tensor) -> bool:
    """If autograd does not see the clamp, a clamped term's gradient is exp(-60) times the factors, and not 0.

    That is harmless unless the factors are huge. On a GPU, looking at them would cost more than the clamp does.
    """
    if not (squares.is_cpu and squares.numel() and rates.numel()):
        return False
    return (1 + float(squares.max())) * (1 + float(rates.max())) < LARGEST_SAFE_FACTOR
