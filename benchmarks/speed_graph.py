"""Speed of train_graph.py with the published LanczosNet, on a sample of QM8."""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_graph as trainer
from benchmarks.splits import write_molecules
from benchmarks.timing import compare, report_products
from common import rates
from common.hardware import select_hardware


def plain_forward(model: Any, batch: trainer.Batch) -> Tensor:
    """A product for each message, with all K eigenpairs, in a batch padded to its largest graph."""
    args = model.args
    missing = args.num_eig_vec - batch["eigenvalues"].shape[1]
    values = F.pad(batch["eigenvalues"], (0, missing))
    v = F.pad(batch["eigenvectors"], (0, missing))
    powers = torch.stack([values**exponent for exponent in args.long_diffusion_dist], 2)
    channels = batch["L"].unbind(1)
    h = model.embedding(batch["atoms"])
    for t in range(args.num_layer):
        long_range = [v @ u.diag_embed() @ v.mT for u in model.spectral_filter[t](powers).unbind(2)]
        messages = [operator @ h for operator in [*long_range, *channels]]
        h = model.filter[str(t)](torch.cat(messages, 2)).relu()
    real = batch["real"][..., None]
    gated = model.att_func(h).sigmoid() * model.filter[str(args.num_layer)](h)
    return (gated * real).sum(1) / real.sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    parser.add_argument("data", type=Path, help="The folder that holds qm8/.")
    known, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        sample = write_molecules(known.data / "qm8/qm8.csv", Path(folder))["valid"]
        args = trainer.parse_flags(["--preset=paper", "--target=all", "--silent", f"--train_data={sample}", *flags])
        hardware = select_hardware(args)
        train = trainer.load_data(args, None)["training"]
    model = trainer.build_model(args, train.encoder).to(hardware.device)
    apart = copy.copy(train)
    apart.prepare(**model.needs() | {"twins": False})
    train.prepare(**model.needs())
    optimizer = trainer.build_optimizer(model, args)
    rates.set_rate(optimizer, args.lr)
    plain = copy.deepcopy(model)
    plain_optimizer = torch.optim.Adam(plain.parameters(), args.lr)

    def tuned_step(rows: np.ndarray) -> Tensor:
        return trainer.train_step(model, optimizer, rows, args, hardware, train)["train_loss"]

    def plain_step(rows: np.ndarray) -> Tensor:
        batch = apart.batch(rows, hardware.device)
        loss = F.mse_loss(plain_forward(plain, batch), batch["targets"])
        plain_optimizer.zero_grad()
        loss.backward()
        plain_optimizer.step()
        return loss.detach()

    order = np.random.default_rng(0).permutation(len(train))
    for rows in order[:192].reshape(3, -1):
        torch.testing.assert_close(tuned_step(rows), plain_step(rows), rtol=1e-4, atol=0)
    mixed = np.split(order, range(args.batch_size, len(order), args.batch_size))
    by_size = list(map(train.order(0, args.batch_size, shuffle=True, bucket=True), range(len(mixed))))
    compare(
        f"LanczosNet, an epoch of {len(by_size)} steps",
        lambda: [plain_step(rows) for rows in mixed],
        lambda: [tuned_step(rows) for rows in by_size],
        rounds=2,
    )
    report_products("LanczosNet", lambda: [tuned_step(rows) for rows in by_size[:8]])


if __name__ == "__main__":
    main()
