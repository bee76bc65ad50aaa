"""What the ads trainer shows of its network: its layers, a drawing, and the statistics of the debug types."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from common import log
from common.errors import Diverged


def _matrices(layer: nn.Module) -> list[Tensor]:
    return [weight for name, weight in layer.named_parameters() if name != "b"]


def _nodes(model: Any, dense: int) -> dict[str, str]:
    """A few words about each input and layer of an AdsMLP."""
    nodes = {}
    if dense:
        nodes["dense"] = f"input {dense}"
    if model.fields:
        nodes["fields"] = f"table {list(model.fields.weight.shape)}"
    for number, segment in enumerate(model.seg):
        nodes[f"seg.{number}"] = f"table {list(segment.table.shape)}"
    for number, layer in enumerate(model.fc):
        if hasattr(layer, "values"):  # in CSR form
            detail = f"{len(layer.values):,} non-zeros"
        else:
            detail = " ".join(str(list(weight.shape)) for weight in _matrices(layer))
        nodes[f"fc.{number}"] = f"{type(layer).__name__} {detail}"
    return nodes


def describe(model: Any, dense: int) -> str:
    """One line. `dense` is the number of numeric inputs."""
    return "; ".join(f"{name} {text}" for name, text in _nodes(model, dense).items())


def graphviz(model: Any, dense: int) -> str:
    nodes = _nodes(model, dense)
    layers = [name for name in nodes if name.startswith("fc.")]
    edges = [(name, "fc.0") for name in nodes if name not in layers]
    edges += pairwise([*layers, "logit"])
    if model.wide:
        edges.append(("fields", "logit"))
    lines = [f'  "{name}" [shape=box, label="{name}\\n{text}"];' for name, text in nodes.items()]
    lines += [f'  "{source}" -> "{target}";' for source, target in edges]
    return "\n".join(["digraph net {", *lines, "}\n"])


class Observer:
    """What the debug types add: a check of every activation and gradient, and statistics. It changes nothing."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.outputs: dict[str, Tensor] = {}
        for name, module in model.named_modules():
            if list(module.parameters(recurse=False)):
                module.register_forward_hook(lambda _, __, output, name=name: self._note(name, output))

    def _note(self, name: str, output: Tensor) -> None:
        self.outputs[name] = output.detach().clone()  # before ReLU overwrites it

    def check(self, batch: Mapping[str, Tensor], step: int) -> None:
        tensors = {f"the input {name}": tensor for name, tensor in batch.items()}
        tensors |= {f"the output of {name}": output for name, output in self.outputs.items()}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                tensors[f"the gradient of {name}"] = parameter.grad
        for what, tensor in tensors.items():
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            if not values.isfinite().all():
                raise Diverged(f"{what} is not finite at step {step}")

    def report(self, batch: Mapping[str, Tensor]) -> None:
        """Log statistics of the latest forward and backward pass, which was over this batch."""
        for number, layer in enumerate(self.model.fc):
            name = f"fc.{number}"
            if name in self.outputs:
                is_hidden = layer is not self.model.fc[-1]
                y = self.outputs[name].relu() if is_hidden else self.outputs[name]
                log.info(f"  {name}: {log.fields(_statistics(layer, y))}")
        bags = {}
        for number in range(len(self.model.seg)):
            bags[f"seg.{number}"] = batch[f"keys{number}"][batch[f"values{number}"] != 0]
        if self.model.fields:
            bags["fields"] = batch["ids"]
        for name, keys in bags.items():
            log.info(f"  {name}: entries_per_row={keys.numel() / len(batch['label']):.4g} keys={len(keys.unique())}")


def _statistics(layer: Any, y: Tensor) -> dict[str, float]:
    weights = _matrices(layer)
    return {
        "mean": float(y.mean()),
        "deviation": float(y.std(correction=0)),
        "zeros": float((y == 0).float().mean()),
        "weight_norm": _joint_norm([weight.detach() for weight in weights]),
        "gradient_norm": _joint_norm([weight.grad for weight in weights if weight.grad is not None]),
        "density": layer.density() if hasattr(layer, "density") else 1.0,
    }


def _joint_norm(tensors: list[Tensor]) -> float:
    return float(torch.cat([tensor.flatten() for tensor in tensors]).norm()) if tensors else 0.0
