"""A bidirectional GRU on a CPU, with both directions in one loop.

T tokens, of which `sizes[t]` belong to step t, with the longest text first. C channels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from common.kernels.linear import linear


def in_both_directions(gru: nn.GRU, x: Tensor, sizes: list[int]) -> Tensor:
    """(2, T, inputs) -> (2, T, C): the states of a GRU of one layer, given the tokens in each direction's order."""
    pairs = zip(*gru.all_weights, strict=True)  # each parameter, forwards and backwards
    w_input, w_hidden, b_input, b_hidden = pairs
    projections = torch.stack(list(map(linear, x, w_input, b_input)))  # (2, T, 3 C)
    with torch.autocast("cpu", enabled=False):
        return _Recurrence.apply(projections.to(w_hidden[0]), torch.stack(w_hidden), torch.stack(b_hidden), sizes)


class _Recurrence(torch.autograd.Function):
    """Autograd would make twenty small operations of each step. Here all that can be is done for all steps at once."""

    @staticmethod
    def forward(ctx: Any, projections: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
        channels = weight.shape[2]
        gates_and_new = [2 * channels, channels]
        matrix = weight.mT.contiguous()
        bias = bias[:, None]
        h = projections.new_zeros(2, sizes[0], channels)
        steps = []
        for size, projected in zip(sizes, projections.split(sizes, 1), strict=True):
            before = h[:, :size]  # the other texts have ended
            x_gates, x_new = projected.split_with_sizes(gates_and_new, 2)
            h_gates, h_new = torch.baddbmm(bias, before, matrix).split_with_sizes(gates_and_new, 2)
            reset, keep = (x_gates + h_gates).sigmoid_().chunk(2, 2)
            candidate = torch.addcmul(x_new, reset, h_new).tanh_()
            h = candidate.lerp(before, keep)
            steps.append((h, before, h_new, reset, keep, candidate))
        states, *others = (torch.cat(parts, 1) for parts in zip(*steps, strict=True))
        ctx.save_for_backward(weight, *others)
        ctx.sizes = sizes
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor | None, ...]:
        weight, before, h_new, reset, keep, candidate = ctx.saved_tensors
        # The derivatives of a state by what goes into each gate's activation function.
        by_new = (1 - keep) * (1 - candidate.square())
        by_keep = (before - candidate) * keep * (1 - keep)
        by_reset = by_new * h_new * reset * (1 - reset)
        by_hidden = torch.stack([by_reset, by_keep, by_new * reset], 2)  # (2, T, 3, C)

        of_states = of_states.clone()  # each state's gradient gains what comes back from the next step
        totals, slopes, kept = (tensor.split(ctx.sizes, 1) for tensor in (of_states, by_hidden, keep))
        for t in range(len(totals) - 1, 0, -1):
            through_gates = (totals[t][:, :, None] * slopes[t]).flatten(2)
            totals[t - 1][:, : ctx.sizes[t]] += (totals[t] * kept[t]).baddbmm_(through_gates, weight)

        of_hidden = (of_states[:, :, None] * by_hidden).flatten(2)
        of_projections = of_hidden.clone()
        of_projections[..., -weight.shape[2] :] = of_states * by_new
        return of_projections, of_hidden.mT @ before, of_hidden.sum(1), None
