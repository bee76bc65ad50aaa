"""PaddleRec's side of AutoFIS: its flags and config file, its files of encoded ids, its stages, and its reports."""

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, cli, clicks, log, ranks
from common.clicks.cache import Data, cached
from common.clicks.columns import labels
from common.clicks.data import held_out
from common.clicks.encoder import Encoder, field_names
from common.clicks.rows import Arrays, Rows, Store, select
from common.clicks.scores import LABEL, Tally, logits_of, score, table
from common.errors import InputError
from common.hardware import CPU, select_hardware
from common.run import Run
from common.tables import text
from common.tables.checks import refuse_changed_file
from common.tables.options import ReadOptions, Sources, pick
from common.tables.serving import load_network
from common.tables.table import Table
from common.tables.typed import Frame, Source
from common.upstream import config
from common.upstream.parser import UpstreamParser

CONFIG_KEYS = {  # by section; each key is the flag of its last name
    "": "stage last_epoch",
    "runner.": """train_data_dir test_data_dir train_batch_size infer_batch_size epochs print_interval model_save_path
        infer_load_path model_init_path infer_start_epoch infer_end_epoch use_gpu use_visual use_fleet use_xpu""",
    "hyper_parameters.": "num_inputs input_size embedding_size width depth grad_c grad_mu",
    "hyper_parameters.optimizer.": "learning_rate gamma",
}
IDLE_KEYS = [
    "runner.use_auc",
    "runner.use_npu",
    "runner.num_workers",
    "runner.train_reader_path",
    "runner.infer_reader_path",
    "hyper_parameters.pairs",
    "hyper_parameters.n_col",
    "hyper_parameters.optimizer.class",
]
MAX_IDS = 2**31 - 1
ALIASES = {"--output_dir": "--model_save_path", "--init_from": "--model_init_path", "--tensorboard": "--use_visual"}


class Parser(UpstreamParser):
    """With upstream's flags, aliases and config file."""

    reporting_flags = ("snapshots", "print_interval")

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any]) -> None:
        super().__init__(trainer, doc, presets, ALIASES)
        add = self.group("upstream's other flags and keys")
        add(
            "--num_inputs", type=cli.positive, help="The number of fields in files of ids. Unless given, it is counted."
        )
        add("--input_size", type=cli.positive, help="The number of ids. Unless given, it is the largest id plus 1.")
        add = self.group("upstream's other flags and keys", affects="nothing")
        add("-m", "--config_yaml", metavar="FILE", help="Upstream's config file. Reading it needs PyYAML.")
        add("-o", "--opt", nargs="+", metavar="KEY=VALUE", help="Override the config's dotted keys.")
        add("--train_data_dir", metavar="DIR", help="A folder of training ids in *x.txt, with labels in *y.txt.")
        add("--test_data_dir", metavar="DIR", help="Such a folder of test data.")
        add("--stage", choices=["0", "1", "both"], default="both", help="Search (0), retrain (1), or do both in turn.")
        add(
            "--comb_mask",
            metavar="FILE",
            help="The pairs for --stage 1. Unless given, comb_mask.npy in the run's folder or in this one has them.",
        )
        add("--last_epoch", type=int, default=-1, help="Start a new run after this epoch.")
        add("--print_interval", type=cli.count, default=50, help="Log scores and costs every N batches. 0 means never.")
        add("--snapshots", **cli.ON, help="Write stage<S>/<epoch>/model.pt after each epoch.")
        add("--infer", **cli.OFF, help="Only score each epoch's snapshot on the test data.")
        add("--infer_load_path", metavar="DIR", help="The folder of those snapshots' run, if it is not --output_dir.")
        add("--infer_start_epoch", type=cli.count, default=0, help="The first epoch to score.")
        add("--infer_end_epoch", type=cli.count, default=10, help="The first epoch not to score.")
        add(
            "--infer_batch_size", type=cli.positive, default=2000, help="The number of rows in a batch when validating."
        )
        add("--use_gpu", **cli.ON, help="False means the same as --forcecpu.")
        add("--use_xpu", **cli.OFF, help="This is not supported, and must be false.")
        add(
            "--use_fleet", **cli.OFF, help="Train on several ranks. Starting the script with torchrun does that anyway."
        )

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The flags over the config and the preset, which is `upstream` if they name the data in its ways."""
        args = self.parse(argv)
        config.apply(
            self, args, _read_config(args.config_yaml, args.opt or ()), config.by_last_name(CONFIG_KEYS), IDLE_KEYS
        )
        if args.train_data:  # a log on the command line replaces the config's folders
            args.train_data_dir = args.test_data_dir = None
        if args.config_yaml or args.train_data_dir or args.test_data_dir:
            self.apply_preset(args, "upstream")
            if not (args.train_data or args.train_data_dir or args.infer or args.predict):
                self.error("there is no training data: give --train_data or runner.train_data_dir")
        else:
            self.apply_preset(args, "tuned" if args.infer and args.preset != "demo" else None)
        self.check_data_flags(args, args.train_data_dir or args.infer)
        if args.use_xpu:
            self.error("use_xpu is not supported; set it to false")
        if args.last_epoch < -1:
            self.error("--last_epoch must be at least -1")
        if args.init_from and Path(args.init_from).is_dir():
            args.init_from = str(Path(args.init_from, "model.pt"))
        args.forcecpu |= not (args.use_gpu or args.forcecuda)
        cli.warn_unused(args, "use_fleet", args.use_fleet and ranks.count() == 1, "unless torchrun starts the script")
        cli.warn_unused(args, "comb_mask", args.stage != "1", "without --stage 1")
        return args


def _read_config(path: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    """The keys of a config file and of KEY=VALUE overrides. Data folders are relative to the config file."""
    values = config.read(path) if path else {}
    for override in overrides:
        key, _, value = override.partition("=")
        values[key] = value
    for key, folder in values.items():
        if key.endswith("_dir") and folder:
            values[key] = Path(path or "").parent / str(folder)
    return values


def read_ids(source: Source, reading: ReadOptions, fields: int | None, limit: int) -> Iterator[Arrays]:
    """A folder of *x.txt, or one such file, each with the labels in the *y.txt of its stem if there is one.

    Each line has so many `fields`, or without that number as many as the first. Every id is below the `limit`.
    """
    reading = replace(reading, header=False, skip_rows=0)
    parts: list[Any] = [source] if isinstance(source, Frame) else text.parts(Path(source), ["x.txt", "y.txt"])
    x_parts = [part for part in parts if "y.txt" not in Path(str(part)).name]
    for part in x_parts or parts:
        table = Table(part, replace(reading, delimiter=" "))
        x_path = table.path
        fields = fields or len(table.names)
        if len(table.names) != fields:
            raise InputError(f"{x_path} has {len(table.names)} ids in a line, not {fields}; check num_inputs")
        y_path = x_path.with_name("y.txt".join(x_path.name.rsplit("x.txt", 1)))
        given = _read_labels(y_path, reading) if y_path != x_path and y_path.exists() else None
        done = 0
        for chunk in table.chunks(table.names):
            ids = np.stack([chunk.numbers(column, "so that it is an id") for column in range(fields)], 1)
            is_id = (ids >= 0) & (ids < limit) & (ids % 1 == 0)
            if not is_id.all():
                row, column = np.argwhere(~is_id)[0]
                raise chunk.error(row, column, f"an id must be a whole number from 0 to below input_size, {limit}")
            size = len(chunk)
            own_labels = np.full(size, np.nan, np.float32) if given is None else given[done : done + size]
            if len(own_labels) == size:
                yield {"label": own_labels, "weight": np.ones(size, np.float32), "ids": ids.astype(np.int32)}
            done += size
        if given is not None and len(given) != done:
            raise InputError(f"{x_path} has {done:,} rows, but {y_path} has {len(given):,} labels")


def _read_labels(path: Path, reading: ReadOptions) -> np.ndarray:
    chunks = Table(path, reading).chunks([""])
    return np.concatenate([labels(chunk, 0) for chunk in chunks])


def load(args: Namespace, run: Run) -> Data:
    """The data in upstream's folders of ids."""
    reading = pick(ReadOptions, args)
    sources = pick(Sources, args)
    paths = {"raw": args.train_data_dir, "valid": args.valid_data, "test": args.test_data or args.test_data_dir}

    def build(stores: dict[str, Store]) -> Encoder:
        fields = args.num_inputs
        size = args.input_size or 0
        for part, source in paths.items():
            if not source:
                continue
            for block in read_ids(source, reading, fields, args.input_size or MAX_IDS):
                if np.isnan(block["label"]).any():
                    raise InputError(f"{source}: every row of an x file needs a label in the y file of the same stem")
                fields = block["ids"].shape[1]
                size = max(size, int(block["ids"].max()) + 1)
                stores[part].append(block)
        CPU.require_memory(16 * size * args.embedding_size, "the table", "Check input_size")

        is_held = held_out(stores["raw"].open(), sources)
        counts = np.zeros(size, np.int64)
        classes = np.zeros(2)
        for numbers, block in stores["raw"].blocks():
            held = is_held[numbers]
            stores["train"].append(select(block, ~held))
            stores["valid"].append(select(block, held))
            np.add.at(counts, block["ids"][~held].ravel(), 1)
            classes += np.bincount(block["label"][~held].astype(int), minlength=2)
        return {
            "schema": None,  # the rows are ids already
            "fields": fields,
            "sizes": [size],
            "counts": torch.from_numpy(counts),
            "clicks": classes.clip(0.5).tolist(),  # a class that never occurs counts as half a row
        }

    settings = paths, args.num_inputs, args.input_size, sources, reading
    return cached(run, filter(None, paths.values()), settings, build)


def reader(encoder: Encoder) -> clicks.Read:
    """For `clicks.predictor`, if the model was trained on files of ids."""
    shape = encoder["fields"], sum(encoder["sizes"])
    return lambda source, reading: (({}, batch) for batch in read_ids(source, reading, *shape))


def given_pairs(run: Run, encoder: Encoder) -> list[int] | None:
    """Under --stage 1, the mask of the pairs to keep. A run that has them already needs no file."""
    own = Path(run.args.output_dir, "comb_mask.npy")
    path = Path(run.args.comb_mask or (own if own.exists() else "comb_mask.npy"))
    refuse_changed_file(run, "comb_mask", path)
    if run.resuming and run.earlier_encoders["stage"] == 1:
        return None
    fields = len(field_names(encoder))
    try:
        mask = np.asarray(np.load(path, allow_pickle=False)).ravel()
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read the pairs for stage 1 from {path}. Run stage 0, or set --comb_mask") from error
    pairs = math.comb(fields, 2)
    if len(mask) != pairs or not set(mask.tolist()) <= {0, 1}:
        raise InputError(f"{path} must hold a 0 or 1 for each of the {pairs} pairs of {fields} fields")
    log.info(f"pairs from {path}")
    return mask.astype(int).tolist()


class Reports:
    """Upstream's line about every few batches, and its snapshot after each epoch."""

    def __init__(self, run: Run, tally: Tally, per_pass: int) -> None:
        self.run = run
        self.tally = tally
        self.per_pass = per_pass
        self.costs: list[tuple[float, float]] = []  # of each batch since the last line: seconds to read, and in all

    def after_step(self, figures: Mapping[str, Any], step: int, rows: int, began: float, read: float) -> None:
        """`step` counts from the stage's start. It `began` at one time, and had its batch `read` at another."""
        args = self.run.args
        epoch, number = divmod(step, self.per_pass)
        if args.print_interval:
            self.costs.append((read - began, time.perf_counter() - began))
        if args.print_interval and number % args.print_interval == 0:
            reading, whole = np.mean(self.costs, 0)
            tallied = self.tally.scores()
            scores = {"auc": tallied["auc"], "logloss": tallied["logloss"]}
            costs = {"avg_reader_cost": reading, "avg_batch_cost": whole, "ips": round(rows / whole)}
            latest = {name: float(value) for name, value in figures.items()}
            log.info(log.fields({"epoch": epoch, "batch": number} | latest | scores | costs))
            self.costs.clear()
        if args.snapshots and self.run.folder and number == self.per_pass - 1:
            snapshot = self.run.latest(self.run.model) | {"step": self.run.step + 1}
            checkpoint.save(self.run.folder / f"stage{self.run.encoders['stage']}/{epoch}/model.pt", snapshot)


def infer(args: Namespace, trainer: str, script: str, build_model: Callable[..., torch.nn.Module]) -> None:
    """Upstream's evaluation: the scores of each epoch's snapshot."""
    hardware = select_hardware(args)
    source = args.test_data or args.test_data_dir
    folder = Path(args.infer_load_path or args.output_dir, "stage0" if args.stage == "0" else "stage1")
    names = [path.parent.name for path in folder.glob("*/model.pt")]
    epochs = sorted(int(name) for name in names if name.isdigit())
    epochs = [epoch for epoch in epochs if args.infer_start_epoch <= epoch < args.infer_end_epoch]
    if not (source and epochs):
        raise InputError(f"--infer needs test data, and in {folder} the epochs of a run with --snapshots")
    for epoch in epochs:
        args.checkpoint = folder / str(epoch) / "model.pt"
        model, saved = load_network(args, hardware, trainer, script, build_model)
        read = clicks.reader(saved["encoders"]) if saved["encoders"]["schema"] else reader(saved["encoders"])
        batches = (batch for _, batch in read(source, pick(ReadOptions, args)))
        whole = np.hstack([table(logits_of(model, Rows(batch)), batch) for batch in batches])
        labelled = whole[:, ~np.isnan(whole[LABEL])]
        if not labelled.size:
            raise InputError(f"{source} has no labels to score by")
        log.info(log.fields({"epoch": epoch, **score(labelled)}))
