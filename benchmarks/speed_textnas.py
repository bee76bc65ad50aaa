"""Speed of train_textnas.py with the published network, on batches of SST phrases."""

import argparse
import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import train_textnas as trainer
from benchmarks.splits import sst_trees
from benchmarks.timing import compare
from common import device

__all__ = ["main"]


def padded_operation(op: Any, x: Tensor, mask: Tensor) -> Tensor:
    """(B, C, L) -> (B, C, L), zero at the padding."""
    if isinstance(op, trainer.Convolution):
        x = F.conv1d(x, op.conv.weight, op.conv.bias, padding="same") * mask
        return F.dropout(op.bn.bn(x).relu() * mask, op.dropout)
    if isinstance(op, trainer.Recurrent):
        packed = pack_padded_sequence(x.mT, mask.sum((1, 2)).cpu(), batch_first=True, enforce_sorted=False)
        both = pad_packed_sequence(op.bid_rnn(packed)[0], batch_first=True, total_length=x.shape[2])[0]
        return F.dropout(both.unflatten(2, (2, -1)).sum(2).mT, op.dropout)
    if isinstance(op, trainer.Attention):
        linears = op.linear_q, op.linear_k, op.linear_v
        q, k, v = (linear(x.mT).relu().unflatten(2, (trainer.HEADS, -1)).transpose(1, 2) for linear in linears)
        weights = (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~mask[:, None], -np.inf).softmax(3)
        return op.bn.bn((F.dropout(weights, op.dropout) @ v).mT.flatten(1, 2) * mask) * mask
    return (F.max_pool1d if isinstance(op, trainer.MaxPool) else F.avg_pool1d)(x, 3, 1, 1) * mask


def padded_forward(model: Any, ids: Tensor) -> Tensor:
    ids = F.pad(ids, (0, model.limit - ids.shape[1]))
    mask, outputs = (ids != 0)[:, None], list[Tensor]()
    stem = padded_operation(model.init_conv, F.dropout(model.embedding(ids), model.dropouts["embed"]).mT, mask)
    for layer, (_, source, skips) in zip(model.layers, model.architecture, strict=True):
        x = padded_operation(layer.op, outputs[source] if outputs else stem, mask)
        outputs.append(layer.bn.bn(sum((outputs[j] for j in skips), x)) * mask)
    blend = (model.linear_combine.w.softmax(0) * torch.stack(outputs)).sum(0)
    return model.linear_out(blend.sum(2) / mask.sum(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    parser.add_argument("data", type=Path, help="the folder that holds sst/")
    known, flags = parser.parse_known_args()
    train = sst_trees(known.data)["train"]
    args = trainer.parse_flags(["--preset", "upstream", "--train_data", str(train), "--silent", *flags])
    where, data = device.select(args), trainer.load_data(args, {})
    encoder = data.encoder | {"architecture": trainer.PUBLISHED}
    batches = np.random.default_rng(0).permutation(len(data.train))[: 7 * args.batch_size].reshape(7, -1)

    no_dropout = {name: 1.0 for name in vars(args) if name.endswith("_keep_prob")}
    model, ids = trainer.build_model(vars(args) | no_dropout, encoder).to(where), data.train.batch(batches[0]).to(where)
    with torch.no_grad():
        torch.testing.assert_close(model(ids), padded_forward(model, ids[..., 0].long()), rtol=1e-3, atol=1e-3)

    learner = trainer.Learner(trainer.build_model(vars(args), encoder).to(where), args, per_epoch=1)
    plain, plain_rows, tuned_rows = copy.deepcopy(learner.model), iter(batches), iter(batches)
    optimizer = torch.optim.Adam(plain.parameters(), 0.002, eps=args.adam_eps, weight_decay=args.child_l2_reg)

    def plain_step() -> None:
        logits = padded_forward(plain, data.train.batch(rows := next(plain_rows))[..., 0].long().to(where))
        optimizer.zero_grad()
        F.cross_entropy(logits, data.train.labels[rows].to(where)).backward()
        for parameter in plain.parameters():
            torch.nn.utils.clip_grad_norm_(parameter, args.child_grad_bound)
        optimizer.step()

    compare("TextNAS step", plain_step, lambda: learner.step(data.train, next(tuned_rows), 0.002), rounds=6)


if __name__ == "__main__":
    main()
