"""Saving tensors, and loading them without trusting the file."""

import copy
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import torch
from torch import Tensor

from common import files, migration
from common.errors import InputError

Model = TypeVar("Model", bound=torch.nn.Module)
Encoders = TypeVar("Encoders")
Partner = TypeVar("Partner")


class Memory(TypedDict, Generic[Encoders, Partner], total=False):
    """What a warm start takes over from a checkpoint besides the weights, and adds to."""

    encoders: Encoders
    partner: Partner


class Damaged(InputError):
    """The file is truncated, fails its checksum, or is no checkpoint."""


def snapshot(model: torch.nn.Module) -> dict[str, Tensor]:
    """A copy of the model's state, on the CPU."""
    state = model.state_dict().items()
    return {name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in state}


def copy_of(model: Model) -> Model:
    """deepcopy alone refuses a model that has kept a tensor of its last step."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    leftovers = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn]
    return copy.deepcopy(model, {id(tensor): tensor.detach() for tensor in leftovers})


def save(path: Path, content: Mapping[str, Any], keep_old_as: Path | None = None) -> None:
    with files.atomic(path, keep_old_as) as file:
        torch.save(_on_cpu(content), file)


def _on_cpu(value: Any) -> Any:
    """So that a bare torch.load works on a machine without a GPU."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if type(value) in (dict, OrderedDict):
        return {key: _on_cpu(item) for key, item in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= {str, int, float}:  # ids may be millions
        return type(value)(map(_on_cpu, value))
    return value


def load(path: Path, trainer: str) -> dict[str, Any]:
    """Load a file of this trainer. Upstream's weights, bare or not, come back under "model" too."""
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint file")
    try:
        _verify(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Damaged(f"{path} is not a checkpoint of plain tensors; loading it could run code") from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # broken bytes surface from the zip and pickle readers as almost any type
        raise Damaged(f"{path} is damaged or is not a checkpoint") from error
    if not isinstance(content, dict) or not content:
        raise Damaged(f"{path} is not a checkpoint")
    weights: Any = content.get("model", content.get("child_model_state_dict", content))  # upstream's keys
    is_state_dict = isinstance(weights, dict) and all(isinstance(value, Tensor) for value in weights.values())
    if is_state_dict and "trainer" not in content:
        unwrapped = {str(name).removeprefix("module."): tensor for name, tensor in weights.items()}
        return content | {"model": unwrapped}
    if content.get("trainer") != trainer:
        raise InputError(f"{path} was written by {content.get('trainer', 'another program')}, not by {trainer}")
    if content["format_version"] > migration.FORMAT_VERSION:
        raise InputError(f"{path} has format {content['format_version']}, which needs a newer release of {trainer}")
    return migration.upgrade(content)


def _verify(path: Path) -> None:
    """torch.save writes a zip archive with a CRC-32 for every record, which torch.load never looks at."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return  # torch's older format has no checksum
    with zipfile.ZipFile(path) as archive:
        for record in archive.infolist():
            if record.external_attr & 0x10:  # marked as a folder, which torch would read as empty
                raise zipfile.BadZipFile(record.filename)
            with archive.open(record) as stream:
                while stream.read(1 << 24):
                    pass


@torch.no_grad()
def copy_weights(
    model: torch.nn.Module,
    weights: Mapping[str, Tensor],
    ids: Mapping[str, tuple[Sequence[object], Sequence[object]]] | None = None,
    leave: tuple[str, ...] = (),
    by_column: Collection[str] = (),
) -> None:
    """Load all weights but those whose names start as in `leave`.

    For a tensor that is named in `ids`, rows are matched by the model's ids and the old ones that are given there. If
    it is also named in `by_column`, its columns are matched instead.
    """
    new = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(leave)}
    old = {name: tensor for name, tensor in weights.items() if not name.startswith(leave)}
    odd = new.keys() ^ old.keys()
    if odd:
        problem = f"those weights are another kind of model's ({min(odd)} is in only one)"
        raise InputError(f"{problem}. Give their model flags")
    for name, tensor in new.items():
        new_ids, old_ids = (ids or {}).get(name, ((), ()))
        axis = 1 if name in by_column else 0
        shape = list(tensor.shape)
        if old_ids:
            shape[axis] = len(old_ids)
        found = list(old[name].shape)
        if found != shape:
            raise InputError(f"those weights' {name} is {found}, not {shape}. Give their data and model flags")
        if old_ids:
            old_place = {value: place for place, value in enumerate(old_ids)}
            places = [place for place, value in enumerate(new_ids) if value in old_place]
            sources = [old_place[new_ids[place]] for place in places]
            tensor.movedim(axis, 0)[places] = old[name].movedim(axis, 0)[sources].to(tensor)
        else:
            tensor.copy_(old[name])
