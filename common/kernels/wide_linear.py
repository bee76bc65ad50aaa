"""A linear layer for very wide inputs or outputs on a CPU: sparse where it can be, with gradient arrays reused."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from common.kernels.sparse import with_values


def wide_linear(x: Tensor, weight: Tensor, transposed: bool = False, at: Tensor | None = None) -> Tensor:
    """x @ weight.T, or x @ weight if `transposed`. `x` may be in CSR form.

    With a CSR tensor `at`, only the outputs at its entries are computed, and they come back as a vector.
    """
    if x.is_sparse_csr and x.requires_grad:
        raise NotImplementedError("a sparse input cannot have a gradient")
    if x.is_sparse_csr or at is not None or hasattr(weight, "kept_by"):
        return _WideLinear.apply(x, weight, transposed, at)
    return x @ (weight if transposed else weight.T)


class KeptGradients:
    """Arrays for the gradients of `wide_linear`, kept between steps, since a fresh one costs more than the product.

    Call `backward` inside `with kept:`, and clear the gradients as usual. Any other backward pass is not affected.
    """

    def __init__(self, parameters: Iterable[Any]) -> None:
        self.active = False
        self.arrays: dict[Tensor, Tensor] = {}
        for parameter in parameters:
            if parameter.is_cpu:
                parameter.kept_by = self

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        self.active = False

    def array_for(self, weight: Tensor) -> Tensor:
        if weight not in self.arrays:
            self.arrays[weight] = torch.empty_like(weight)
        return self.arrays[weight]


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

        kept = getattr(weight, "kept_by", None)
        if kept and kept.active and not weight._backward_hooks:  # a hook must be shown the gradient
            is_first_use = weight.grad is None
            if is_first_use:
                weight.grad = kept.array_for(weight)
            _weight_gradient(weight.grad, x, dy, ctx.transposed, add=not is_first_use)
            return dx, None, None, None
        fresh = torch.empty_like(weight)
        _weight_gradient(fresh, x, dy, ctx.transposed, add=False)
        return dx, fresh, None, None


def _weight_gradient(out: Tensor, x: Tensor, dy: Tensor, transposed: bool, add: bool) -> None:
    """Write or add dy.T @ x to `out`. Only the left factor of a product may be sparse."""
    if transposed:
        out = out.T
    if x.is_sparse_csr:
        out.T.addmm_(x.t().to_sparse_csr(), dy, beta=int(add))
    elif dy.is_sparse_csr:
        out.addmm_(dy.t().to_sparse_csr(), x, beta=int(add))
    else:
        out.addmm_(dy.T, x, beta=int(add))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b by the quickest CPU kernel for its shape."""
    if a.is_sparse_csr:
        return F.embedding_bag(
            a.col_indices(),
            b.detach(),
            a.crow_indices(),
            mode="sum",
            per_sample_weights=a.values(),
            include_last_offset=True,
        )
    if b.shape[1] > 4096 and b.T.is_contiguous():
        # As a 1 x 1 convolution this goes to oneDNN, which on AMD cores is twice as fast as MKL.
        image = b.T[None, :, None].permute(0, 3, 1, 2)
        filters = a[:, :, None, None]
        return F.conv2d(image, filters)[0, :, :, 0].detach()
    return a @ b


def in_memory_order(
    make: Callable[[list[Tensor]], torch.optim.Optimizer],
    parameters: Iterable[Tensor],
) -> torch.optim.Optimizer:
    """The optimizer `make(parameters)`, except that it sees a matrix stored column by column as its transpose.

    A fused optimizer would otherwise copy such a matrix at every step.
    """
    views = {parameter: parameter if parameter.is_contiguous() else parameter.detach().T for parameter in parameters}

    def hand_over_gradients(*_: object) -> None:
        for parameter, view in views.items():
            if view is not parameter:
                view.grad = None if parameter.grad is None else parameter.grad.T.contiguous()

    optimizer = make(list(views.values()))
    optimizer.register_step_pre_hook(hand_over_gradients)
    return optimizer
