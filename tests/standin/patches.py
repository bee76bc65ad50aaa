"""What makes torch.cuda and DataParallel believe in the two devices."""

import sys
import threading
from types import SimpleNamespace

import torch
from torch.nn.parallel._functions import Scatter
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tests.standin.tensors import COUNTS, OnGpu, available, pinned

CUDA_ANSWERS = {
    "_lazy_init": None,
    "is_available": True,
    "is_initialized": False,
    "device_count": 2,
    "set_device": None,
    "synchronize": None,
    "current_device": 0,
    "get_device_name": "stand-in",
    "mem_get_info": (8e10, 8e10),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "manual_seed_all": None,
    "get_rng_state": None,
    "set_rng_state": None,
}


class ReplicaThread(threading.Thread):
    """A real thread, so that thread-local settings are lost as on a GPU. They run one at a time."""

    def run(self):
        with available():
            super().run()

    def start(self):
        super().start()
        self.join()


def scatter(tensor, devices, sizes, dim, streams):
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(f"cuda:{number}") for part, number in zip(parts, devices, strict=False)]


def scatter_from_a_device(context, devices, sizes, dim, tensor, forward=Scatter.forward):
    """From the host, torch would copy on a stream of its own."""
    return forward(context, devices, sizes, dim, tensor if isinstance(tensor, OnGpu) else tensor.to("cuda:0"))


def gather(tensors, dim, number):
    return torch.cat([tensor.to(f"cuda:{number}") for tensor in tensors], dim)


def broadcast(tensors, devices, buffer_size):
    copies = [list(tensors)]
    for number in devices[1:]:
        COUNTS["broadcast bytes"] += sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        copies.append([OnGpu(tensor.on_cpu.clone(memory_format=torch.contiguous_format), number) for tensor in tensors])
    return copies


def flatten_parameters(rnn):
    """cuDNN moves the weights to new storage, which leaves earlier views of them stale."""
    for weight in rnn._flat_weights:
        if isinstance(weight, OnGpu):
            weight.on_cpu = weight.on_cpu.clone()


def always(answer):
    return lambda *_, **__: answer


def install():
    for name, answer in CUDA_ANSWERS.items():
        setattr(torch.cuda, name, always(answer))
    torch.cuda.nccl.is_available = always(False)
    torch.Tensor.pin_memory = pinned
    torch._C._scatter = scatter
    Scatter.forward = staticmethod(scatter_from_a_device)
    torch._C._gather = gather
    torch._C._broadcast_coalesced = broadcast
    threads = SimpleNamespace(Thread=ReplicaThread, Lock=threading.Lock)
    sys.modules["torch.nn.parallel.parallel_apply"].threading = threads
    sys.modules["torch.nn.parallel.data_parallel"]._check_balance = always(None)
    torch.nn.RNNBase.flatten_parameters = flatten_parameters
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    optimizer._foreach_supported_types.append(OnGpu)
    _foreach_utils._foreach_supported_types.append(OnGpu)
