"""What the graph and GP originals have alike: flags, early stopping, snapshots, train_stats.p and config.yaml."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor

from common import checkpoint, cli, files, log, ranks
from common.run import Run
from common.upstream import pickles

FILES = ["model_snapshot_*.pth", "train_stats.p"]
ALIASES = {"--checkpoint": "--test_model", "--gpu_ids": "--gpus", "--model": "--model.name"}
OTHER_FLAGS = "upstream's other flags and keys"
UPSTREAM_WINDOW = 10
CONFIG_TITLE = "# The settings of the run in this folder."


def add_flags(parser: cli.Parser) -> None:
    add = parser.group(OTHER_FLAGS, affects="nothing")
    add("-c", "--config_file", metavar="FILE", help="Upstream's YAML config file. Reading it needs PyYAML.")
    add("--data_path", "--dataset.data_path", metavar="DIR", help="Upstream's folder of pickled data.")
    add("--exp_dir", metavar="DIR", help="The folder that holds the run's folder, unless --output_dir is given.")
    add("--dataset.name", dest="dataset_name", default="data", metavar="NAME", help="A part of the run folder's name.")
    add("--snapshots", **cli.ON, help="Write upstream's model_snapshot_*.pth files.")
    add("--snapshot_epoch", type=cli.positive, default=10000, help="The number of epochs between numbered snapshots.")
    add("--is_resume", **cli.OFF, help="In a new folder, go on from --resume_model.")
    add("--resume_model", metavar="FILE", help="The snapshot to go on from.")
    add("--use_gpu", **cli.ON, help="False means the same as --forcecpu.")
    add("-l", "--log_level", default="INFO", metavar="LEVEL", help="ERROR and CRITICAL mean the same as --silent.")
    add("-m", "--comment", metavar="TEXT", help="A remark to keep in config.json.")


def check_flags(args: Namespace) -> None:
    if not (args.use_gpu or args.forcecuda):
        args.forcecpu = True
    if args.log_level.upper() in ("ERROR", "CRITICAL"):
        log.reset(silent=True)
    if args.is_resume and args.resume_model in (None, "None"):  # upstream's configs spell it so
        log.warn("is_resume does nothing without resume_model; a run goes on from its folder in any case")
        args.is_resume = False


def has_stalled(losses: Sequence[float], patience: int) -> bool:
    """Whether `patience` validations have passed without a new best.

    With a patience of 0, upstream's rule applies: ten in a row were each no lower than the one before, the very first
    being compared with 0.
    """
    if patience:
        stalled = len(losses) > patience and min(losses[-patience:]) >= min(losses[:-patience])
    else:
        window = [0, *losses][-UPSTREAM_WINDOW - 1 :]
        stalled = len(losses) >= UPSTREAM_WINDOW and all(now >= before for before, now in pairwise(window))
    return bool(ranks.total(stalled))  # on GPUs, the ranks' losses may differ in the last digit


def fetch(values: list[Any]) -> None:
    """Make numbers of the tensors at the end of the list. They were put there as they are, so that no step waited."""
    for place in reversed(range(len(values))):
        if not isinstance(values[place], Tensor):
            break
        values[place] = values[place].item()


def save(run: Run, name: str, step: int) -> None:
    """Upstream's `model`, `optimizer` and `step`, which counts epochs, beside all that our checkpoints hold."""
    if run.folder and run.args.snapshots:
        content = run.checkpoint()
        theirs = {"optimizer": content["optimizers"][0], "step": step, "updates": run.step, "validated": run.step}
        checkpoint.save(run.folder / f"model_snapshot_{name}.pth", content | theirs)


def resume(run: Run, path: str) -> dict[str, Any]:
    """Upstream's is_resume, unless the folder has a run of its own.

    A snapshot of ours is continued exactly. Upstream's lack the state for that, and are returned as starting weights.
    """
    if run.resuming:
        return {}
    saved = checkpoint.load(Path(path), run.trainer)
    if "optimizers" not in saved:
        log.info(f"starting from the weights of {path}")
        return saved
    run.continue_from(saved | {"step": saved.get("updates", saved["step"]), "path": path})
    return {}


def save_stats(run: Run, stats: dict[str, list[Any]]) -> None:
    path = Path(run.args.output_dir, "train_stats.p")
    pickles.save(path, stats | {"train_step": list(range(run.step))})


def save_config(run: Run, flags: Mapping[str, str]) -> None:
    """For a run that was given a config file: its keys as they were resolved. Someone's own file is left alone."""
    path = Path(run.args.output_dir, "config.yaml")
    is_foreign = path.exists() and not path.read_bytes().startswith(CONFIG_TITLE.encode())
    if is_foreign or not run.args.config_file:
        return
    lines = [CONFIG_TITLE]
    for key, flag in flags.items():
        value = getattr(run.args, flag.replace(".", "_"), None)
        if value is not None:
            lines.append(f"{key}: {json.dumps(value)}")
    files.write_text(path, "\n".join(lines) + "\n")
