"""DataParallel that sends each device only what it needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from common.hardware import AutocastParallel, Hardware
from common.kernels.transfers import on_host, upload


def lean_parallel(model: nn.Module, hardware: Hardware, tables: Sequence[Any] = ()) -> nn.Module:
    """hardware.parallel(model), except that `tables`, the model's large embedding modules, stay on the first device.

    A replica calls such a table there, so only the rows that it needs travel.
    """
    return _LeanParallel(model, hardware.gpu_ids, tables) if len(hardware.gpu_ids) > 1 else model


def call_each(net: nn.Module, calls: Sequence[tuple[Tensor, ...]]) -> list[Any]:
    """The result of each call. Several devices take whole calls, and get one copy of the model for all of them."""
    if not isinstance(net, _LeanParallel):
        return [net(*call) for call in calls]
    ids = net.device_ids[: len(calls)]
    replicas = net.replicate(net.module, ids)
    results = []
    for start in range(0, len(calls), len(ids)):
        dealt = zip(calls[start:], ids, strict=False)
        inputs = [_moved(call, torch.device("cuda", number)) for call, number in dealt]
        outputs = net.parallel_apply(replicas[: len(inputs)], inputs, None)
        results += [net.gather([output], net.output_device) for output in outputs]
    return results


class _LeanParallel(AutocastParallel):
    def __init__(self, model: nn.Module, gpu_ids: Sequence[int], tables: Sequence[nn.Module] = ()) -> None:
        super().__init__(model, gpu_ids)
        self.tables = list(tables)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Any]) -> Any:
        parts = _split(inputs, [torch.device("cuda", number) for number in device_ids])
        return parts, [kwargs] * len(parts)

    def replicate(self, module: nn.Module, device_ids: Sequence[Any]) -> list[nn.Module]:
        children = [(parent, *named) for parent in module.modules() for named in parent.named_children()]
        tables = [(parent, name, child) for parent, name, child in children if child in self.tables]
        try:
            for parent, name, table in tables:
                parent.add_module(name, _Remote(table, self.src_device_obj))
            return super().replicate(module, device_ids)
        finally:
            for parent, name, table in tables:
                parent.add_module(name, table)


class _Remote(nn.Module):
    """Stands for a table, but has no parameters to be copied."""

    def __init__(self, table: nn.Module, home: torch.device) -> None:
        super().__init__()
        self.look_up: Callable[..., Tensor] = table.__call__
        self.home = home

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        return self.look_up(*_moved(inputs, self.home), **options).to(inputs[0].device)


def _moved(inputs: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
    return _split(inputs, [device])[0]


def _split(value: Any, devices: Sequence[torch.device]) -> list[Any]:
    """Each device's rows of all the tensors in a tuple or dict. With few rows, the last devices get no part."""
    if isinstance(value, Tensor):
        source = on_host(value) if hasattr(value, "original") else value
        return list(map(upload, source.chunk(len(devices)), devices))
    if isinstance(value, dict):
        return [dict(zip(value, part, strict=True)) for part in _split(tuple(value.values()), devices)]
    if isinstance(value, tuple | list):
        return list(zip(*(_split(item, devices) for item in value), strict=False))
    return [value] * len(devices)
