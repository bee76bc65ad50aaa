"""A bidirectional GRU over the real tokens of a batch."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from common.kernels.linear import linear, prefers_onednn
from common.kernels.ragged import Layout


def summed_gru(gru: nn.GRU, x: Tensor, layout: Layout) -> Tensor:
    """(T, C) -> (T, C): the sum of the two directions of a bidirectional `gru` that is as wide as its input."""
    orders, sizes = layout.timeline
    if x.is_cpu and gru.num_layers == 1 and gru.bias:
        both_ways = x.index_select(0, orders.flatten()).view(2, *x.shape)
        states = _in_one_loop(gru, both_ways, sizes)
    else:
        gru.flatten_parameters()
        in_order = x.index_select(0, orders[0]).to(gru.all_weights[0][0])
        with torch.autocast(x.device.type, enabled=False):  # under autocast, cuDNN would compute in float16
            packed, _ = gru(PackedSequence(in_order, torch.tensor(sizes)))
        states = packed.data.view(len(x), 2, -1).transpose(0, 1)  # (2, T, C)
        orders = orders[:1].expand(2, -1)  # torch gives both directions in the forward order
    return states.new_zeros(x.shape).index_add_(0, orders.flatten(), states.flatten(0, 1))


def _in_one_loop(gru: nn.GRU, x: Tensor, sizes: list[int]) -> Tensor:
    """(2, T, C) -> (2, T, C). Torch's GRU, but with both directions in one loop.

    Its own CPU loop also fills a gradient as large as the whole input at every step.
    """
    pairs = zip(*gru.all_weights, strict=True)  # each parameter, forwards and backwards
    w_input, w_hidden, b_input, b_hidden = map(torch.stack, pairs)
    w_hidden = w_hidden.mT.contiguous()
    b_hidden = b_hidden[:, None]
    channels = x.shape[2]
    gates_and_new = [2 * channels, channels]
    h = x.new_zeros(2, sizes[0], channels)
    if prefers_onednn(x[0], w_input[0]):
        projections = torch.stack(list(map(linear, x, w_input, b_input)))
    else:
        projections = torch.baddbmm(b_input[:, None], x, w_input.mT)  # (2, T, 3 C)
    states = []
    for size, projected in zip(sizes, projections.split(sizes, 1), strict=True):
        if size < h.shape[1]:  # some texts have ended
            h = h[:, :size]
        x_gates, x_new = projected.split(gates_and_new, 2)
        h_gates, h_new = torch.baddbmm(b_hidden, h, w_hidden).split(gates_and_new, 2)
        reset, keep = (x_gates + h_gates).sigmoid().chunk(2, 2)
        candidate = torch.addcmul(x_new, reset, h_new).tanh()
        h = candidate.lerp(h, keep)
        states.append(h)
    return torch.cat(states, 1)
