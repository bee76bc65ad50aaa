"""Speed of train_ads_mlp.py and train_autofis.py at the published sizes, and of encoding a raw log."""

import argparse
import copy
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_ads_mlp as mlp
import train_autofis as autofis
from benchmarks.timing import compare, peak_bytes, report_products
from common import clicks, rates
from common.clicks.rows import Rows
from common.hardware import select_hardware
from common.kernels.compressed import Compressed
from common.run import Run
from common.upstream import ads_trainer

MLP_STEPS = 1000


def time_mlp(flags: list[str]) -> None:
    """1500-128-64-32-2 on upstream's batch of 100. Ours also assembles each batch and keeps the scores."""
    args = mlp.build_parser().resolve(["--benchmark", "--silent", "--rateOfLearning", "0.001", *flags])
    hardware = select_hardware(args)
    data = ads_trainer.load(args, Run(args, mlp.TRAINER, __file__, write=False))
    assert data
    model = mlp.build_model(args, data.encoder).to(hardware.device)
    own_optimizer = mlp.build_optimizer(model, args)
    penalty = clicks.Penalty(0, data, args.batchSize, hardware.device)
    rows = np.arange(args.batchSize)
    tally = clicks.Tally({})

    def learn(step: int) -> tuple[dict[str, Tensor], Tensor, dict[str, Tensor]]:
        batch = data.train.batch(rows, hardware.device)
        rates.set_rate(own_optimizer, args.rateOfLearning)
        return batch, *mlp.train_step(model, own_optimizer, batch, args, hardware, penalty, step)

    net = nn.Sequential()
    for k, (inputs, outputs) in enumerate(itertools.pairwise([args.input_dim, *args.hidden, 2])):
        layer = nn.Linear(inputs, outputs)
        layer.load_state_dict({"weight": model.fc[k].w, "bias": model.fc[k].b})
        net.extend([nn.ReLU(), layer] if k else [layer])
    net.to(hardware.device)
    optimizer = torch.optim.SGD(net.parameters(), args.rateOfLearning)
    batch = data.train.batch(rows, hardware.device)
    x = batch["dense"]
    labels = batch["label"].long()

    def bare() -> None:
        for _ in range(MLP_STEPS):
            optimizer.zero_grad()
            F.cross_entropy(net(x), labels).backward()
            optimizer.step()

    def ours() -> None:
        for step in range(MLP_STEPS):
            batch, logits, _ = learn(step)
            tally.add(logits, batch)

    compare(f"{MLP_STEPS} MLP steps, one process", bare, ours, rounds=7)
    torch.testing.assert_close(model(batch), net(x).diff()[:, 0], rtol=0.01, atol=0.01)
    if hardware.device.type == "cpu":
        processes = max(2, torch.get_num_threads())
        with clicks.start_workers(learn, processes, model, own_optimizer) as workers:

            def in_workers() -> None:
                assert workers
                for table, _ in workers.do(range(MLP_STEPS)):
                    tally.add_table(torch.from_numpy(table))

            compare(f"{MLP_STEPS} MLP steps, {processes} hogwild processes", bare, in_workers, rounds=7)


@torch.no_grad()
def time_csr() -> None:
    layer = mlp.Pruned(1500, 512)
    layer.prune(layer.w.abs(), np.inf, 0.05)
    compressed = Compressed(layer.w, layer.b)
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
            h = linear(h)
            h = h if norm is None else norm(h).relu()
        return F.embedding(ids, model.w_embeddings.weight).sum((1, 2)) + (products * model.mask).sum(1) + h[:, 0]


def time_autofis(flags: list[str]) -> None:
    """39 fields, 1,178,909 ids, 5 x 700, batch 2,000. One batch is repeated, where row-wise Adam equals dense Adam."""
    args = autofis.parse_flags(["--preset", "paper", "--dense_adam", "false", "--silent", *flags])
    hardware = select_hardware(args)
    random = np.random.default_rng(0)
    size = 1_178_909
    per_field = size // 39
    ids = per_field ** random.random((2000, 39)) + np.arange(39) * per_field - 1  # long-tailed in each field
    arrays = {
        "ids": ids.astype(np.int32),
        "label": random.integers(0, 2, 2000).astype(np.float32),
        "weight": np.ones(2000, np.float32),
    }
    encoder = autofis.Stage(
        schema=None,
        fields=39,
        sizes=[size],
        counts=torch.ones(size),
        stage=0,
        comb_mask=None,
        pair_factor=1,
        first_step=0,
    )
    data = clicks.Data(encoder, {}, Rows(arrays))
    batch = data.train.batch(np.arange(2000), hardware.device)
    model = autofis.build_model(args, encoder, sparse=True).to(hardware.device)
    optimizers = autofis.build_optimizers(model, args, layer_decay=0, search_steps=1)
    penalty = clicks.Penalty(0, data, 2000, hardware.device)
    plain = PlainAutoFIS(model, 39)
    losses: dict[str, list[float]] = {"plain": [], "tuned": []}
    adam = torch.optim.Adam([p for p in plain.parameters() if p is not plain.model.mask], args.learning_rate)
    grda = autofis.GRDA([plain.model.mask], 1.0, args.grad_c, args.grad_mu)
    grda.load_state_dict(copy.deepcopy(optimizers[-1].state_dict()))

    def plain_step() -> None:
        loss = F.binary_cross_entropy_with_logits(plain(batch["ids"]), batch["label"])
        plain.zero_grad()
        loss.backward()
        adam.step()
        grda.step()
        losses["plain"].append(loss.item())

    def tuned_step() -> None:
        _, figures = autofis.train_step(model, optimizers, batch, args, hardware, penalty, args.learning_rate)
        losses["tuned"].append(figures["loss"].item())

    compare("AutoFIS step", plain_step, tuned_step, rounds=8)
    np.testing.assert_allclose(losses["tuned"][:3], losses["plain"][:3], rtol=0.01)  # later, both are close to 0
    report_products("AutoFIS step", tuned_step)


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


def encode(flags: list[str]) -> None:
    args = mlp.build_parser().resolve([*flags, "--silent", "--restart"])
    clicks.load(args, Run(args, mlp.TRAINER, __file__))


def time_encoding() -> None:
    for rows in (200_000, 2_000_000):
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder, "log.tsv"), rows)
            flags = ["--train_data", f"{folder}/log.tsv", "--output_dir", folder]
            started = time.perf_counter()
            encode(flags)
            rate = rows / (time.perf_counter() - started)
            peak = peak_bytes("import sys; from benchmarks.speed_clicks import encode; encode(sys.argv[1:])", flags)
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
