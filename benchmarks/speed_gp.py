"""Speed of train_gp.py at the published size: 8 + 8 blocks of width 256, and 64 of upstream's data sets."""

import argparse
import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import train_gp as trainer
from benchmarks.timing import compare, report_products
from common.hardware import Hardware, select_hardware
from common.rates import set_rate
from common.regression.sets import SEEDS, DataSet, Sets
from common.upstream import ahgp

NOISE = 0.01
CHECKED_SETS = 8


class Padded(NamedTuple):
    """All sets, padded to the most points N and the most columns D."""

    x: Tensor  # (B, N, D)
    y: Tensor  # (B, N)
    points: Tensor  # (B, N), 1 where real
    columns: Tensor  # (B, D), 1 where real


def pad(sets: Sequence[DataSet], like: Tensor) -> Padded:
    n = max(one["X"].shape[0] for one in sets)
    d = max(one["X"].shape[1] for one in sets)
    x = torch.zeros(len(sets), n, d)
    y = torch.zeros(len(sets), n)
    points = torch.zeros(len(sets), n)
    columns = torch.zeros(len(sets), d)
    for b, one in enumerate(sets):
        height, width = one["X"].shape
        x[b, :height, :width] = one["X"]
        y[b, :height] = one["f"]
        points[b, :height] = 1
        columns[b, :width] = 1
    return Padded(x.to(like), y.to(like), points.to(like), columns.to(like))


def padded_block(block: Any, z: Tensor, real: Tensor) -> Tensor:
    def by_head(layer: Any) -> Tensor:
        return layer(z).unflatten(2, (trainer.ATTENTION_HEADS, -1)).transpose(1, 2)

    q, k, v = map(by_head, (block.query, block.key, block.value))
    logits = q @ k.mT / q.shape[3] ** 0.5
    weights = logits.masked_fill(real[:, None, None] == 0, -1e9).softmax(3)
    attended = (F.dropout(weights, block.rate) @ v).transpose(1, 2).flatten(2)
    mixed = block.final_linear(torch.cat([z, attended], 2)).relu()
    return block.layer_norm(z + F.dropout(mixed, block.rate))


def padded_encoding(model: Any, batch: Padded) -> Tensor:
    """(B, D, H)."""
    size, _, d = batch.x.shape
    pairs = torch.stack([batch.x, batch.y[..., None].expand_as(batch.x)], 3)
    z = model.input_projection(pairs.transpose(1, 2).flatten(0, 1))
    real = batch.points.repeat_interleave(d, 0)
    for block in model.self_attentions1:
        z = padded_block(block, z, real)
    means = (z * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    z = means.view(size, d, -1)
    for block in model.self_attentions2:
        z = padded_block(block, z, batch.columns)
    return z


def padded_head(layers: Any, z: Tensor, rate: float) -> Tensor:
    """(B, 1, 1, D, M)."""
    *hidden_layers, last_layer = layers
    for layer in hidden_layers:
        z = F.dropout(layer(z).relu(), rate)
    return last_layer(z).clamp(-10, 10)[:, None, None]


def padded_loss(model: Any, sets: Sequence[DataSet]) -> Tensor:
    """The mean NMLL, with all of the kernel's terms in one array."""
    batch = pad(sets, like=next(model.parameters()))
    x, y, points, _ = batch
    z = padded_encoding(model, batch)
    var = padded_head(model.filter_var, z, model.rate).exp()
    weights = padded_head(model.filter_weights, z, model.rate).softmax(4)
    t = (x[:, :, None] - x[:, None])[..., None]  # (B, N, N, D, 1)
    terms = weights * (-2 * math.pi**2 * var * t**2).exp()
    k = terms.sum(4).prod(3) * points[:, None] * points[..., None]
    a = k + (NOISE * points + 1 - points).diag_embed()  # a padded point has a variance of 1, so it adds nothing
    misfit = (y * torch.linalg.solve(a, y)).sum(1)
    per_point = (misfit + torch.logdet(a)) / (2 * points.sum(1))
    return per_point.mean() + math.log(2 * math.pi) / 2


def check_gradients(args: argparse.Namespace, hardware: Hardware, sets: Sets) -> None:
    """Without dropout, both ways give the same gradients."""
    args = argparse.Namespace(**vars(args) | {"dropout": 0, "block_dropout": 0})
    model = trainer.build_model(args).to(hardware.device)
    plain = copy.deepcopy(model)
    trainer.train_step(model, torch.optim.SGD(model.parameters(), lr=0), sets, args, hardware)
    padded_loss(plain, sets).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-2, atol=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    _, trainer_flags = parser.parse_known_args()
    args = trainer.parse_flags(["--preset", "paper", "--silent", *trainer_flags])
    hardware = select_hardware(args)
    sets = [one | {"noise": torch.tensor([NOISE])} for one in ahgp.generate(SEEDS["train"], args.batch_size)]

    check_gradients(args, hardware, sets[:CHECKED_SETS])
    model = trainer.build_model(args).to(hardware.device)
    own_optimizer = trainer.build_optimizer(model, args)
    set_rate(own_optimizer, args.lr)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters(), args.lr)

    def plain_step() -> None:
        optimizer.zero_grad()
        padded_loss(plain, sets).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimizer.step()

    def tuned_step() -> None:
        trainer.train_step(model, own_optimizer, sets, args, hardware)

    compare("GP network step", plain_step, tuned_step, rounds=3)
    report_products("GP network step", tuned_step, rounds=1)


if __name__ == "__main__":
    main()
