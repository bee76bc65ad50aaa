"""Where the work runs: threads, CPU or GPUs, and whether it fits in memory."""

import ctypes
import math
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from common import log, ranks
from common.errors import InputError

Model = TypeVar("Model", bound=nn.Module)
M_TRIM_THRESHOLD = -1  # these two are from malloc.h
M_MMAP_THRESHOLD = -3
CGROUPS = "/sys/fs/cgroup"
OWN_CGROUPS = "/proc/self/cgroup"
MEMORY_IN_USE = 600e6  # roughly, by torch, a small network and its data
BYTES_PER_WEIGHT = 20  # 4 each for the weight, its gradient, two optimizer states and the best model's copy


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """From the host, without waiting for a GPU's earlier work. Only a copy from pinned memory is sure not to."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class AutocastParallel(nn.DataParallel[nn.Module]):
    """DataParallel's threads inherit that autocast is on, but not its type, and would compute in float16."""

    def replicate(self, module: Any, device_ids: Sequence[Any]) -> list[Any]:
        """A batch of one row goes to one device, and torch cannot pass a sparse gradient back from a lone replica."""
        return super().replicate(module, device_ids) if len(device_ids) > 1 else [module]

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        if torch.is_autocast_enabled("cuda"):
            replicas = [torch.autocast("cuda", torch.bfloat16)(replica) for replica in replicas]
        return super().parallel_apply(replicas, inputs, kwargs)


@dataclass(frozen=True)
class Hardware:
    device: torch.device  # of several GPUs, the first
    gpu_ids: Sequence[int] = ()
    amp: bool = False
    tf32: bool = False

    def forward(self, model: nn.Module, *inputs: Any) -> Any:
        """model(*inputs) for a training step, under --amp and on all of --gpu_ids."""
        if len(self.gpu_ids) > 1:
            model = AutocastParallel(model, self.gpu_ids)
        if not self.amp:
            return model(*inputs)
        with torch.autocast(self.device.type, torch.bfloat16):
            return model(*inputs)

    @contextmanager
    def training_precision(self) -> Iterator[None]:
        """--tf32 holds only inside this block, so that scores and predictions are those of a CPU."""
        if self.tf32:
            _allow_tf32(True)
        try:
            yield
        finally:
            if self.tf32:
                _allow_tf32(False)

    def wait(self) -> None:
        """Until a GPU has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def build(self, make: Callable[[], Model], remedy: str, batch_bytes: float = 0) -> Model:
        """The model that `make` returns, on the device, unless training it would not fit in memory."""
        with torch.device("meta"):  # which allocates nothing
            weights = sum(tensor.numel() for tensor in make().parameters())
        size = BYTES_PER_WEIGHT * weights + batch_bytes
        self.require_memory(size, f"training a model of {weights:,} weights", remedy)
        log.info(f"model: {weights:,} weights")
        return make().to(self.device)

    def require_memory(self, size: float, what: str, remedy: str) -> None:
        """Refuse work of `size` bytes now, before the system kills it without a word."""
        limit = torch.cuda.mem_get_info(self.device)[1] if self.device.type == "cuda" else host_memory()
        if size > limit:
            raise InputError(f"{what} needs about {size / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f}. {remedy}")


CPU = Hardware(torch.device("cpu"))


def select_hardware(args: Namespace) -> Hardware:
    """Set the thread count and the seed, and choose the devices that the shared flags ask for."""
    torch.set_num_threads(args.threads or _allocated_cores())
    torch.manual_seed(args.seed)
    _reuse_freed_memory()
    if args.forcecuda and not torch.cuda.is_available():
        raise InputError("--forcecuda: torch sees no GPU. Check the driver and the torch build, or drop the flag")
    if args.forcecpu or not torch.cuda.is_available():
        log.info(f"device: cpu, {torch.get_num_threads()} threads")
        amp = args.amp and "bf16" in cpu_info()
        if args.amp and not amp:
            log.warn("--amp does nothing on a CPU without bfloat16")
        return Hardware(CPU.device, amp=amp)
    ids = args.gpu_ids or [0]
    if ranks.count() > 1:  # each rank gets one GPU
        own = int(os.environ.get("LOCAL_RANK", "0"))
        ids = [ids[own % len(ids)] if args.gpu_ids else own]
    if max(ids) >= torch.cuda.device_count():
        raise InputError(f"--gpu_ids: torch sees {torch.cuda.device_count()} GPUs, numbered from 0")
    torch.cuda.set_device(ids[0])
    log.info(f"device: {torch.cuda.get_device_name()}, ids {ids}")
    if len(ids) > 1:  # torch loads its linear algebra on first use, which fails in two threads at once
        torch.linalg.cholesky(torch.ones(1, 1, device="cuda"))
    amp = args.amp and torch.cuda.is_bf16_supported(including_emulation=False)
    if args.amp and not amp:
        log.warn("--amp does nothing on a GPU without bfloat16, so this run computes in float32")
    _allow_tf32(False)  # which cuDNN does unasked
    torch.backends.cuda.enable_cudnn_sdp(False)  # this attention plans anew for each shape, and ours change every step
    return Hardware(torch.device("cuda", ids[0]), ids, amp, args.tf32)


def _allow_tf32(is_allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = is_allowed
    torch.backends.cudnn.allow_tf32 = is_allowed


def _reuse_freed_memory() -> None:
    """glibc would hand a step's arrays back to the system, which then clears each page again for the next step."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(M_TRIM_THRESHOLD, 256 << 20)


def cpu_info() -> str:
    """What Linux says of the processor, with its maker and its instructions."""
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def _allocated_cores() -> int:
    """Torch's own default can be the whole node's cores, of which a job may own only a few."""
    sharing_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # torchrun's processes on this node
    with suppress(KeyError, ValueError):
        threads = int(os.environ["OMP_NUM_THREADS"])
        if threads > 1 or sharing_ranks == 1:  # torchrun itself sets it to 1, whatever the job was given
            return max(1, threads)
    counts = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    with suppress(KeyError, ValueError):
        counts.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    quotas = _cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.max")  # a container's; version 2 has both in one file
    periods = _cgroup_files("cpu", "cpu.cfs_period_us", "cpu.max")
    for quota, period in zip(quotas, periods, strict=False):
        with suppress(ValueError):  # no quota is "max", or -1
            counts.append(math.ceil(int(quota.split()[0]) / int(period.split()[-1])))
    return max(1, min(count for count in counts if count > 0) // sharing_ranks)


def spare_memory() -> float:
    """The bytes that a partner may take. They follow from the job's limit alone, so that a resume fits the same one."""
    return max(host_memory() - MEMORY_IN_USE, MEMORY_IN_USE / 4) / 2


def _cgroup_files(controller: str, name_in_v1: str, name_in_v2: str) -> Iterator[str]:
    """What a file says in this process's control group, and in each one above that."""
    with suppress(OSError):
        for line in Path(OWN_CGROUPS).read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            for level in (Path(group), *Path(group).parents):
                path = Path(CGROUPS, controllers, level.relative_to("/"), name_in_v1 if controllers else name_in_v2)
                with suppress(OSError):
                    yield path.read_text()


def host_memory() -> float:
    """The bytes that the machine, the container and the SLURM job all allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in _cgroup_files("memory", "memory.limit_in_bytes", "memory.max"):
        with suppress(ValueError):  # it may be "max"
            limits.append(int(limit))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) << 20)
    with suppress(KeyError, ValueError):
        cores = os.environ.get("SLURM_CPUS_ON_NODE") or os.environ.get("SLURM_CPUS_PER_TASK") or "1"
        limits.append(int(os.environ["SLURM_MEM_PER_CPU"]) * int(cores) << 20)
    return min(limit for limit in limits if limit > 0)
