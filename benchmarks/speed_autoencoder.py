"""Speed and memory of train_autoencoder.py, on generated ratings of the published size."""

import argparse
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

import train_autoencoder as trainer
from benchmarks.timing import compare, peak_bytes, report_products, seconds
from common import ratings
from common.hardware import Hardware, select_hardware
from common.kernels.dropout import dropout
from common.ratings import Ratings
from common.ratings.recommender import Recommender

ITEMS = 17_768
RATINGS_PER_USER = 125


class Plain:
    """The same network and updates, written the direct way: dense vectors and torch's default optimizer."""

    def __init__(self, state: Mapping[str, Tensor], args: argparse.Namespace) -> None:
        self.weights = {name: tensor.contiguous().clone().requires_grad_() for name, tensor in state.items()}
        self.optimizer = torch.optim.SGD(self.weights.values(), args.lr, momentum=0.9)
        self.args = args

    def forward(self, x: Tensor, training: bool) -> Tensor:
        for half in ("encode", "decode"):
            for k in range(len(self.args.hidden_layers)):
                x = F.selu(F.linear(x, self.weights[f"{half}_w.{k}"], self.weights[f"{half}_b.{k}"]))
            x = dropout(x, self.args.drop_prob, training and half == "encode")
        return x

    def step(self, x: Tensor) -> None:
        for _ in range(1 + self.args.aug_step):
            y = self.forward(x, training=True)
            mask = (x != 0).float()
            self.optimizer.zero_grad()
            (F.mse_loss(y * mask, x, reduction="sum") / mask.sum()).backward()
            self.optimizer.step()
            x = y.detach()


def random_ratings(users: int, per_user: int, items: int, seed: int) -> Ratings:
    """Item k is drawn in proportion to 1 / (k + 50), a long tail like that of film ratings."""
    random = np.random.default_rng(seed)
    columns = (50 * (items / 50 + 1) ** random.random(users * per_user) - 50).astype(np.int32)
    stars = random.integers(1, 6, len(columns)).astype(np.float32)
    return Ratings.build(np.repeat(np.arange(users, dtype=np.int32), per_user), columns, stars, (users, items))


def published_model(flags: list[str]) -> tuple[argparse.Namespace, Hardware, trainer.Autoencoder, Optimizer]:
    args = trainer.build_parser().resolve(["--preset", "paper", "--silent", *flags])
    hardware = select_hardware(args)
    encoders: Any = {"items": range(ITEMS), "schema": {"implicit": False}}
    return args, hardware, *trainer.set_up(args, encoders, hardware)


def time_steps(aug_step: int, flags: list[str]) -> None:
    # The rate does not change the work. At the published one, random ratings drive the weights to infinity.
    args, hardware, model, optimizer = published_model(["--aug_step", str(aug_step), "--lr", "1e-4", *flags])
    plain = Plain(model.state_dict(), args)
    start = {name: weight.detach().clone() for name, weight in plain.weights.items()}
    known = random_ratings(128 * 8, RATINGS_PER_USER + 5, ITEMS, 0)  # some draws repeat

    def batches() -> Iterator[Ratings]:
        for step in itertools.count():
            torch.manual_seed(step)  # the same dropout for both
            yield known.take(np.arange(128) + step % 8 * 128)

    def tuned_step(batch: Ratings) -> None:
        output, _ = trainer.train_step(model, optimizer, batch, args, hardware)
        for _ in range(aug_step):
            output, _ = trainer.refeed(model, optimizer, output, args, hardware)

    for_plain = batches()
    for_tuned = batches()
    compare(
        f"step with {aug_step} re-feeds",
        lambda: plain.step(next(for_plain).sparse().to(hardware.device).to_dense()),
        lambda: tuned_step(next(for_tuned)),
        rounds=25,
    )
    for name, weight in model.named_parameters():
        difference = (weight - plain.weights[name]).norm()
        change = (weight - start[name]).norm()
        assert difference < 0.01 * change, f"{name} differs by {difference}, after moving by {change}"
    report_products(f"step with {aug_step} re-feeds", lambda: tuned_step(next(for_tuned)))


@torch.no_grad()
def time_evaluation(flags: list[str]) -> None:
    args, hardware, model, _ = published_model(flags)
    plain = Plain(model.state_dict(), args)
    known = random_ratings(1024, RATINGS_PER_USER + 5, ITEMS, 0)
    wanted = random_ratings(1024, 12, ITEMS, 1)
    encoders: Any = {"is_trained": torch.ones(ITEMS, dtype=torch.bool)}
    recommender = Recommender(model, args, known, encoders)
    results = {}

    def one_at_a_time() -> None:
        outputs = []
        for user in np.arange(1024)[:, None]:
            x = known.take(user).sparse().to(hardware.device).to_dense()
            outputs.append(plain.forward(x, training=False)[0, wanted.take(user).columns])
        results["plain"] = torch.cat(outputs).cpu().numpy()

    def batched() -> None:
        results["tuned"] = recommender.predict(wanted.rows(), wanted.columns)[0]

    compare("evaluation of 1,024 users", one_at_a_time, batched, rounds=3)
    np.testing.assert_allclose(results["tuned"], results["plain"], atol=1e-4)


def write_ratings(path: Path, millions: int, shuffled: bool) -> int:
    """Upstream's layout, in the proportions of MovieLens 25M: 6,500 users a million, and 59,000 items."""
    random = np.random.default_rng(0)
    total = 0
    with path.open("w") as file:
        for block in range(millions):
            part = random_ratings(6500, 160, 59_000, block)
            users = part.rows() + 6500 * block
            users = random.integers(0, 6500 * millions, len(users)) if shuffled else users
            rows = zip(users.tolist(), part.columns.tolist(), part.values.tolist(), strict=True)
            file.writelines(f"{user}\t{item}\t{rating}\n" for user, item, rating in rows)
            total += len(users)
    return total


def time_loading(path: Path, shuffled: bool) -> None:
    total = write_ratings(path, 5, shuffled)
    args = trainer.build_parser().resolve(["--path_to_train_data", str(path), "--silent"])
    taken = sorted(seconds(lambda: ratings.load(args)) for _ in range(3))[1]
    print(f"loading {total:,} ratings, {'shuffled' if shuffled else 'by user'}: {total / taken / 1e6:.2f} million/s")


def measure_memory(path: Path, millions: int) -> None:
    total = write_ratings(path, millions, shuffled=False)
    idle = peak_bytes("import train_autoencoder")
    flags = ["--train_data", str(path), "--output_dir", str(path.with_name("run")), "--num_epochs", "1"]
    loading = "t.ratings.load(t.build_parser().resolve(None))"
    for label, statement in (("loading", loading), ("a tuned run", "assert t.main() == 0")):
        peak = peak_bytes(f"import train_autoencoder as t; {statement}", [*flags, "--silent"])
        print(f"{label}, {total:,} ratings: peak {peak / total:.1f} bytes each, {(peak - idle) / total:.1f} above idle")


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    parser.add_argument("--only", choices=["steps", "evaluation", "loading", "memory"])
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ratings.txt")
        if args.only in (None, "steps"):
            time_steps(1, flags)
            time_steps(0, flags)
        if args.only in (None, "evaluation"):
            time_evaluation(flags)
        if args.only in (None, "loading"):
            time_loading(path, shuffled=False)
            time_loading(path, shuffled=True)
        if args.only in (None, "memory"):
            measure_memory(path, 25)


if __name__ == "__main__":
    main()
