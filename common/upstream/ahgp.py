"""What AHGP does around its training loop: its log lines, its train_stats.p, and starting from a snapshot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from common import checkpoint, log
from common.errors import InputError
from common.regression.scores import Scorer
from common.regression.sets import DataSet
from common.run import Run
from common.upstream import snapshots

RULE = "-" * 80
VALIDATION_STATS = {  # upstream's name for each of our scores
    "val_loss": "nmll",
    "nmll_loss_val": "nmll",
    "nmll_loss_orig_val": "orig",
    "win_pct_val": "orig_wins",
    "nmll_loss_test_val": "nmll_2",
    "nmll_loss_test_orig_val": "orig_2",
    "win_pct_val_test": "orig_wins_2",
}


def matching_weights(model: nn.Module, path: str, trainer: str) -> dict[str, Any]:
    """Upstream's `pretrain`: the model's weights, replaced by the file's wherever name and shape match."""
    own = model.state_dict()
    theirs = checkpoint.load(Path(path), trainer)["model"]
    matching = {}
    for name, tensor in theirs.items():
        if name in own and own[name].shape == tensor.shape:
            matching[name] = tensor
    if not matching:
        raise InputError(f"no weight of {path} fits this model")
    skipped = sorted({*own, *theirs} - matching.keys())
    log.info(f"pretrain skipped: {', '.join(skipped) or 'nothing'}")
    return own | matching


def step_stats(loss: float, reference: float, wins: float, grad_norm: float) -> dict[str, float]:
    return {"train_loss": loss, "nmll_loss_train_orig": reference, "win_pct_train": wins, "grad_norm": grad_norm}


def validation_stats(scores: Mapping[str, float]) -> dict[str, float]:
    return {theirs: scores[ours] for theirs, ours in VALIDATION_STATS.items()}


def add_stats(history: dict[str, list[float]], stats: Mapping[str, float]) -> None:
    for name, value in stats.items():
        history.setdefault(name, []).append(value)


def report_step(epoch: int, step: int, stats: Mapping[str, float], rate: float) -> None:
    """`epoch` counts from 1, and `stats` are those of `step_stats`."""
    loss = stats["train_loss"]
    log.info(
        f"Loss @ epoch {epoch:04d} iteration {step:08d} = {loss:.4f}, NMLL = {loss:.4f}, "
        f"NMLL_orig = {stats['nmll_loss_train_orig']:.4f}, Win_pct = {stats['win_pct_train']:.2%}, "
        f"Grad_norm = {stats['grad_norm']:.4f}, LR = {rate:.2e}"
    )


def scores_line(scores: Mapping[str, float], optimised: bool) -> str:
    """`optimised` says whether the reference is a fitted kernel, and not the generating one."""
    label = "opt" if optimised else "orig"
    return (
        f"Loss = {scores['nmll']:.4f}, NMLL = {scores['nmll']:.4f}, NMLL_{label} = {scores['reference']:.4f}, "
        f"Win_pct = {scores['wins']:.2%}, NMLL_test = {scores['nmll_2']:.4f}, "
        f"NMLL_test_{label} = {scores['reference_2']:.4f}, Win_pct_test = {scores['wins_2']:.2%}"
    )


def report_validation(scores: Mapping[str, float], optimised: bool, best: float) -> None:
    log.info(f"{RULE}\nAvg. Validation {scores_line(scores, optimised)}\n{RULE}")
    log.info(f"Current Best Validation Loss = {best:.4f}")


def score_last_weights(
    model: nn.Module,
    scorer: Scorer,
    sets: Mapping[str, Sequence[DataSet]],
    *,
    most: int,
    sample_size: int,
    seed: int,
) -> dict[str, list[float]]:
    """Log the scores on the first `most` training and dev sets, and return those on a random sample of each."""
    random = np.random.default_rng(seed)
    stats = {}
    for split, short_name in (("train", "tr"), ("dev", "dev")):
        own = sets[split]
        scores = scorer.evaluate(model, own[:most])
        log.info(f"last weights on {split}: {scores_line(scores, scorer.compares_with_optimised(own))}")
        drawn = random.permutation(len(own))[:sample_size]
        if min(len(drawn), most) < len(own):  # otherwise the sample is what has just been scored
            scores = scorer.evaluate(model, [own[k] for k in drawn])
        stats[f"win_count_{short_name}"] = [scores["wins"]]
        stats[f"nmll_loss_sample_{short_name}"] = [scores["nmll"]]
    return stats


def save_stats(run: Run, stats: dict[str, list[float]]) -> None:
    derived = {"nmll_loss_train": stats["train_loss"], "best_val_loss": [min(stats["val_loss"])]}
    snapshots.save_stats(run, defaultdict(list, stats | derived))
