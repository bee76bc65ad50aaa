"""Speed of train_ads_mlp.py and train_autofis.py at the published sizes, and of encoding a raw log."""

import argparse
import copy
import itertools
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_ads_mlp as mlp
import train_autofis as autofis
from benchmarks.timing import compare, peak_bytes
from common import cli
from common.clicks.cache import Data
from common.clicks.rows import Rows
from common.clicks.scores import Tally
from common.hardware import select_hardware

MLP_STEPS = 1000


def time_mlp(flags: list[str]) -> None:
    """1500-128-64-32-2 on upstream's batch of 100. Ours also assembles each batch and keeps the scores."""
    args = mlp.parse_flags(["--benchmark", "--silent", "--rateOfLearning", "0.001", "--learnRateDecay", "0", *flags])
    hardware = select_hardware(args)
    data = mlp.load_data(args, Path())
    model = mlp.new_model(vars(args), data.encoder, hardware)
    learner = mlp.Learner(model, data, cli.pick(mlp.Recipe, args), hardware)
    tally = Tally({})

    net = nn.Sequential()
    for k, (inputs, outputs) in enumerate(itertools.pairwise([args.input_dim, *args.hidden, 2])):
        layer = nn.Linear(inputs, outputs)
        layer.load_state_dict({"weight": model.fc[k].w, "bias": model.fc[k].b})
        net.extend([nn.ReLU(), layer] if k else [layer])
    net.to(hardware.device)
    optimizer = torch.optim.SGD(net.parameters(), args.rateOfLearning)
    batch = learner.batch(0)
    x = batch["dense"]
    labels = batch["label"].long()

    def bare() -> None:
        for _ in range(MLP_STEPS):
            optimizer.zero_grad()
            F.cross_entropy(net(x), labels).backward()
            optimizer.step()

    def ours() -> None:
        for step in range(MLP_STEPS):
            tally.add(learner.learn_from(step))

    compare(f"{MLP_STEPS} MLP steps, one process", bare, ours, rounds=7)
    torch.testing.assert_close(model(batch), net(x).diff()[:, 0], rtol=0.01, atol=0.01)
    if hardware.device.type == "cpu":
        processes = max(2, torch.get_num_threads())
        learner.recipe = replace(learner.recipe, numThreads=processes)
        with learner.start_workers() as workers:
            assert workers
            label = f"{MLP_STEPS} MLP steps, {processes} hogwild processes"
            compare(label, bare, lambda: tally.add(workers.do(range(MLP_STEPS)), MLP_STEPS), rounds=7)


@torch.no_grad()
def time_csr() -> None:
    layer = mlp.Pruned(1500, 512)
    layer.prune(layer.w.abs(), np.inf, 0.05)
    compressed = mlp.Compressed(layer)
    for rows in (100, 2000):
        x = torch.randn(rows, 1500)
        torch.testing.assert_close(compressed(x), layer(x), rtol=0, atol=1e-4)
        label = f"1500 x 512 layer at 5%, {rows} rows"
        compare(label, partial(F.linear, x, layer.w, layer.b), partial(compressed, x), rounds=100)


class PlainAutoFIS(nn.Module):
    """The direct way: both embeddings of every pair are gathered, and the tables' gradients are dense."""

    def __init__(self, model: autofis.AutoFIS, fields: int) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.first = model.pairs // fields
        self.second = model.pairs % fields

    def forward(self, ids: Tensor) -> Tensor:
        model = self.model
        e = F.embedding(ids, model.v_embeddings.weight)
        products = model.bn2((e[:, self.first] * e[:, self.second]).sum(2))
        h = e.flatten(1)
        for linear, norm in zip(model.linear, [*model.bn, None], strict=True):
            h = nn.Linear.forward(linear, h)  # type: ignore[arg-type]
            h = h if norm is None else norm(h).relu()
        return F.embedding(ids, model.w_embeddings.weight).sum((1, 2)) + (products * model.mask).sum(1) + h[:, 0]


def time_autofis(flags: list[str]) -> None:
    """39 fields, 1,178,909 ids, 5 x 700, batch 2,000. One batch is repeated, where row-wise Adam equals dense Adam."""
    args = autofis.parse_flags(["--preset", "paper", "--silent", *flags])
    hardware = select_hardware(args)
    random = np.random.default_rng(0)
    size = 1_178_909
    per_field = size // 39
    ids = per_field ** random.random((2000, 39)) + np.arange(39) * per_field - 1  # long-tailed in each field
    batch = {
        "ids": ids.astype(np.int32),
        "label": random.integers(0, 2, 2000).astype(np.float32),
        "weight": np.ones(2000, np.float32),
    }
    encoder = {"schema": None, "fields": 39, "sizes": [size], "counts": torch.ones(size), "comb_mask": None, "stage": 0}
    model = autofis.new_model(vars(args), encoder, hardware)
    learner = autofis.Learner(model, Data(encoder, {}, Rows(batch)), cli.pick(autofis.Recipe, args), hardware)
    learner.set_rate(args.learning_rate)
    plain = PlainAutoFIS(model, 39)
    losses: dict[str, list[float]] = {"plain": [], "tuned": []}
    adam = torch.optim.Adam([p for p in plain.parameters() if p is not plain.model.mask], args.learning_rate)
    grda = autofis.GRDA([plain.model.mask], 1.0, args.grad_c, args.grad_mu)
    grda.load_state_dict(copy.deepcopy(learner.grda.state_dict()))

    def plain_step() -> None:
        x = torch.from_numpy(batch["ids"]).to(hardware.device)
        y = torch.from_numpy(batch["label"]).to(hardware.device)
        loss = F.binary_cross_entropy_with_logits(plain(x), y)
        plain.zero_grad()
        loss.backward()
        adam.step()
        grda.step()
        losses["plain"].append(loss.item())

    compare("AutoFIS step", plain_step, lambda: losses["tuned"].append(learner.step(batch).loss), rounds=8)
    np.testing.assert_allclose(losses["tuned"][:3], losses["plain"][:3], rtol=0.01)  # later, both are close to 0


def write_log(path: Path, rows: int) -> None:
    """In Criteo's layout, with long-tailed values from at most 30,000 a column, and a tenth of the cells empty."""
    random = np.random.default_rng(0)
    sizes = [3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000] * 3
    pools = [np.arange(size).astype(str).astype(object) for size in sizes[3:9] * 2 + [50]]
    pools += [np.array([f"{n:08x}" for n in random.integers(0, 2**32, size)], object) for size in sizes[:26]]
    with path.open("w") as file:
        for _ in range(rows // 50_000):
            cells = [pool[(len(pool) ** random.random(50_000)).astype(int)] for pool in pools]
            columns = [random.choice(["0", "0", "0", "1"], 50_000)]
            columns += [np.where(random.random(50_000) < 0.1, "", column) for column in cells]
            file.writelines("\t".join(row) + "\n" for row in zip(*(c.tolist() for c in columns), strict=True))


def time_encoding() -> None:
    for rows in (200_000, 2_000_000):
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder, "log.tsv"), rows)
            flags = ["--train_data", f"{folder}/log.tsv", "--silent"]
            started = time.perf_counter()
            mlp.load_data(mlp.parse_flags(flags), Path(folder, "timed"))
            rate = rows / (time.perf_counter() - started)
            peak = peak_bytes(f"import train_ads_mlp as t; t.load_data(t.parse_flags(None), t.Path({folder!r}))", flags)
            print(f"encoding {rows:,} rows: {rate:,.0f} a second, peak memory {peak / 1e6:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainers.")
    parser.add_argument("--only", choices=["mlp", "csr", "autofis", "encoding"])
    args, flags = parser.parse_known_args()
    parts = {"mlp": lambda: time_mlp(flags), "csr": time_csr, "autofis": lambda: time_autofis(flags)}
    parts["encoding"] = time_encoding
    for name, part in parts.items():
        if args.only in (None, name):
            part()


if __name__ == "__main__":
    main()
