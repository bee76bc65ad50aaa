"""The files and reports of NNI's TextNAS example: its data folder, model.pth, best_model.pth and its log lines."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from common import checkpoint, log
from common.errors import InputError
from common.run import Run

# What --data_path holds.
TREES = {"train_data": "sst/trees/train.txt", "valid_data": "sst/trees/dev.txt", "test_data": "sst/trees/test.txt"}
VECTORS = "glove.840B.300d.txt"


def save(run: Run, name: str, model: nn.Module, per_epoch: int) -> None:
    """Upstream's keys beside ours, so that either program can load the file."""
    content = run.latest(model)
    content["epoch"] = run.step // per_epoch
    content["child_model_state_dict"] = content["model"]
    content["optimizer_state_dict"] = run.optimizers[0].state_dict()
    if run.folder:
        checkpoint.save(run.folder / name, content)


def earlier_checkpoint(run: Run, load_checkpoint: bool) -> dict[str, Any]:
    """What --load_checkpoint goes on from, in a folder that holds no run of ours. Otherwise an empty dict."""
    if not run.folder:
        return {}
    path = run.folder / "model.pth"
    if load_checkpoint and not run.resuming:
        if path.exists():
            return checkpoint.load(path, run.trainer)
        log.warn(f"there is no {path} to go on from, so this is a new run")
    elif path.exists() and not path.with_name("config.json").exists():
        raise InputError(f"{path} would be lost. Go on from it with --load_checkpoint true, or change --output_dir")
    return {}


def restore_optimizer(optimizer: torch.optim.Optimizer, earlier: Mapping[str, Any]) -> None:
    """Adam's moments come from upstream's checkpoint, and its settings stay those of this run."""
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict(earlier["optimizer_state_dict"] | {"param_groups": groups})


class BatchLines:
    """Upstream's line about one batch, after every `every`-th step. 0 means never."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.began = time.perf_counter()

    def report(self, step: int, epoch: int, rate: float, *, loss: float, norm: float, right: int, texts: int) -> None:
        if not self.every or step % self.every:
            return
        minutes = (time.perf_counter() - self.began) / 60
        log.info(
            f"epoch={epoch:<5} ch_step={step:<6} loss={loss:<8.6f} lr={rate:<8.4f} |g|={norm:<8.4f} "
            f"tr_acc={right:<3}/{texts:>3} mins={minutes:.2f}"
        )


def report_test(step: int, epoch: int, scores: Mapping[str, float]) -> None:
    """Upstream's lines with the test score. Here that score decides nothing."""
    if scores.get("loss"):
        log.info(f"Epoch {epoch + 1}: Eval")
        log.info(f"ch_step={step} test_accuracy={scores['accuracy']:.4f} test_loss={scores['loss']:.4f}")
