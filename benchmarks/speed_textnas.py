"""Speed of train_textnas.py with the published network, on batches of SST phrases."""

import argparse
import copy
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import train_textnas as trainer
from benchmarks.splits import sst_trees
from benchmarks.timing import compare, report_products
from common import rates
from common.hardware import select_hardware

ROUNDS = 6
RATE = 0.002


def padded_gru(op: trainer.Recurrent, x: Tensor, mask: Tensor) -> Tensor:
    lengths = mask.sum((1, 2)).cpu()
    packed, _ = op.bid_rnn(pack_padded_sequence(x.mT, lengths, batch_first=True, enforce_sorted=False))
    both_ways, _ = pad_packed_sequence(packed, batch_first=True, total_length=x.shape[2])
    summed = both_ways.unflatten(2, (2, -1)).sum(2)
    return F.dropout(summed.mT, op.drop_prob)


def padded_attention(op: trainer.Attention, x: Tensor, mask: Tensor) -> Tensor:
    def by_head(linear: torch.nn.Linear) -> Tensor:
        return linear(x.mT).relu().unflatten(2, (trainer.HEADS, -1)).transpose(1, 2)  # (B, heads, L, C / heads)

    q, k, v = map(by_head, (op.linear_q, op.linear_k, op.linear_v))
    similarities = q @ k.mT / q.shape[3] ** 0.5
    weights = similarities.masked_fill(~mask[:, None], -np.inf).softmax(3)
    attended = F.dropout(weights, op.drop_prob) @ v
    return op.bn.bn(attended.mT.flatten(1, 2) * mask) * mask


def padded_operation(op: Any, x: Tensor, mask: Tensor) -> Tensor:
    """(B, C, L) -> (B, C, L), zero at the padding."""
    if isinstance(op, trainer.Convolution):
        x = F.conv1d(x, op.conv.weight, op.conv.bias, padding="same") * mask
        return F.dropout(op.bn.bn(x).relu() * mask, op.drop_prob)
    if isinstance(op, trainer.Recurrent):
        return padded_gru(op, x, mask)
    if isinstance(op, trainer.Attention):
        return padded_attention(op, x, mask)
    pool = F.max_pool1d if isinstance(op, trainer.MaxPool) else F.avg_pool1d
    return pool(x.contiguous(), 3, 1, 1) * mask


def padded_forward(model: Any, pieces: Tensor) -> Tensor:
    """The model's forward as upstream computes it, with every text padded to the length limit."""
    ids = pieces[..., 0].long()
    ids = F.pad(ids, (0, model.args.max_input_length - ids.shape[1]))
    mask = (ids != 0)[:, None]  # (B, 1, L)
    embedded = F.dropout(model.embedding(ids), 1 - model.args.embed_keep_prob)
    stem = padded_operation(model.init_conv, embedded.mT, mask)
    outputs: list[Tensor] = []
    for layer, (_, source, skips) in zip(model.layers, model.architecture, strict=True):
        x = padded_operation(layer.op, outputs[source] if outputs else stem, mask)
        x = sum((outputs[skip] for skip in skips), x)
        outputs.append(layer.bn.bn(x) * mask)
    blend = (model.linear_combine["w"].softmax(0) * torch.stack(outputs)).sum(0)
    return model.linear_out(blend.sum(2) / mask.sum(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags, such as --forcecuda, go to the trainer.")
    parser.add_argument("data", type=Path, help="the folder that holds sst/")
    known, flags = parser.parse_known_args()
    train = sst_trees(known.data)["train"]
    args = trainer.parse_flags(["--preset", "upstream", "--train_data", str(train), "--silent", *flags])
    hardware = select_hardware(args)
    device = hardware.device
    data = trainer.load_data(args, None, {})
    encoders = data.encoders
    order = np.random.default_rng(0).permutation(len(data.train))
    batches = order[: (ROUNDS + 1) * args.batch_size].reshape(ROUNDS + 1, -1)  # the first is not timed

    no_dropout = {name: 1.0 for name in vars(args) if name.endswith("_keep_prob")}
    model = trainer.build_model(argparse.Namespace(**vars(args) | no_dropout), encoders).to(device)
    pieces = data.train.batch(batches[0], device)["ids"]
    with torch.no_grad():
        torch.testing.assert_close(model(pieces), padded_forward(model, pieces), rtol=1e-3, atol=1e-3)

    model = trainer.build_model(args, encoders).to(device)
    tuned_optimizer = trainer.build_optimizer(model, args)
    rates.set_rate(tuned_optimizer, RATE)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.Adam(plain.parameters(), RATE, eps=args.adam_eps, weight_decay=args.child_l2_reg)
    plain_batches = iter(batches)
    tuned_batches = itertools.cycle(batches)

    def plain_step() -> None:
        rows = next(plain_batches)
        logits = padded_forward(plain, data.train.batch(rows, device)["ids"])
        optimizer.zero_grad()
        F.cross_entropy(logits, data.train.labels[rows].to(device)).backward()
        for parameter in plain.parameters():
            torch.nn.utils.clip_grad_norm_(parameter, args.child_grad_bound)
        optimizer.step()

    def tuned_step() -> object:
        return trainer.train_step(model, tuned_optimizer, data.train.batch(next(tuned_batches), device), args, hardware)

    compare("TextNAS step", plain_step, tuned_step, rounds=ROUNDS)
    report_products("TextNAS step", lambda: [tuned_step() for _ in batches], rounds=2)


if __name__ == "__main__":
    main()
