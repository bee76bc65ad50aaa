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
from benchmarks.timing import compare
from common import cli
from common.graphs.batches import Batch
from common.graphs.operators import channel_operators
from common.graphs.splits import epoch_batches
from common.hardware import select_hardware


def plain_forward(model: Any, batch: Batch) -> Tensor:
    """A product for each message, with all K eigenpairs, in a batch padded to its largest graph."""
    arch = model.arch
    missing = arch.num_eig_vec - batch["eigenvalues"].shape[1]
    values = F.pad(batch["eigenvalues"], (0, missing))
    v = F.pad(batch["eigenvectors"], (0, missing))
    powers = torch.stack([values**exponent for exponent in arch.long_diffusion_dist], 2)
    channels = channel_operators(batch["adjacency"], batch["real"]).unbind(1)
    h = model.embedding(batch["atoms"])
    for t in range(arch.num_layer):
        long_range = [v @ u.diag_embed() @ v.mT for u in model.spectral_filter[t](powers).unbind(2)]
        messages = [operator @ h for operator in [*long_range, *channels]]
        h = model.filter[str(t)](torch.cat(messages, 2)).relu()
    real = batch["real"][..., None]
    gated = model.att_func(h).sigmoid() * model.filter[str(arch.num_layer)](h)
    return (gated * real).sum(1) / real.sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    parser.add_argument("data", type=Path, help="The folder that holds qm8/.")
    known, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        sample = write_molecules(known.data / "qm8/qm8.csv", Path(folder))["valid"]
        args = trainer.parse_flags(["--preset=paper", "--target=all", "--silent", f"--train_data={sample}", *flags])
        hardware = select_hardware(args)
        data = trainer.load_data(args, None, {})
    train = data.parts["training"]
    model = trainer.new_model(vars(args), data.encoder, hardware)
    learner = trainer.Learner(model, train, cli.pick(trainer.Recipe, args), hardware)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters(), args.lr)

    def plain_step(rows: np.ndarray) -> float:
        outputs = plain_forward(plain, train.batch(rows, device=hardware.device))
        loss = F.mse_loss(outputs, train.targets[rows].to(hardware.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    order = np.random.default_rng(0).permutation(len(train))
    for rows in order[:192].reshape(3, -1):
        np.testing.assert_allclose(learner.step(rows, args.lr, 0), plain_step(rows), rtol=1e-4)
    mixed = np.split(order, range(args.batch_size, len(order), args.batch_size))
    by_size = epoch_batches(train.sizes, args.batch_size, [args.seed, 0], args.shuffle, args.bucket)
    compare(
        f"LanczosNet, an epoch of {len(by_size)} steps",
        lambda: [plain_step(rows) for rows in mixed],
        lambda: [learner.step(rows, args.lr, 0) for rows in by_size],
        rounds=2,
    )


if __name__ == "__main__":
    main()
