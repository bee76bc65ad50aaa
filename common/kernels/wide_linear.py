"""A linear layer for very wide inputs or outputs on a CPU: sparse where it can be, with gradient arrays reused."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.optim import Optimizer

from common.kernels.linear import linear, prefers_onednn
from common.kernels.sparse import with_values

_FILLED: ContextVar[set[Tensor] | None] = ContextVar("the weights whose kept gradient is in use", default=None)


def wide_linear(x: Tensor, weight: Tensor, transposed: bool = False, at: Tensor | None = None) -> Tensor:
    """x @ weight.T, or x @ weight if `transposed`. `x` may be in CSR form.

    A CSR tensor `at` asks for only the outputs at its entries, as a vector.
    """
    if x.is_sparse_csr and x.requires_grad:
        raise NotImplementedError("a sparse input cannot have a gradient")
    is_kept = hasattr(weight, "kept_gradient") and not torch.is_autocast_enabled("cpu")
    if at is not None or x.is_sparse_csr or is_kept:
        return _WideLinear.apply(x, weight, transposed, at)
    return linear(x, weight.T if transposed else weight)


def backward_into_kept(loss: Tensor) -> None:
    """loss.backward(), into the arrays of `wide_optimizer`. Any other backward pass is not affected by those."""
    token = _FILLED.set(set())
    try:
        loss.backward()
    finally:
        _FILLED.reset(token)


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, at: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, at)
        ctx.transposed = transposed
        matrix = weight if transposed else weight.T  # (inputs, outputs)
        if at is None:
            return _product(x, matrix)
        return torch.sparse.sampled_addmm(at, x, matrix, beta=0).values().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, at = ctx.saved_tensors
        if at is not None:
            dy = with_values(at, dy.contiguous())
        dx = None
        if ctx.needs_input_grad[0]:
            dx = _product(dy, weight.T if ctx.transposed else weight)
        if not ctx.needs_input_grad[1]:
            return dx, None, None, None

        filled = _FILLED.get()
        if filled is None or weight in filled or weight.grad is not None or not hasattr(weight, "kept_gradient"):
            gradient = torch.empty_like(weight)
        else:
            filled.add(weight)
            gradient = weight.kept_gradient.detach()  # a view that nothing else holds, which autograd need not copy
        _write_product(gradient.T if ctx.transposed else gradient, dy, x)
        return dx, gradient, None, None


def _write_product(out: Tensor, dy: Tensor, x: Tensor) -> None:
    """Write dy.T @ x to `out`. Only the left factor of a product may be sparse."""
    if x.is_sparse_csr:
        _write_product(out.T, x, dy)
    else:
        out.addmm_(dy.t().to_sparse_csr() if dy.is_sparse_csr else dy.T, x, beta=0)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. For a sparse `a`, embedding_bag is the quickest CPU kernel."""
    if a.is_sparse_csr:
        return F.embedding_bag(
            a.col_indices(),
            b.detach(),
            a.crow_indices(),
            mode="sum",
            per_sample_weights=a.values(),
            include_last_offset=True,
        )
    if not prefers_onednn(a, b.T):
        return a @ b
    if b.is_contiguous():  # oneDNN has one product for each layout of `b`, and would copy it for the other
        return torch.ops.aten.mkldnn_linear_backward_input([len(a), b.shape[1]], a.to_mkldnn(), b).to_dense()
    return F.linear(a.to_mkldnn(), b.T).to_dense()


def wide_optimizer(make: Callable[[list[Tensor]], Optimizer], parameters: Iterable[Any]) -> Optimizer:
    """The optimizer `make(parameters)`, with two savings for wide layers. Clear their gradients as usual.

    Arrays are set aside for the gradients of `wide_linear`, since a fresh one costs more than the product. And a matrix
    that is stored column by column is seen as its transpose, since a fused optimizer would copy it at every step.
    """
    views = {}
    for parameter in parameters:
        views[parameter] = parameter if parameter.is_contiguous() else parameter.detach().T
        if parameter.is_cpu:
            parameter.kept_gradient = torch.empty_like(parameter)

    def hand_over_gradients(*_: object) -> None:
        for parameter, view in views.items():
            if view is not parameter:
                view.grad = None if parameter.grad is None else parameter.grad.T.contiguous()

    optimizer = make(list(views.values()))
    optimizer.register_step_pre_hook(hand_over_gradients)
    return optimizer
