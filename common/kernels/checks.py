"""Finding out whether a shortcut still holds for a model that someone may have edited."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Model = TypeVar("Model", bound=nn.Module)


def trial_copy(model: Model) -> Model:
    """A copy that shares the weights, so that trying it out leaves the model's mode and statistics alone."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    return copy.deepcopy(model, shared)


def are_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two ways of computing something differ by no more than rounding could explain."""
    scale = float(expected.nan_to_num().abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-4 * scale, equal_nan=True)


def do_the_same(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> bool:
    """Whether both call the same torch functions with the same constants, and get the same result.

    The result alone would miss an edit that happens to have no effect on this input, such as a clamp.
    """
    with torch.random.fork_rng([]):
        with _Recorder() as first_calls:
            first_result = first()
        with _Recorder() as second_calls:
            second_result = second()
    if first_calls.seen != second_calls.seen:
        return False
    return torch.allclose(first_result, second_result, equal_nan=True)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.seen: list[object] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):  # asking for a shape or a length changes nothing
            self.seen.append((function, _without_tensors(args), _without_tensors(list(kwargs.items()))))
        return result


def _without_tensors(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_without_tensors(item) for item in value]
    return value.shape if isinstance(value, Tensor) else value
