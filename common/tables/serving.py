"""Applying a trained model: --predict writes the blocks of a Model to a file, and `load` keeps them in memory."""

import os
import shlex
import threading
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from common import checkpoint, cli, log
from common.errors import InputError, WriteError
from common.folder import code_of, is_edit
from common.hardware import Hardware, select_hardware
from common.tables import predictions
from common.tables.options import ReadOptions, pick
from common.tables.predictions import Block
from common.tables.typed import Frame, Source

Answer = dict[str, np.ndarray]  # the columns of the prediction file
Loaded = TypeVar("Loaded")
RUN_RECORDS = ["config.json", "summary.json", "metrics.csv", "log.txt", "model.onnx"]


class Model:
    """What a script's `load` returns. `blocks` gives a row of predictions for each row of a source.

    `single_name` is the column that a plain list fills, and `encoding` that of the training data.
    Calls from several threads take turns.
    """

    encoding: str | None = None

    def __init__(
        self, blocks: Callable[[Source, ReadOptions], Iterable[Block]], single_name: str | None = None
    ) -> None:
        self.blocks = blocks
        self._single_name = single_name
        self._lock = threading.Lock()

    def predict(self, rows: Any, **reading: Any) -> Answer:
        """`rows` is a path, a mapping of columns, a frame or a list. `reading` are flags such as delimiter=";"."""
        source = as_source(rows, self._single_name)
        reading.setdefault("encoding", self.encoding)
        return self._collect(lambda: self.blocks(source, ReadOptions(**reading)))

    def _collect(self, make_blocks: Callable[[], Iterable[Block]]) -> Answer:
        with self._lock, quietly(), torch.no_grad():
            blocks = list(make_blocks())
        return {name: predictions.as_array([cell for block in blocks for cell in block[name]]) for name in blocks[0]}


def train_or_predict(
    args: Namespace,
    train: Callable[[Namespace], None],
    load_predictor: Callable[[Namespace, Hardware], Model],
) -> None:
    """Do what the flags ask. Given both training data and --predict, that is first to train or resume."""
    if args.predict:
        os.stat(args.predict)  # these two fail now, and not after the training
        output_path(args)
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        model = load_predictor(args, select_hardware(args))
        predictions.write(output_path(args), model.blocks(args.predict, pick(ReadOptions, args)))


def load_trained(args: Namespace, trainer: str, script: str, train_with: str = "--train_data FILE") -> dict[str, Any]:
    """The model to predict with: --checkpoint, else the best one in the run's folder. `args` gets its settings."""
    path = Path(args.checkpoint or args.output_dir)
    if not args.checkpoint or path.is_dir():
        if not (path / "best.pt").exists():
            command = f"{cli.program(trainer)} {train_with} --output_dir {shlex.quote(str(path))}"
            raise InputError(f"no trained model in {path}. Name one with --checkpoint, or train one: {command}")
        path /= "best.pt"
    content = checkpoint.load(path, trainer)
    log.info(f"model: {path}, from step {content['step']}" if "step" in content else f"model: {path}")
    settings = content.get("settings", {})
    for name in args.typed.keys() & settings.keys():  # a model flag that is typed must not be silently overruled
        if args.affects[name] == "model" and getattr(args, name) != settings[name]:
            raise InputError(f"--{name} is {getattr(args, name)}, but the model's is {settings[name]}; drop the flag")
    cli.inherit(args, settings)
    if "blend" in args.typed and not args.blend:
        content.pop("partner", None)
    summary = path.with_name("summary.json")
    if summary.is_file() and b'"status": "finished"' not in summary.read_bytes():
        log.warn(f"the run in {path.parent} has not finished")
    if is_edit(code_of(script), content.get("code", "")):
        log.warn(f"the code has been edited since {path} was trained, so these may not be that model's predictions")
    return content


def load_network(
    args: Namespace,
    hardware: Hardware,
    trainer: str,
    script: str,
    build_model: Callable[[Namespace, Any], torch.nn.Module],
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The network of `load_trained`, in eval mode, and that checkpoint. It is built from the stored encoders."""
    saved = load_trained(args, trainer, script)
    if "encoders" not in saved:
        raise InputError("these weights come without the columns of any data; use a run's best.pt")
    model = build_model(args, saved["encoders"])
    checkpoint.copy_weights(model, saved["model"])
    return model.to(hardware.device).eval(), saved


def output_path(args: Namespace, name: str | Path = "predictions.csv") -> Path:
    """--predictions_path, else `name` beside the model. No input and nothing that a run needs may be lost to it."""
    model = Path(args.checkpoint or args.output_dir)
    folder = model.parent if model.is_file() else model
    default_folder = Path(args.output_dir) if "output_dir" in args.typed else folder
    path = Path(args.predictions_path or default_folder / name)
    predictions.check_format(path)
    if path.is_dir():
        raise InputError(f"--predictions_path {path} is a folder; name a file")
    place = next(folder for folder in path.absolute().parents if folder.exists())
    if not (path.exists() or (place.is_dir() and os.access(place, os.W_OK))):
        raise WriteError(f"could not write {path}: {place} is no folder that may be written in")
    protected = [args.predict, vars(args).get("fit"), args.train_data, args.valid_data, args.test_data]
    protected += [folder / name for name in RUN_RECORDS]
    if model.is_file():
        protected.append(model)
    if path.is_file() and zipfile.is_zipfile(path):  # any other file of weights
        protected.append(path)
    for source in protected:
        if isinstance(source, str | Path) and _would_overwrite(path, Path(source)):
            raise InputError(f"{path} would overwrite or join {source}; choose another --predictions_path")
    return path


def _would_overwrite(path: Path, source: Path) -> bool:
    """A new file in a folder of parts would be read as one of them."""
    target = path.parent if source.is_dir() else path
    return source.exists() and target.exists() and target.samefile(source)


@contextmanager
def quietly() -> Iterator[None]:
    """Nothing is printed, and a file that cannot be read is an InputError, as on the command line."""
    try:
        with log.muted(), torch.inference_mode(False):  # fitting a GP needs gradients
            yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def load(
    parser: cli.Parser,
    load_predictor: Callable[[Namespace, Hardware], Loaded],
    path: str | Path,
    device: str,
) -> Loaded:
    """What `load_predictor` gives if only --checkpoint is typed."""
    args = parser.read([f"--checkpoint={os.fspath(path)}"])
    parser.apply_preset(args)
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InputError("torch sees no GPU. Check the driver and the torch build, or load on the CPU")
    with quietly(), torch.random.fork_rng([]):  # making a model draws its starting weights
        loaded: Any = load_predictor(args, Hardware(torch.device(device)))
    loaded.encoding = vars(args).get("encoding")
    return loaded


def as_source(rows: Any, single_name: str | None = None) -> Source:
    return os.fspath(rows) if isinstance(rows, str | os.PathLike) else Frame(rows, single_name)
