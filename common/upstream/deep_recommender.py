"""DeepRecommender's flags, its modes, and its files: bare weights, predictions and lines of norms."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, cli, log, ratings
from common.errors import InputError, require
from common.ratings.answers import RatingModel, in_blocks
from common.ratings.reading import usable
from common.ratings.scores import rmse
from common.run import Run
from common.tables import predictions, serving
from common.tables.options import ReadOptions, pick
from common.tables.table import Table
from common.upstream.parser import PRESETS, UpstreamParser

ALIASES = {
    "--train_data": "--path_to_train_data",
    "--valid_data": "--path_to_eval_data",
    "--output_dir": "--logdir",
    "--checkpoint": "--save_path",
}
BENCHMARK_WIDTH = 197_951
EVENTS = {"train_rmse": "Training_RMSE_per_epoch", "valid_rmse": "EVALUATION_RMSE", "seconds": "Epoch_time"}


class Parser(UpstreamParser):
    """With upstream's flags and aliases."""

    reporting_flags = ("snapshots", "summary_frequency")

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any]) -> None:
        super().__init__(trainer, doc, presets, ALIASES, ("random", "latest", "last"))
        add = self.group("upstream's outputs and other modes", affects="nothing")
        add("--snapshots", **cli.ON, help="Write model.epoch_N at each validation.")
        add("--summary_frequency", type=cli.count, default=100, help="Log the norms every N batches. 0 means never.")
        add("--nooutput", **cli.OFF, help="Write no files, except for the trace of --profile.")
        add("--path_to_predictions", metavar="FILE", help="Only print the RMSE of predictions in upstream's layout.")
        add("--benchmark", type=cli.positive, nargs="?", const=5, help="Only time N steps, or 5, on a random batch.")

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The flags over their preset, which is `upstream` if they name the data in its way."""
        args = self.parse(argv)
        if args.typed.keys() & {"user", "history", "similar_to", "exclude", "allowed"}:
            args.recommend = args.recommend or 10
        if sum(map(bool, [args.predict, args.user or args.history, args.similar_to])) > 1:
            self.error("give only one of --predict, --similar_to, and --user or --history")
        data_flag = args.typed.get("train_data") or args.typed.get("valid_data") or ""
        implied = "tuned" if args.recommend and args.preset != "demo" else None
        if data_flag.startswith("--path_to"):
            implied = "upstream"
        self.apply_preset(args, "paper" if args.benchmark else implied)

        applying = args.predict or args.recommend or args.checkpoint or args.predictions_path
        if not args.train_data and (args.test_data or (args.valid_data and not applying)):
            self.error("validation and test data need --train_data; --predict FILE scores a trained model")
        if applying and not (args.predict or args.recommend):  # upstream predicts its evaluation data
            if not (args.valid_data and (args.checkpoint or args.preset == "upstream")):
                self.error("say what to apply the model to, with --predict FILE or --recommend K")
            args.predict = args.valid_data
            if not args.checkpoint:
                args.checkpoint = "autorec.pt" if Path("autorec.pt").exists() else args.output_dir
        in_its_layout = args.preset == "upstream" and args.predict and args.predict == args.valid_data
        args.upstreams_mode = args.path_to_predictions or args.benchmark or in_its_layout
        if args.nooutput and (applying or args.onnx or args.tensorboard):
            self.error("--nooutput contradicts the flags that ask for a file")
        cli.warn_unused(args, "noise_prob", args.noise_prob and args.aug_step <= 0, "without --aug_step")
        if args.onnx:
            require("onnxscript", "--onnx", "onnx onnxscript")
        if args.preset in PRESETS and "onnx" not in args.typed and not args.nooutput:  # upstream always writes it
            args.onnx = bool(find_spec("onnxscript"))
        return args


def run_mode(
    run: Run,
    train: Callable[..., None],
    load_predictor: Callable[..., RatingModel],
    set_up: Callable[..., Any],
    refeed: Callable[..., Any],
) -> None:
    """Do what `args.upstreams_mode` asks, by these functions of the script. `run` is the benchmark's."""
    if run.args.path_to_predictions:
        _score_predictions(run.args)
    elif run.args.benchmark:
        _benchmark(run, set_up, refeed)
    else:
        ratings.train_or_predict(run.args, train, load_predictor, _write_predictions)


def complete(saved: Mapping[str, Any], args: Namespace, parser: cli.Parser) -> dict[str, Any]:
    """A checkpoint for upstream's bare weights. They get their ids from the training data, and flags from shapes."""
    weights = saved["model"]
    if "spread" in weights or "encode_w.0" not in weights:
        raise InputError(f"{args.checkpoint} is not in upstream's layout; use the run's best.pt")
    if not args.train_data:
        raise InputError(f"{args.checkpoint} holds no ids; add --path_to_train_data with the data it was trained on")
    names = (f"encode_w.{k}" for k in range(len(weights)))
    widths = [len(weights[name]) for name in names if name in weights]
    shapes = {"hidden_layers": widths, "constrained": "decode_w.0" not in weights}
    cli.inherit(args, vars(parser.read([])) | shapes)
    for name, value in shapes.items():
        if getattr(args, name) != value:
            raise InputError(f"--{name} is {getattr(args, name)}, but the model's is {value}; drop the flag")
    only_training = vars(args) | {"valid_data": None, "test_data": None, "valid_fraction": 0}
    data = ratings.load(Namespace(**only_training))
    return {"model": weights, "settings": vars(args), "encoders": data.encoders(args.major)}


def _write_predictions(args: Namespace, model: RatingModel) -> None:
    """User, item, prediction and rating, separated by tabs. Users come by first appearance, then items by column."""
    args.predictions_path = args.predictions_path or "out.txt"
    path = serving.output_path(args)
    lines, users, items, _ = model.read(args.predict, pick(ReadOptions, args), needs_items=True)
    lines = lines._replace(times=np.arange(len(users)))  # so that each line keeps the number of its row
    lines = usable(lines, args.predict, model.recommender.implicit)
    _, first, index = np.unique(lines.users, return_index=True, return_inverse=True)
    shape = len(index), int(lines.items.max()) + 1
    in_order = ratings.Ratings.build(first[index], lines.items, np.arange(len(index)), shape)  # the last of repeats
    lines = lines.take(in_order.values)
    columns = {
        "user": users[lines.times],
        "item": items[lines.times],
        "prediction": model.predict_lines(lines)[0],
        "rating": np.ones(len(lines.users)) if lines.ratings is None else lines.ratings,
    }
    predictions.write(path, in_blocks(columns), header=False)


def _score_predictions(args: Namespace) -> None:
    """Print the RMSE of a file in the layout of `_write_predictions`."""
    chunks = Table(args.path_to_predictions, pick(ReadOptions, args)).chunks([""] * 4)
    predicted, truth = np.hstack([[chunk.numbers(2), chunk.numbers(3)] for chunk in chunks])
    lacking = np.isnan(predicted - truth)
    if lacking.any():
        raise InputError(f"{args.path_to_predictions}: row {lacking.argmax() + 1} lacks a prediction or a rating")
    log.info(f"RMSE: {rmse(np.rint(predicted) if args.round else predicted, truth):.6f}")


def _benchmark(run: Run, set_up: Callable[..., Any], refeed: Callable[..., Any]) -> None:
    """Updates on one dense random batch. The first is not timed."""
    args = run.args
    if "auto" in vars(args).values():
        raise InputError("--benchmark has no data to size a model by; use --preset paper or upstream")
    if "batch_size" not in args.typed:
        args.batch_size = 256
    args.major = "user"
    with run:
        encoders = {"items": range(BENCHMARK_WIDTH), "schema": {"implicit": False}}
        model, optimizer = set_up(args, encoders, run.hardware)
        batch = torch.randn(args.batch_size, BENCHMARK_WIDTH).to(run.hardware.device)
        run.begin(model, [optimizer], steps=args.benchmark + 1, encoders={}, data={})
        for _ in run.epochs(run.steps):
            for x in run.batches(lambda _: batch):
                _, loss = refeed(model, optimizer, x, args, run.hardware)
                log.info(log.fields({"step": run.step, "loss": run.require_finite(loss.item())}))
        run.timer.report_profile()
        log.info(log.fields(run.timer.rates()))


class Reports:
    """What upstream reads and writes in a run's folder."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.losses: list[torch.Tensor] = []  # since the last line of norms

    def starting_weights(self) -> dict[str, Any]:
        """Without --init_from, a file called `model` gives them."""
        path = Path(self.run.args.output_dir, "model")
        return self.run.starting_weights(path if path.is_file() else None)

    def after_step(self, figures: Mapping[str, Any], epoch: int, batch: int) -> None:
        """If it is due, a line with the recent loss, and the norm of each parameter and of its gradient."""
        run = self.run
        self.losses.append(figures["train_loss"])
        if not run.args.summary_frequency or batch % run.args.summary_frequency:
            return
        mean = max(float(sum(self.losses)) / len(self.losses), 0)
        self.losses.clear()
        recent = {"train_loss": mean} if run.model.implicit else {"train_rmse": mean**0.5}
        shown = []
        events = {"Training_RMSE": recent.get("train_rmse")}
        for name, parameter in run.model.named_parameters():
            label = name.capitalize().replace("_w", "_W").replace(".", "_")
            norm = parameter.norm().item()
            gradient = 0 if parameter.grad is None else parameter.grad.norm().item()
            events |= {f"Variables/FrobNorm/{label}": norm, f"Gradients/FrobNorm/{label}": gradient}
            shown.append(f"{label}={norm:.4g}/{gradient:.4g}")
        log.info(f"epoch={epoch} batch={batch} {log.fields(recent)} norm/gradient: {' '.join(shown)}")
        run.metrics.add_events(run.step + 1, events)

    def after_epoch(self, epoch: int, is_validated: bool) -> None:
        """A snapshot if the epoch was validated, and its row under upstream's names for TensorBoard."""
        run = self.run
        self.losses.clear()
        if is_validated and run.args.snapshots and run.folder:
            checkpoint.save(run.folder / f"model.epoch_{epoch}", checkpoint.snapshot(run.model))
        row = run.metrics.rows[-1]
        run.metrics.add_events(run.step, {theirs: float(row[ours]) for ours, theirs in EVENTS.items() if row.get(ours)})

    def after_training(self) -> None:
        if self.run.folder:
            checkpoint.save(self.run.folder / "model.last", checkpoint.snapshot(self.run.model))
