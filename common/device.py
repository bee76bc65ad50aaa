"""Where the work runs: threads, CPU or GPUs, and whether it fits in memory."""

import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from common import log, ranks
from common.errors import InputError

__all__ = ["autocast", "build", "parallel", "require_memory", "select"]

Model = TypeVar("Model", bound=torch.nn.Module)


def select(args: Namespace) -> torch.device:
    """Set the thread count and the seed, and return the first device that the flags ask for."""
    torch.set_num_threads(args.threads or _allocated_cores())
    torch.manual_seed(args.seed)
    if args.forcecuda and not torch.cuda.is_available():
        raise InputError("--forcecuda: torch sees no GPU. Check the driver and the torch build, or drop the flag")
    if args.forcecpu or not torch.cuda.is_available():
        log.info(f"device: cpu, {torch.get_num_threads()} threads")
        if args.amp:
            log.warn("--amp does nothing on a CPU")
        return torch.device("cpu")
    if ranks.count() > 1:  # a GPU each
        local = int(os.environ.get("LOCAL_RANK", "0"))
        args.gpu_ids = [args.gpu_ids[local % len(args.gpu_ids)] if "gpu_ids" in args.typed else local]
    if max(args.gpu_ids) >= torch.cuda.device_count():
        raise InputError(f"--gpu_ids: torch sees {torch.cuda.device_count()} GPUs, numbered from 0")
    torch.cuda.set_device(args.gpu_ids[0])
    log.info(f"device: {torch.cuda.get_device_name()}, ids {args.gpu_ids}")
    return torch.device("cuda", args.gpu_ids[0])


def _allocated_cores() -> int:
    """Torch's own default can be the whole node's cores, of which a job may own only a few."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        return max(1, int(os.environ["OMP_NUM_THREADS"]))
    with suppress(KeyError, ValueError):
        counts.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        counts.append(-(-quota // period))
    return max(1, min(counts))


def parallel(model: torch.nn.Module, args: Namespace) -> torch.nn.Module:
    """What to call for a forward pass. Save `model` itself, whose names have no `module.` prefix."""
    several = next(model.parameters()).is_cuda and len(args.gpu_ids) > 1
    return torch.nn.DataParallel(model, args.gpu_ids) if several else model


def autocast(device: torch.device, args: Namespace) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=args.amp and device.type == "cuda")


def build(make: Callable[[], Model], device: torch.device, remedy: str, batch_bytes: float = 0) -> Model:
    """A new model, if training it fits: 4 bytes each for a weight, its gradient, two optimizer states and the best."""
    with torch.device("meta"):
        weights = sum(tensor.numel() for tensor in make().parameters())
    require_memory(device, 20 * weights + batch_bytes, f"training a model of {weights:,} weights", remedy)
    log.info(f"model: {weights:,} weights")
    return make().to(device)


def require_memory(device: torch.device, size: float, what: str, remedy: str) -> None:
    """Refuse work of `size` bytes now, before the system kills it without a word."""
    limits = [torch.cuda.mem_get_info(device)[1]] if device.type == "cuda" else _host_memory_limits()
    if limits and size > min(limits):
        raise InputError(f"{what} needs about {size / 1e9:,.1f} GB, but there are {min(limits) / 1e9:,.1f}. {remedy}")


def _host_memory_limits() -> list[int]:
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) << 20)
    return [limit for limit in limits if limit > 0]
