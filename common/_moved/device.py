"""Moved to common.hardware."""

from argparse import Namespace
from collections.abc import Callable

import torch

from common.hardware import Hardware, Model, select_hardware

__all__ = ["autocast", "build", "parallel", "require_memory", "select"]


def select(args: Namespace) -> torch.device:
    return select_hardware(args).device


def parallel(model: torch.nn.Module, args: Namespace) -> torch.nn.Module:
    device = next(model.parameters()).device
    return Hardware(device, args.gpu_ids).parallel(model) if device.type == "cuda" else model


def autocast(device: torch.device, args: Namespace) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=args.amp and device.type == "cuda")


def build(make: Callable[[], Model], device: torch.device, remedy: str, batch_bytes: float = 0) -> Model:
    return Hardware(device).build(make, remedy, batch_bytes)


def require_memory(device: torch.device, size: float, what: str, remedy: str) -> None:
    Hardware(device).require_memory(size, what, remedy)
