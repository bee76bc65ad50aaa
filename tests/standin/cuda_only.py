"""The operators that torch has only for CUDA, or that take more types there, written out. `w` is a workspace."""

import torch

aten = torch.ops.aten


def gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    assert from_input.dtype == from_hidden.dtype == hidden.dtype, "the fused GRU cell needs one dtype"
    input_reset, input_keep, input_new = (from_input + input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = (from_hidden + hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    keep = (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new.lerp(hidden, keep), torch.cat([reset, keep, new, hidden, hidden_new], 1)


def gru_cell_backward(gradient, w, has_bias):
    reset, keep, new, hidden, hidden_new = w.chunk(5, 1)
    of_keep = gradient * (hidden - new) * keep * (1 - keep)
    of_new = gradient * (1 - keep) * (1 - new**2)
    of_reset = of_new * hidden_new * reset * (1 - reset)
    of_input = torch.cat([of_reset, of_keep, of_new], 1)
    of_hidden = torch.cat([of_reset, of_keep, of_new * reset], 1)
    return of_input, of_hidden, gradient * keep, of_input.sum(0), of_hidden.sum(0)


def lstm_cell(from_input, from_hidden, cell, input_bias, hidden_bias):
    admit, forget, new, show = (from_input + from_hidden + input_bias + hidden_bias).chunk(4, 1)
    w = torch.cat([admit.sigmoid(), forget.sigmoid(), new.tanh(), show.sigmoid()], 1)
    admit, forget, new, show = w.chunk(4, 1)
    next_cell = forget * cell + admit * new
    return show * next_cell.tanh(), next_cell, w


def lstm_cell_backward(of_output, of_next_cell, cell, next_cell, w, has_bias):
    admit, forget, new, show = w.chunk(4, 1)
    squashed = next_cell.tanh()
    if of_output is None:
        of_output = torch.zeros_like(squashed)
    total = of_output * show * (1 - squashed**2)
    if of_next_cell is not None:
        total = total + of_next_cell
    of_admit = total * new * admit * (1 - admit)
    of_forget = total * cell * forget * (1 - forget)
    of_new = total * admit * (1 - new**2)
    of_show = of_output * squashed * show * (1 - show)
    of_gates = torch.cat([of_admit, of_forget, of_new, of_show], 1)
    return of_gates, total * forget, of_gates.sum(0)


def softmax(x, dim, to_float):
    return aten._softmax(x.float() if to_float else x, dim, False)


def softmax_backward(gradient, y, dim, dtype):
    return aten._softmax_backward_data(gradient, y, dim, gradient.dtype).to(dtype)


OPERATORS = {
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_softmax": softmax,
    "_softmax_backward_data": softmax_backward,
}
