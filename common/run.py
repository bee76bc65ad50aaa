"""One training run: starting or resuming it, saving it, and closing it with a summary.

The script keeps its loop, which has this shape:

    run.stop_if_asked()
    run.save_if_due()
    with run.timed(examples):
        ...  # forward, loss, backward and step
    run.step += 1

A checkpoint is written only by `save_if_due`, on a stop, and at the end. So whatever else the loop does between two
steps, such as validation, is either wholly in a checkpoint or is done again after a resume, provided that it changes
the run's state only after its last interruptible call.

Under torchrun, rank 0 sets up first, builds any cache, and saves. The other ranks then resume from that checkpoint.
"""

import copy
import hashlib
import os
import platform
import shlex
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, cli, files, folder, log, ranks, stop
from common.errors import Diverged, Done, InputError, Stopped, require
from common.metrics import Metrics
from common.scores import is_better
from common.timing import StepTimer

Scores = Mapping[str, Any]
UNREAD_LOSSES = 20
RESTART_PENDING = ".restart"  # until the old run has moved, even a requeued job must restart


class Run:
    """Use as a context manager around loading and training. With `write=False` nothing touches the disk.

    `script` is the trainer's file, and `own_files` are patterns of what it writes, for --restart to move.
    """

    def __init__(
        self,
        args: Namespace,
        trainer: str,
        script: str,
        own_files: Sequence[str] = (),
        write: bool = True,
    ) -> None:
        self.args = args
        self.trainer = trainer
        self.own_files = own_files
        self.folder = Path(args.output_dir) if write else None
        sources = [Path(script), *sorted(Path(__file__).parent.rglob("[!.]*.py"))]
        self.code = folder.fingerprint(*map(Path.read_bytes, sources))
        self.step = 0
        self.seconds = 0.0  # spent in steps since the last `record`
        self.best: dict[str, Any] = {}  # model, step and valid
        self.final: dict[str, Any] = {}  # what the run's end adds to best.pt, or replaces in it
        self.continue_from(None)
        trace = (self.folder or Path()) / "trace.json"
        self._timer = StepTimer(trace if args.profile and not ranks.rank() else None)
        self._unread: list[tuple[torch.Tensor, list[float] | None]] = []
        self._began = False
        self._cleanup = ExitStack()

    def __enter__(self) -> "Run":
        if ranks.rank():
            ranks.wait()
            if self.folder:
                self.continue_from(checkpoint.load(self.folder / "checkpoint.pt", self.trainer))
            return self
        place = f"in {self.folder}" if self.folder else "no files"
        log.info(f"{self.trainer}: preset {self.args.preset}, {place}")
        if self.args.tensorboard:
            require("tensorboard", "--tensorboard")
        if self.folder:
            self._open_folder(self.folder)
        return self

    def _open_folder(self, path: Path) -> None:
        for source in (self.args.train_data, self.args.valid_data, self.args.test_data):
            if source and Path(source).resolve() == path.resolve():
                raise InputError(f"{source} holds the data; choose another --output_dir for the run's files")
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
        if self.args.restart and requeued and not (path / RESTART_PENDING).exists():
            log.info("SLURM has requeued this job, so --restart is ignored")
            self.args.restart = False
        with ExitStack() as cleanup:
            cleanup.enter_context(folder.lock(path))
            if self.args.restart:
                files.write_text(path / RESTART_PENDING, "")
            else:
                self.continue_from(folder.last_checkpoint(path, self.trainer))
            self._cleanup = cleanup.pop_all()  # the lock is held until __exit__

    def continue_from(self, saved: dict[str, Any] | None) -> None:
        """Make this the checkpoint that `begin` restores."""
        self._saved = saved
        self.resuming = saved is not None
        self.saved_settings: dict[str, Any] = saved["settings"] if saved else {}
        self.saved_encoders: dict[str, Any] = saved["encoders"] if saved else {}
        # The script's own plain values and tensors, such as its epoch. They are saved and restored with the run.
        self.state: dict[str, Any] = saved["state"] if saved else {}

    def inherit(self, not_these: Sequence[str], released: Mapping[str, Any] | None = None) -> None:
        """On a resume, flags that were not typed take the stored values, so that a run keeps its own recipe.

        `released` has the values that stand in for flags which are newer than the run.
        """
        if self.saved_settings.get("preset") != self.args.preset:
            return
        stored = {**(released or {}), **self.saved_settings}
        for name in stored.keys() - {*self.args.typed, *folder.OPERATIONAL_FLAGS, *not_these}:
            setattr(self.args, name, stored[name])
        self.saved_settings.update(stored)  # so that a newer flag which is typed counts as a change

    def starting_weights(self, implied: Path | None = None) -> dict[str, Any]:
        """The checkpoint that a new run starts from: --init_from, else `implied`, else an empty dict."""
        path = self.args.init_from or implied
        if not path or self.resuming:
            return {}
        log.info(f"starting from the weights of {path}")
        return checkpoint.load(Path(path), self.trainer)

    def refuse_changed_file(self, flag: str, default: Path | None = None) -> None:
        """Remember the content of the file that a flag names, and resume with no other. The file may be gone."""
        path = getattr(self.args, flag) or default
        if not (path and os.access(path, os.R_OK) and Path(path).is_file()):
            return
        with Path(path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if self.state.setdefault(f"content of {flag}", digest) != digest:
            raise InputError(f"{self.folder} holds a run that began with other content in --{flag}. {folder.WAYS_OUT}")

    def workspace(self) -> Path:
        """A place for caches: the run's folder, or a temporary one if it has none."""
        return self.folder or Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))

    def begin(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        *,
        steps: int,
        encoders: Mapping[str, Any],
        data: Mapping[str, str],
        columns: Sequence[str],
        may_change: Sequence[str] = (),
    ) -> None:
        """Restore the folder's run into the model and optimizers if there is one, and bring its files in line.

        `encoders` are the plain values that prediction needs besides the weights. `data` holds a fingerprint for each
        part of the data, and `columns` names those of metrics.csv. `may_change` lists the script's flags that do not
        affect the result, with the epoch count if the schedule does not depend on it.
        """
        self.model = model
        self.optimizers = optimizers
        self.steps = steps
        self.encoders = encoders
        settings = {name: value for name, value in vars(self.args).items() if name != "typed"}
        self.config = {
            "format_version": checkpoint.FORMAT_VERSION,
            "trainer": self.trainer,
            "code": self.code,
            "settings": settings,
            "data": dict(data),
        }
        own_folder = None if ranks.rank() else self.folder
        self.metrics = Metrics(own_folder, ["step", *columns, "seconds"])
        if self.folder and self._saved:
            free = {*folder.OPERATIONAL_FLAGS, *may_change}
            fixed = {name: value for name, value in settings.items() if name not in free}
            folder.refuse_changes(self.folder, self._saved, fixed, data)
            self._restore(self._saved)
            self._saved = None
        self._first_step = self.step
        self._last_save = time.monotonic()
        self._progress = log.Progress("training", steps, "steps", self.step)

        summary = folder.read_json(self.folder / "summary.json") if self.folder and self.resuming else {}
        self.finished = summary.get("status") == "finished" and summary.get("steps") == self.step == steps
        self.summary = summary if self.finished else {}
        if own_folder:
            self._prepare_folder(own_folder)
        if ranks.count() > 1 and not ranks.rank():
            log.info(f"training on {ranks.count()} ranks")
            ranks.wait()  # lets the others out of __enter__
        ranks.wait()
        self._cleanup.enter_context(stop.in_step())
        self._began = True

    def _restore(self, saved: Mapping[str, Any]) -> None:
        if saved["step"] > self.steps:
            raise InputError(f"{self.folder} holds a run that is already past this many epochs. {folder.WAYS_OUT}")
        if saved["code"] != self.code:
            log.warn("THE CODE HAS CHANGED since this run began, so its results are not this code's. See --restart")
            self.config["code"] = saved["code"]
        try:
            self.model.load_state_dict(saved["model"])
            for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(state)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{self.folder} holds a run of a model with other shapes. {folder.WAYS_OUT}") from error
        self.step = saved["step"]
        self.best = saved["best"]
        self.final = saved.get("final", {}) if self.step == self.steps else {}
        self.metrics.lines = saved["metrics"]
        torch.set_rng_state(saved["random"])
        if torch.cuda.is_initialized():
            torch.cuda.set_rng_state_all(saved["cuda_random"][: torch.cuda.device_count()])

    def _prepare_folder(self, path: Path) -> None:
        if self.args.restart:
            folder.archive(path, self.own_files)
        (path / RESTART_PENDING).unlink(missing_ok=True)
        log.copy_to(path / "log.txt")
        if self.finished:
            log.info("this run has finished; --restart would train again")
            with suppress(InputError):  # a lost best.pt is written again below
                checkpoint.load(path / "best.pt", self.trainer)
                return
        else:
            versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
            files.write_json(path / "config.json", self.config | {"versions": versions})
            self._write_summary("running")
        self.metrics.rewrite(self.step, self.args.tensorboard)
        self._cleanup.callback(self.metrics.close)
        if self.resuming:
            log.info(f"resuming at step {self.step} of {self.steps}")
            checkpoint.save(path / "best.pt", self.best_checkpoint())
        # Other ranks start from a checkpoint. So must a requeued job, if --restart has moved the starting weights.
        needs_checkpoint = ranks.count() > 1 or (self.args.restart and self.args.init_from)
        if needs_checkpoint and not (path / "checkpoint.pt").exists():
            self.save()

    def stop_if_asked(self) -> None:
        """Raise Stopped on a signal, --max_minutes or --stop_after_steps. Leaving the `with Run` block then saves."""
        self._progress.update(self.step)
        if self.args.stop_after_steps and self.steps_allowed() <= 0:
            raise Stopped("stopped by --stop_after_steps")

    def steps_allowed(self) -> int:
        """How many more steps --stop_after_steps allows."""
        return (self.args.stop_after_steps or self.steps) - (self.step - self._first_step)

    def save_if_due(self) -> None:
        """Save if --checkpoint_seconds have passed."""
        if self.step > self._first_step and time.monotonic() - self._last_save >= self.args.checkpoint_seconds:
            self.save()

    @contextmanager
    def timed(self, examples: int, steps: int = 1) -> Iterator[None]:
        """Time the update inside the block. Under torchrun, each rank also gets random draws of its own for it."""
        ranks.reseed(self.args.seed, self.step)
        with self._timer.measuring(examples, steps):
            yield
        self.seconds += self._timer.latest_seconds

    @contextmanager
    def training_step(self, examples: int, steps: int = 1) -> Iterator[None]:
        """The whole shape of a step in one block, for scripts that were written with it."""
        self.stop_if_asked()
        self.save_if_due()
        with self.timed(examples, steps):
            yield
        self.step += steps

    def record(self, row: Mapping[str, Any], events: Mapping[str, Any] | None = None) -> None:
        """Add a row to metrics.csv and a line to the log. TensorBoard gets the same, or `events`."""
        self.metrics.add({"step": self.step, **row, "seconds": round(self.seconds, 2)})
        self.metrics.add_events(self.step, events or row)
        self.seconds = 0.0

    def require_finite(self, value: float, what: str = "loss") -> float:
        if not np.isfinite(value):
            raise Diverged(f"the {what} is not finite at step {self.step}")
        return value

    def note_loss(self, loss: torch.Tensor, losses: list[float] | None = None) -> None:
        """`require_finite`, and append to `losses`. A GPU's are read every few steps, and before anything is saved."""
        self._unread.append((loss.detach(), losses))
        if loss.is_cpu or len(self._unread) >= UNREAD_LOSSES:
            self.read_losses()

    def read_losses(self) -> None:
        unread, self._unread = self._unread, []
        values = torch.stack([loss for loss, _ in unread]).tolist() if unread else []
        for value, (_, losses) in zip(values, unread, strict=True):
            self.require_finite(value)
            if losses is not None:
                losses.append(value)

    def require_finite_weights(self) -> None:
        self.read_losses()
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point() and tensor.numel():
                self.require_finite(float(tensor.max() - tensor.min()), f"weight {name}")

    def keep_if_best(self, valid: Scores, metric: str, model: torch.nn.Module | None = None) -> None:
        """Remember the present weights, or `model`'s, if they score best so far. Without a score, the last are kept."""
        self.require_finite_weights()
        score = valid.get(metric)
        before = self.best.get("valid", {}).get(metric)
        if score is not None:
            self.require_finite(score, f"validation {metric}")
        if score is None or before is None or is_better(metric, score, before):
            self.best = {"model": checkpoint.snapshot(model or self.model), "step": self.step, "valid": dict(valid)}

    def checkpoint(self) -> dict[str, Any]:
        """What checkpoint.pt holds."""
        self.require_finite_weights()
        return self.config | {
            "model": {name: tensor.cpu() for name, tensor in self.model.state_dict().items()},
            "encoders": self.encoders,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "step": self.step,
            "state": self.state,
            "best": self.best,
            "final": self.final,
            "metrics": self.metrics.lines,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }

    def save(self) -> None:
        """Commit the run. best.pt follows, and can always be written again from the checkpoint."""
        if self.folder and not ranks.rank():
            previous = self.folder / "checkpoint.previous.pt"
            checkpoint.save(self.folder / "checkpoint.pt", self.checkpoint(), keep_old_as=previous)
            checkpoint.save(self.folder / "best.pt", self.best_checkpoint())
        self._last_save = time.monotonic()

    def best_model(self) -> Any:
        """A copy in eval mode, so that a stop during the last evaluation still saves the latest weights."""
        best = copy.deepcopy(self.model)
        best.load_state_dict(self.best["model"])
        return best.eval()

    def best_checkpoint(self) -> dict[str, Any]:
        """What best.pt holds. Until the first validation, that is the latest weights."""
        if not self.best:
            return self.latest(self.model)
        return self.config | {"encoders": self.encoders} | self.best | self.final

    def latest(self, model: torch.nn.Module) -> dict[str, Any]:
        """The present weights of the run's model or of an average of it, in the form of best.pt."""
        self.require_finite_weights()
        weights = checkpoint.snapshot(model)
        return self.config | {"encoders": self.encoders, "model": weights, "step": self.step, "valid": {}}

    def finish(
        self,
        valid: Scores,
        test: Scores,
        baseline_valid: Scores,
        baseline_test: Scores,
        more: Scores | None = None,
    ) -> None:
        """Record the scores of the best model and of the trivial predictor. Call after `save` and any exports."""
        for name, score in [*valid.items(), *test.items()]:
            if isinstance(score, float):
                self.require_finite(score, f"final {name}")
        self._timer.report_profile()
        self.metrics.plot(baseline_valid)
        baseline = baseline_test or baseline_valid
        found = {"valid": valid, "test": test, "baseline": baseline, "baseline_valid": baseline_valid}
        self._write_summary("finished", **found, **(more or {}))
        self.finished = True

    def report(self, metric: str, baseline_name: str, next_flags: Sequence[str] | None = None) -> None:
        """The closing lines: scores beside the baseline's, and what to type next, by default to predict."""
        log.info(f"finished after {self.step} steps; the best model is from step {self.best['step']}")
        if self.args.preset == "tuned" and not self.summary["valid"] and self.args.valid_fraction:
            log.warn("there were too few distinct rows to hold any out, so the model is unchecked")
        for part, baseline_key in (("valid", "baseline_valid"), ("test", "baseline")):
            scores = self.summary[part]
            baseline = self.summary[baseline_key]
            if scores and "partner" in self.summary:
                for name in ("network", "partner"):
                    log.info(f"{part}, the {name} alone: {log.fields(self.summary[name][part])}")
                log.info(f"{part}, their blend, of which the partner is {self.summary['partner_share']:.0%}:")
            if scores:
                log.scores(scores, baseline_name, baseline, f"{part}: ")
            if scores.get(metric) is not None and not is_better(metric, scores[metric], baseline[metric]):
                log.warn(f"the model's {part} {metric} is no better than the baseline's")
        if next_flags is None:
            demo_file = self.args.preset == "demo" and self.args.test_data
            next_flags = [f"--predict {shlex.quote(str(demo_file or 'FILE'))}"]
        if self.folder:
            for flags in next_flags:
                log.info(f"next: {cli.program(self.trainer)} --output_dir {shlex.quote(str(self.folder))} {flags}")

    def _write_summary(self, status: str, **scores: Scores) -> None:
        self.summary = {
            "status": status,
            "steps": self.step,
            **self._timer.rates(),
            "best_step": self.best.get("step"),
            "valid": self.best.get("valid", {}),
            "test": {},
            "baseline": {},
            **scores,
        }
        if self.folder:
            files.write_json(self.folder / "summary.json", self.summary)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            self._timer.report_profile()
            if isinstance(error, Stopped) and not (self._began and self.finished):
                try:
                    error = self._save_stopped(error)
                except Diverged as diverged:
                    error = diverged
            if isinstance(error, Diverged):
                self._write_summary("diverged")
                advice = "Try a lower learning rate"
                if self._has("checkpoint.pt"):
                    advice += " and --restart (the last good checkpoint is untouched)"
                raise Diverged(f"training diverged: {error}. {advice}")
            if self._began and (error is None or isinstance(error, Stopped)):
                ranks.wait()  # once a rank has ended, torchrun gives the others only seconds
            if isinstance(error, Stopped):
                raise error
            if ranks.rank() and not error:
                raise Done

    def _save_stopped(self, stopped: Stopped) -> Stopped:
        """Save, and return the stop with a message that says how to go on."""
        if self._began:
            self.save()
        if self._began or not self._has("summary.json"):
            self._write_summary("stopped")
        message = f"{stopped} at step {self.step} of {self.steps}" if self._began else f"{stopped} before training"
        if self.folder:
            without = " without --restart" if self.args.restart and self._began else ""
            message += f". Run the same command{without} to continue"
        return Stopped(message)

    def _has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).exists()
