"""The smallest trainer that saves, resumes and predicts as the six do. Copy it beside common/ to start your own.

A small network predicts the last column of a table of numbers from the other columns.

  python examples/train_minimal.py                          # a demo on generated points
  python examples/train_minimal.py --train_data table.csv   # the same command resumes a stopped run
  python examples/train_minimal.py --predict new.csv
"""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))  # a copy that stands beside common/ does not need this

from common import checkpoint, cli, ranks
from common.errors import InputError
from common.folder import fingerprint
from common.hardware import Hardware, to_device
from common.order import Shuffled
from common.run import Run
from common.tables import options, serving
from common.tables.table import Table

TRAINER = "train_minimal"


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, presets={"demo": {}, "tuned": {}})
    add = parser.group("model", affects="model")
    add("--width", type=cli.positive, default=64, help="The width of the hidden layers.")
    add = parser.group("training")
    add("--epochs", type=cli.positive, default=20, help="The number of passes over the data.")
    add("--batch_size", type=cli.positive, default=64, help="The number of rows in a step.")
    add("--lr", type=cli.factor, default=0.01, help="The learning rate.")
    options.add_flags(parser.group)
    return parser


def make_points(count: int = 5000) -> dict[str, np.ndarray]:
    """A wavy surface, with noise."""
    random = np.random.default_rng(0)
    x, z = random.uniform(-2, 2, (2, count))
    return {"x": x, "z": z, "y": np.sin(2 * x) * z + random.normal(0, 0.1, count)}


def read(table: Table, names: list[str], columns: int) -> Tensor:
    """(rows, columns): the first columns of the training data, found by their `names`. A missing value is NaN."""
    chunks = table.chunks(names, range(columns))
    blocks = [np.column_stack([chunk.numbers(column) for column in range(columns)]) for chunk in chunks]
    return torch.from_numpy(np.concatenate(blocks)).float()


def load_data(args: Namespace) -> tuple[list[str], dict[str, Tensor]]:
    """The columns' names, and the training, validation and test rows."""
    reading = options.pick(options.ReadOptions, args)
    table = Table(serving.as_source(args.train_data or make_points()), reading)
    names = table.names
    parts = {"training": read(table, names, len(names))}
    for part, path in (("validation", args.valid_data), ("test", args.test_data)):
        parts[part] = read(Table(path, reading, names), names, len(names)) if path else parts["training"][:0]
    if len(names) < 2 or any(rows[:, -1].isnan().any() for rows in parts.values()):
        raise InputError("every row needs at least one input, and a target in the last column")
    if not args.valid_data:
        rows = parts["training"]
        in_order = np.arange(len(rows)) / len(rows)
        draws = in_order if args.split == "last" else np.random.default_rng(args.split_seed).permutation(in_order)
        is_held = draws >= 1 - args.valid_fraction
        parts |= {"training": rows[~is_held], "validation": rows[is_held]}
    return names, parts


class Net(nn.Module):
    """Works in standard deviations inside, and in the table's own units outside."""

    def __init__(self, args: Namespace, encoders: Mapping[str, Any]) -> None:
        super().__init__()
        self.mean = nn.Buffer(encoders["mean"], persistent=False)  # (columns,), of which the last is the target
        self.deviation = nn.Buffer(encoders["deviation"], persistent=False)
        self.layers = nn.Sequential(
            nn.Linear(len(self.mean) - 1, args.width),
            nn.ReLU(),
            nn.Dropout(0.05),
            nn.Linear(args.width, args.width),
            nn.ReLU(),
            nn.Linear(args.width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        """(B, inputs) -> (B,). A missing input counts as its column's mean."""
        standardised = (x - self.mean[:-1]) / self.deviation[:-1]
        y = self.layers(standardised.nan_to_num())[:, 0]
        return self.mean[-1] + self.deviation[-1] * y


def train_step(model: Net, optimizer: torch.optim.Optimizer, batch: Tensor, hardware: Hardware) -> Tensor:
    own = ranks.share(batch)  # all of it, unless torchrun has started several processes
    predictions = hardware.forward(model, own[:, :-1])
    loss = F.mse_loss(predictions, own[:, -1], reduction="sum") / len(batch) / model.deviation[-1] ** 2
    optimizer.zero_grad()
    loss.backward()
    ranks.sum_gradients(model.parameters())
    optimizer.step()
    return ranks.total(loss)


@torch.no_grad()
def evaluate(model: Net, rows: Tensor) -> dict[str, float]:
    return scores(model.eval()(rows[:, :-1]), rows)


def scores(predictions: Tensor, rows: Tensor) -> dict[str, float]:
    """Without rows there are none."""
    return {"rmse": (predictions - rows[:, -1]).square().mean().sqrt().item()} if len(rows) else {}


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__) as run:
        start = run.starting_weights()
        names, parts = load_data(args)
        mean = parts["training"].nanmean(0)
        deviation = (parts["training"] - mean).square().nanmean(0).sqrt()
        encoders = {"names": names, "mean": mean, "deviation": deviation.where(deviation > 0, 1)}
        fingerprints = {part: fingerprint(rows.numpy()) for part, rows in parts.items()}
        train_rows, valid_rows, test_rows = (rows.to(run.hardware.device) for rows in parts.values())

        model = run.hardware.build(lambda: Net(args, encoders), "Lower --width")
        if start:
            checkpoint.copy_weights(model, start["model"])
        optimizer = torch.optim.Adam(model.parameters(), args.lr)
        order = Shuffled(len(train_rows), args.batch_size, args.seed)
        steps = args.epochs * order.per_epoch
        # If the folder holds a run, this restores its weights, optimizer, random state and run.step.
        run.begin(model, [optimizer], steps=steps, encoders=encoders, data=fingerprints, may_change=["epochs"])

        for epoch in run.epochs(order.per_epoch):  # an epoch counts as done only after its validation
            model.train()
            for rows in run.batches(order):  # skips what is done, times steps, saves when due, and stops on a signal
                loss = train_step(model, optimizer, train_rows[to_device(rows, train_rows.device)], run.hardware)
                run.note(len(rows), train_loss=loss)
            valid = evaluate(model, valid_rows)
            run.keep_if_best(valid, "rmse")
            run.record({"epoch": epoch, **run.means(), "valid_rmse": valid.get("rmse")})

        if not run.finished:
            run.save()
            test = evaluate(run.best_model(), test_rows)
            baselines = [scores(model.mean[-1], rows) for rows in (valid_rows, test_rows)]
            run.finish(run.best["valid"], test, baseline_valid=baselines[0], baseline_test=baselines[1])
        run.report("rmse", baseline_name="mean", next_flags=None if args.train_data else [])


def load_predictor(args: Namespace, hardware: Hardware) -> serving.Model:
    model, saved = serving.load_network(args, hardware, TRAINER, __file__, Net)

    @torch.no_grad()
    def predict(source: Any, reading: options.ReadOptions) -> Iterator[dict[str, Any]]:
        names = saved["encoders"]["names"]
        inputs = read(Table(source, replace(reading, keep_empty=True), names), names, len(names) - 1)
        yield {"row": range(1, len(inputs) + 1), "prediction": model(inputs.to(hardware.device)).cpu().numpy()}

    return serving.Model(predict)


def load(path: str | Path, device: str = "cpu") -> serving.Model:
    """The trained model of a run's folder or a checkpoint."""
    return serving.load(build_parser(), load_predictor, path, device)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    serving.train_or_predict(build_parser().resolve(argv), train, load_predictor)


if __name__ == "__main__":
    sys.exit(main())
