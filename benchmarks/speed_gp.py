"""Speed of train_gp.py at the published size: 8 + 8 blocks of width 256, and 64 of upstream's data sets."""

import argparse
import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import train_gp as trainer
from benchmarks.timing import compare
from common import device

__all__ = ["main"]


def padded_block(block: Any, z: Tensor, real: Tensor) -> Tensor:
    parts = block.query, block.key, block.value
    q, k, v = (part(z).unflatten(2, (trainer.ATTENTION_HEADS, -1)).transpose(1, 2) for part in parts)
    weights = (q @ k.mT / q.shape[3] ** 0.5).masked_fill(real[:, None, None] == 0, -1e9).softmax(3)
    heads = (F.dropout(weights, block.rate) @ v).transpose(1, 2).flatten(2)
    return block.layer_norm(z + F.dropout(block.final_linear(torch.cat([z, heads], 2)).relu(), block.rate))


def padded_loss(model: Any, sets: list[trainer.DataSet]) -> Tensor:
    """All sets padded to the most points and columns, with the kernel's terms in one array."""
    n, d = (max(one["X"].shape[axis] for one in sets) for axis in (0, 1))
    x, y, points, columns = (torch.zeros(len(sets), *shape) for shape in ((n, d), (n,), (n,), (d,)))
    for b, one in enumerate(sets):
        rows, width = one["X"].shape
        x[b, :rows, :width], y[b, :rows], points[b, :rows], columns[b, :width] = one["X"], one["f"], 1, 1
    x, y, points, columns = (tensor.to(next(model.parameters())) for tensor in (x, y, points, columns))
    z = model.input_projection(torch.stack([x, y[..., None].expand_as(x)], 3).transpose(1, 2).flatten(0, 1))
    real = points.repeat_interleave(d, 0)
    for block in model.self_attentions1:
        z = padded_block(block, z, real)
    z = ((z * real[..., None]).sum(1) / real.sum(1, keepdim=True)).view(len(sets), d, -1)
    for block in model.self_attentions2:
        z = padded_block(block, z, columns)
    outputs = []
    for *hidden, last in (model.filter_var, model.filter_weights):
        h = z
        for layer in hidden:
            h = F.dropout(layer(h).relu(), model.rate)
        outputs.append(last(h).clamp(-10, 10)[:, None, None])
    t = (x[:, :, None] - x[:, None])[..., None]
    k = (outputs[1].softmax(4) * (-2 * math.pi**2 * outputs[0].exp() * t**2).exp()).sum(4).prod(3)
    a = k * points[:, None] * points[..., None] + (0.01 * points + 1 - points).diag_embed()
    both = (y * torch.linalg.solve(a, y)).sum(1) + torch.logdet(a)
    return (both / (2 * points.sum(1))).mean() + math.log(2 * math.pi) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    flags = ["--preset", "paper", "--silent", *parser.parse_known_args()[1]]
    args, exact = trainer.parse_flags(flags), trainer.parse_flags([*flags, "--dropout", "0", "--block_dropout", "0"])
    where, sets = device.select(args), list(trainer.upstream_sets(trainer.SEEDS["train"], args.batch_size))

    plain = copy.deepcopy(model := trainer.build_model(exact).to(where))
    trainer.Learner(model, sets, exact).step(sets[:8], rate=0)
    padded_loss(plain, sets[:8]).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (model, plain)), rtol=1e-2, atol=1e-4)

    learner = trainer.Learner(trainer.build_model(args).to(where), sets, args)
    optimizer = torch.optim.Adam((plain := copy.deepcopy(learner.model)).parameters(), args.lr)

    def plain_step() -> None:
        optimizer.zero_grad()
        padded_loss(plain, sets).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimizer.step()

    compare("GP network step", plain_step, lambda: learner.step(sets, args.lr), rounds=3)


if __name__ == "__main__":
    main()
