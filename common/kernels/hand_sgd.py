"""A step of plain SGD on a small MLP, with the backward pass written out.

The layers are so small that autograd's bookkeeping and its separate gradients take a quarter of the time. Each layer
is a module with a weight `w` and a bias `b`, and the last has two outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.kernels.checks import do_the_same

Batch = Mapping[str, Tensor]


def plain_step(layers: Sequence[Any], batch: Batch, rate: float) -> Tensor:
    """The step that HandSGD replaces. Returns the logits from before the update."""
    x = batch["dense"]
    for layer in layers[:-1]:
        x = F.linear(x, layer.w, layer.b).relu_()
    logits = F.linear(x, layers[-1].w, layers[-1].b).diff()[:, 0].float()
    loss = F.binary_cross_entropy_with_logits(logits, batch["label"], batch["weight"], reduction="sum") / len(x)
    parameters = [parameter for layer in layers for parameter in (layer.w, layer.b)]
    for parameter in parameters:
        parameter.grad = None
    loss.backward()
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(parameter.grad, alpha=-rate)
    return logits


def stands_in_for(step: Callable[[Batch, float], Tensor], layers: Sequence[Any], batch: Batch) -> bool:
    """Whether the script's `step` is still exactly `plain_step`, which any edit to the model or the loss would end."""
    for layer in layers:
        if dict(layer.named_parameters()).keys() != {"w", "b"}:
            return False
        if any(not parameter.requires_grad or parameter._backward_hooks for parameter in layer.parameters()):
            return False
    return do_the_same(partial(step, batch, 0.0), partial(plain_step, layers, batch, 0.0))


class HandSGD:
    def __init__(self, model: nn.Module, layers: Sequence[Any]) -> None:
        self.model = model
        self.weights = [(layer.w, layer.b) for layer in layers]
        self.inputs = [torch.zeros(0)] * len(layers)  # of each layer, in the latest forward pass
        for k, layer in enumerate(layers):
            layer.register_forward_pre_hook(lambda _, inputs, k=k: self._note(k, *inputs))

    def _note(self, k: int, x: Tensor) -> None:
        self.inputs[k] = x

    @torch.no_grad()
    def step(self, batch: Batch, rate: float) -> Tensor:
        logits = self.model(batch)
        move = (batch["label"] - logits.sigmoid()) * batch["weight"] * (rate / len(logits))  # -rate x dloss/dlogit
        dy = torch.stack([-move, move], 1)
        for k in reversed(range(len(self.inputs))):
            x = self.inputs[k]
            w, b = self.weights[k]
            dx = (dy @ w).mul_(x.sign()) if k else dy  # back through the ReLU that made x
            w.addmm_(dy.T, x)
            b += dy.sum(0)
            dy = dx
        return logits
