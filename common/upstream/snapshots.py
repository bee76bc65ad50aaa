"""What the graph and GP originals have alike: flags, early stopping, snapshots, train_stats.p and config.yaml."""

import json
from argparse import Namespace
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from common import checkpoint, cli, files, log, ranks
from common.run import Run
from common.upstream import pickles
from common.upstream.parser import UpstreamParser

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


def check_flags(parser: UpstreamParser, args: Namespace) -> None:
    if args.patience == 0 and "patience" in args.typed:  # upstream's rule of stopping reads its statistics
        parser.turn_reports_on(args)
    if not (args.use_gpu or args.forcecuda):
        args.forcecpu = True
    if args.log_level.upper() in ("ERROR", "CRITICAL"):
        log.reset(silent=True)
    if args.is_resume and args.resume_model in (None, "None"):  # upstream's configs spell it so
        log.warn("is_resume does nothing without resume_model; a run goes on from its folder in any case")
        args.is_resume = False


class Statistics:
    """The lists of train_stats.p, by upstream's names. They are kept in the run's state."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.lists: dict[str, list[Any]] = run.state.setdefault("stats", {})

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """A tensor is put by as it is, so that no step waits for a GPU."""
        self.run.metrics.add_events(step, values)
        for name, value in values.items():
            self.lists.setdefault(name, []).append(value)

    def fetch(self) -> None:
        """Make numbers of those tensors."""
        for values in self.lists.values():
            values[:] = map(float, values)

    def has_stalled(self) -> bool:
        """Upstream's rule: ten validations in a row were each no lower than the one before, or the first than 0."""
        losses = self.lists.get("val_loss", [])
        window = [0, *losses][-UPSTREAM_WINDOW - 1 :]
        stalled = len(losses) >= UPSTREAM_WINDOW and all(now >= before for before, now in pairwise(window))
        return bool(ranks.total(stalled))  # on GPUs, the ranks' losses may differ in the last digit

    def save(self, **others: list[Any]) -> None:
        self.fetch()
        losses = self.lists.get("val_loss", [])
        totals = {"val_loss": losses, "best_val_loss": sorted(losses)[:1], "train_step": list(range(self.run.step))}
        pickles.save(Path(self.run.args.output_dir, "train_stats.p"), self.lists | others | totals)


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
