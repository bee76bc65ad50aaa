"""The tensors, with CUDA's rules about devices. `COUNTS` holds what they have done."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standin import cuda_only

COUNTS = Counter()  # "waits", "blocking copies", "broadcast bytes", "saved on a GPU", and the operators on each dtype
WAITING = {  # the host needs these operators' results, or their sizes
    "_local_scalar_dense",
    "nonzero",
    "_unique2",
    "unique_consecutive",
    "masked_select",
    "equal",
    "bincount",
    "_coalesce",
    "_to_sparse_csr",
    "_linalg_check_errors",
    "_linalg_eigh",
    "_to_sparse",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, number):
        storage = {}  # a wrapper cannot claim the CSR layout
        if values.layout == torch.strided:
            storage = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        elif values.is_sparse:
            storage = {"layout": values.layout}
        return cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=f"cuda:{number}", **storage)

    def __init__(self, values, number):
        self.on_cpu = values

    def __repr__(self):
        return f"OnGpu({self.on_cpu})"

    def numpy(self, **_):
        raise TypeError("can't convert a CUDA tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def to_dense(self):
        return dispatch(torch.ops.aten.to_dense.default, (self,), {})

    def __reduce_ex__(self, protocol):
        COUNTS["saved on a GPU"] += 1
        return self.on_cpu.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


class _Creating(TorchDispatchMode):
    """Also catches calls such as torch.zeros(3, device="cuda"), which are given no tensor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {}) if types or kwargs else operator(*args)


@contextmanager
def available():
    """For the present thread."""
    torch._C._set_only_lift_cpu_tensors(True)
    with _Creating(), torch.autograd.set_multithreading_enabled(False):
        yield


def dispatch(operator, args, kwargs):
    tensors = []
    _map_tensors(tensors.append, [args, list(kwargs.values())])
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, OnGpu)]
    if not (on_gpu or (kwargs.get("device") and kwargs["device"].type == "cuda")):
        return operator(*args, **kwargs)
    name = operator._schema.name.partition("::")[2]
    device = kwargs.get("device") or (args[0] if name == "copy_" else on_gpu[0]).device
    _check_devices(name, args, tensors)
    COUNTS["waits"] += _waits(name, args, device)
    COUNTS["blocking copies"] += _blocking_copies(name, args, kwargs, device)
    COUNTS.update({str(tensor.dtype) for tensor in on_gpu})

    cpu_args = _map_tensors(_unwrap, args)
    cpu_kwargs = {key: _map_tensors(_unwrap, value) for key, value in kwargs.items()}
    if "device" in kwargs:
        cpu_kwargs["device"] = torch.device("cpu")
    result = cuda_only.OPERATORS.get(name, operator)(*cpu_args, **cpu_kwargs)
    if name == "copy_":
        return args[0]
    if name == "_to_copy" and result is cpu_args[0]:
        result = result.clone()
    if torch.Tag.inplace_view in operator.tags:  # squeeze_ and the like must reshape the wrapper too
        with torch._C._DisableTorchDispatch():
            operator(*args, **kwargs)
    written = {id(tensor.on_cpu): tensor for tensor in on_gpu} if operator._schema.is_mutable else {}

    def wrap(values):
        if id(values) in written:
            return written[id(values)]
        return OnGpu(values, device.index or 0) if device.type == "cuda" else values

    return _map_tensors(wrap, result)


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _unwrap(tensor):
    return getattr(tensor, "on_cpu", tensor)


def _check_devices(name, args, tensors):
    if name in ("_to_copy", "copy_") or name.endswith("_like") or name.startswith("new_"):
        return
    if name in INDEXING and isinstance(args[0], OnGpu):  # the indices may be on the CPU
        tensors = [args[0], *args[2:3]]
    devices = {tensor.device for tensor in tensors if tensor.dim() or isinstance(tensor, OnGpu)}
    writes_to_cpu = name.endswith("_") and not isinstance(args[0], OnGpu | list)
    if len(devices) > 1 or writes_to_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
    if name.startswith("_fused_"):  # CUDA's fused optimizers need a weight, its gradient and its state stored alike
        for group in zip(*(own for own in args[:4] if own and isinstance(own, list)), strict=True):
            assert len(set(map(_storage_order, group))) == 1, "a fused optimizer got tensors with different strides"


def _storage_order(tensor):
    return tensor.dtype, *(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _waits(name, args, device):
    if name in ("_to_copy", "copy_"):
        source = args[1] if name == "copy_" else args[0]
        return isinstance(source, OnGpu) and device.type == "cpu"
    if name in INDEXING:
        return sum(isinstance(index, OnGpu) and index.dtype == torch.bool for index in args[1])
    return name in WAITING


def _blocking_copies(name, args, kwargs, device):
    """To the device. Only one from pinned memory that is asked not to block lets the host go on."""
    if device.type != "cuda":
        return 0
    if name in INDEXING:
        return sum(index is not None and not isinstance(index, OnGpu) for index in args[1])
    if name not in ("_to_copy", "copy_"):
        return 0
    source = args[1] if name == "copy_" else args[0]
    is_asked_not_to = kwargs.get("non_blocking") or args[2:] == (True,)
    return not isinstance(source, OnGpu) and not (is_asked_not_to and getattr(source, "is_held_in_place", False))


def pinned(tensor):
    copy = tensor.clone()
    copy.is_held_in_place = True
    return copy
