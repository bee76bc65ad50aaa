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
from common import device

__all__ = ["main"]


def plain_forward(model: Any, batch: trainer.Batch) -> Tensor:
    """A product for each message, with all K eigenpairs, in a batch padded to its largest graph."""
    missing, real = model.s.num_eig_vec - batch["eigenvalues"].shape[1], batch["real"][..., None]
    values, v = (F.pad(batch[name], (0, missing)) for name in ("eigenvalues", "eigenvectors"))
    h, operators = model.embedding(batch["atoms"]), trainer.channels(batch["adjacency"], batch["real"])
    powers = torch.stack([values**s for s in model.s.long_diffusion_dist], 2)
    for t in range(model.s.num_layer):
        long_range = [v @ u.diag_embed() @ v.mT for u in model.spectral_filter[t](powers).unbind(2)]
        h = model.filter[str(t)](torch.cat([m @ h for m in [*long_range, *operators.unbind(1)]], 2)).relu()
    return (model.att_func(h).sigmoid() * model.filter[str(model.s.num_layer)](h) * real).sum(1) / real.sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    parser.add_argument("data", type=Path, help="the folder that holds qm8/")
    known, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        sample = write_molecules(known.data / "qm8/qm8.csv", Path(folder))["valid"]
        args = trainer.parse_flags([*"--preset paper --target all --silent --train_data".split(), str(sample), *flags])
        where, data = device.select(args), trainer.load_data(args, None, {})
    learner, train = trainer.Learner(trainer.new_model(args, data.encoder, where), data, args), data.parts["training"]
    plain, order = copy.deepcopy(learner.model), np.random.default_rng(0).permutation(len(train))
    optimizer = torch.optim.Adam(plain.parameters(), args.lr)

    def plain_step(rows: np.ndarray) -> float:
        batch = {name: tensor.to(where) for name, tensor in train.batch(rows).items()}
        optimizer.zero_grad()
        (loss := F.mse_loss(plain_forward(plain, batch), train.targets[rows].to(where))).backward()
        optimizer.step()
        return loss.item()

    for rows in order[:192].reshape(3, -1):
        np.testing.assert_allclose(learner.step(rows, args.lr, 0), plain_step(rows), rtol=1e-4)
    tuned = trainer.epoch_batches(train.sizes, args, 0)
    compare(
        f"LanczosNet, an epoch of {len(tuned)} steps",
        lambda: [plain_step(rows) for rows in np.split(order, range(args.batch_size, len(order), args.batch_size))],
        lambda: [learner.step(rows, args.lr, 0) for rows in tuned],
        rounds=2,
    )


if __name__ == "__main__":
    main()
