"""What the ads trainer shows of its network: its layers, a drawing, further scores and the debug types' statistics."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from common import files, log
from common.clicks.cache import Data
from common.clicks.scores import Tally
from common.errors import Diverged
from common.run import Run
from common.scores import Scores


def _matrices(layer: nn.Module) -> list[Tensor]:
    return [weight for name, weight in layer.named_parameters() if name != "b"]


class Reports:
    """For an AdsMLP. The debug types also get a check of every activation and gradient. No weight changes."""

    def __init__(self, run: Run, model: Any, optimizer: torch.optim.Optimizer, data: Data) -> None:
        self.run = run
        self.args = args = run.args
        self.model = model
        self.data = data
        self.outputs: dict[str, Tensor] = {}
        layers = "; ".join(f"{name} {text}" for name, text in self._nodes(model).items())
        log.info(f"layers: {layers}; negDownsampleRate={args.negDownsampleRate:g}")
        if args.model_type.startswith("debug"):
            optimizer.register_step_pre_hook(self._check)
            for name, module in model.named_modules():
                if list(module.parameters(recurse=False)):
                    # Not a partial, which a copy of the model would copy with this whole object.
                    module.register_forward_hook(lambda *call, name=name: self._note(name, *call))

    def after_epoch(self, tally: Tally, valid: Scores) -> None:
        parts = {"train": tally.scores(), "valid": valid}
        figures = {f"{part}_{name}": parts[part].get(name) for name in ("ctr", "prod_ne") for part in parts}
        figures |= {f"last_{name}": value for name, value in tally.latest().items()}
        figures |= {f"density_{k}": layer.density() for k, layer in enumerate(self.model.pruned_layers())}
        figures["examples_per_second"] = self.run.timer.rates()["examples_per_second"]
        log.info(f"  {log.fields(figures)}")
        if self.args.model_type.startswith("debug"):
            self._report_statistics()

    def after_training(self) -> None:
        """Write net.dot for Graphviz."""
        if self.run.folder:
            files.write_text(self.run.folder / "net.dot", self._drawing(self.model))

    def _first_batch(self) -> Mapping[str, Tensor]:
        rows = np.arange(min(self.args.batchSize, len(self.data.train)))
        return self.data.train.batch(rows, self.run.hardware.device)

    def _nodes(self, model: Any) -> dict[str, str]:
        """A few words about each input and layer."""
        dense = len(self.data.encoder["schema"]["numeric"]) + model.hints
        nodes = {"dense": f"input {dense}"} if dense else {}
        if model.fields:
            nodes["fields"] = f"table {list(model.fields.weight.shape)}"
        for number, segment in enumerate(model.seg):
            nodes[f"seg.{number}"] = f"table {list(segment.table.shape)}"
        for number, layer in enumerate(model.fc):
            shapes = " ".join(str(list(weight.shape)) for weight in _matrices(layer))
            nodes[f"fc.{number}"] = f"{type(layer).__name__} {shapes}"
        for name, module in model.named_children():
            if name not in ("fields", "seg", "fc"):  # added in a copy of the script
                nodes[name] = type(module).__name__
        return nodes

    def _drawing(self, model: Any) -> str:
        nodes = self._nodes(model)
        layers = [name for name in nodes if name.startswith("fc.")]
        edges = [(name, "fc.0") for name in nodes if name.startswith(("dense", "fields", "seg."))]
        edges += pairwise([*layers, "logit"])
        if model.wide:
            edges.append(("fields", "logit"))
        lines = [f'  "{name}" [shape=box, label="{name}\\n{text}"];' for name, text in nodes.items()]
        lines += [f'  "{source}" -> "{target}";' for source, target in edges]
        return "\n".join(["digraph net {", *lines, "}\n"])

    def _note(self, name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self.outputs[name] = output.detach().clone()  # before ReLU overwrites it

    def _check(self, *_: object) -> None:
        tensors = {f"the output of {name}": output for name, output in self.outputs.items()}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                tensors[f"the gradient of {name}"] = parameter.grad
        for what, tensor in tensors.items():
            values = tensor.coalesce().values() if tensor.is_sparse else tensor
            if not values.isfinite().all():
                raise Diverged(f"{what} is not finite")

    def _report_statistics(self) -> None:
        """Log statistics of one more pass over a batch, which updates nothing."""
        batch = self._first_batch()
        self.model.eval().zero_grad()
        F.binary_cross_entropy_with_logits(self.model(batch), batch["label"], batch["weight"]).backward()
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
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return {
        "mean": float(y.mean()),
        "deviation": float(y.std(correction=0)),
        "zeros": float((y == 0).float().mean()),
        "weight_norm": float(get_total_norm(weights)),
        "gradient_norm": float(get_total_norm(gradients)),
        "density": layer.density() if hasattr(layer, "density") else 1.0,
    }
