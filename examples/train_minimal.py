"""The smallest trainer that keeps the promises of docs/batch-jobs.md. It needs only the core of common/.

A small network learns a wavy surface from generated points. Copy this file beside common/ to start your own.

  python examples/train_minimal.py --stop_after_steps 300   # stops with status 75, as it does on a signal
  python examples/train_minimal.py                          # resumes, and ends exactly as an unbroken run would
"""

import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))  # a copy that stands beside common/ does not need this

from common import checkpoint, cli, ranks
from common.hardware import select_hardware
from common.run import Run

TRAINER = "train_minimal"
FILE_FLAGS = ["train_data", "valid_data", "test_data", "predict", "predictions_path", "checkpoint"]


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = cli.Parser(TRAINER, __doc__, presets={"tuned": {}}, aliases={})
    parser.usage = f"{cli.program(TRAINER)} [flags]"
    parser.reword(**dict.fromkeys(FILE_FLAGS))
    add = parser.group("model and training")
    add("--width", type=cli.positive, default=64, help="The width of the hidden layers.")
    add("--epochs", type=cli.positive, default=20, help="The number of passes over the data.")
    add("--batch_size", type=cli.positive, default=64, help="The number of points in a step.")
    add("--lr", type=cli.factor, default=0.01, help="The learning rate.")
    args = parser.parse(argv)
    parser.apply_preset(args, "tuned")
    if any(getattr(args, name) for name in FILE_FLAGS):
        parser.error("this example reads no files; put your own data into make_points")
    cli.warn_unused(args, "valid_fraction split split_seed", why="on generated points")
    return args


def make_points(count: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Inputs (count, 2) and noisy targets (count,)."""
    generator = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(count, 2, generator=generator) - 2
    noise = 0.1 * torch.randn(count, generator=generator)
    y = torch.sin(2 * x[:, 0]) * x[:, 1] + noise
    return x.to(device), y.to(device)


def build_model(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, width),
        nn.ReLU(),
        nn.Dropout(0.05),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 1),
        nn.Flatten(0),
    )


@torch.no_grad()
def evaluate(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, float]:
    model.eval()
    return {"rmse": F.mse_loss(model(x), y).sqrt().item()}


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__) as run:
        hardware = select_hardware(args)
        x, y = make_points(4000, 0, hardware.device)
        valid_x, valid_y = make_points(1000, 1, hardware.device)
        model = hardware.build(lambda: build_model(args.width), "Lower --width")
        start = run.starting_weights()
        if start:
            checkpoint.copy_weights(model, start["model"])
        net = hardware.parallel(model)
        optimizer = torch.optim.Adam(model.parameters(), args.lr)
        per_epoch = math.ceil(len(x) / args.batch_size)
        steps = args.epochs * per_epoch
        # If the folder holds a run, this restores its weights, optimizer, random state and run.step.
        run.begin(model, [optimizer], steps=steps, encoders={}, data={}, columns=["valid_rmse"], may_change=["epochs"])

        while run.step < steps:
            run.stop_if_asked()  # on a signal, --max_minutes or --stop_after_steps: save, and exit with status 75
            run.save_if_due()
            epoch, batch = divmod(run.step, per_epoch)
            order = np.random.default_rng([args.seed, epoch]).permutation(len(x))  # the same again after a resume
            rows = order[batch * args.batch_size : (batch + 1) * args.batch_size]
            own = ranks.share(rows)  # all of them, unless torchrun has started several processes
            with run.timed(len(rows)):
                model.train()
                with hardware.autocast():
                    predictions = net(x[own]).float()
                loss = F.mse_loss(predictions, y[own], reduction="sum") / len(rows)
                run.require_finite(ranks.total(loss.item()))
                optimizer.zero_grad()
                loss.backward()
                ranks.sum_gradients(model.parameters())
                optimizer.step()
            run.step += 1
            if run.step % per_epoch == 0:
                scores = evaluate(model, valid_x, valid_y)
                run.keep_if_best(scores, "rmse")
                run.record({"valid_rmse": scores["rmse"]})

        if not run.finished:
            run.save()
            baseline = {"rmse": (valid_y - y.mean()).square().mean().sqrt().item()}
            run.finish(run.best["valid"], test={}, baseline_valid=baseline, baseline_test={})
        run.report("rmse", "mean", next_flags=[])


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    train(parse_flags(argv))


if __name__ == "__main__":
    sys.exit(main())
