"""One training run: starting or resuming it, saving it, and closing it with a summary.

The script keeps its loop, which has this shape:

    for epoch in run.epochs(per_epoch):
        for rows in run.batches(order):
            ...  # forward, loss, backward and step
        ...  # validate
        run.record(...)

A checkpoint is written only before a step, on a stop, and at the end. A stretch counts as done only after its
validation. So a stop during that neither loses the validation nor repeats a step, provided that the script changes
the run's state only after the last call that can be interrupted, such as scoring.

Under torchrun, rank 0 sets up first, builds any cache, and saves. The other ranks then resume from that checkpoint.
"""

import itertools
import shlex
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from common import checkpoint, cli, edits, files, folder, log, migration, ranks, stop
from common.errors import Diverged, Done, InputError, Stopped, WriteError, require
from common.hardware import select_hardware
from common.metrics import Metrics, StepTimer
from common.order import Loaded
from common.scores import HIGHER_IS_BETTER, NO_SCORES, Scores, is_better, report_scores

Piece = TypeVar("Piece")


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
        self.code = folder.code_of(script)
        self.restarts: bool = args.restart  # which a job that SLURM has requeued does not
        self.step = 0
        self.validated = -1  # the step at which the last finished stretch ended
        self.seconds = 0.0  # spent in steps since the last `record`
        self._sums: dict[str, list[Any]] = {}  # of what was noted since then, and of its weights
        self.best: dict[str, Any] = {}  # model, step and valid
        self.final: dict[str, Any] = {}  # what the run's end adds to best.pt, or replaces in it
        self.pieces: dict[str, Any] = {}  # what is done of the closing
        self.continue_from(None)
        trace = (self.folder or Path()) / "trace.json"
        self.timer = StepTimer(trace if args.profile and not ranks.rank() else None)
        self._began = False
        self._cleanup = ExitStack()

    def __enter__(self) -> "Run":
        if ranks.rank():
            ranks.wait()
            if self.folder:
                self.continue_from(checkpoint.load(self.folder / "checkpoint.pt", self.trainer))
        place = f"in {self.folder}" if self.folder else "no files"
        log.info(f"{self.trainer}: preset {self.args.preset}, {place}")
        if self.args.tensorboard:
            require("tensorboard", "--tensorboard")
        with ExitStack() as cleanup:
            if self.folder and not ranks.rank():
                cleanup.enter_context(folder.lock(self.folder, self.args))
                self.restarts = folder.restarts(self.folder, self.args.restart)
                self.continue_from(None if self.restarts else folder.last_checkpoint(self.folder, self.trainer))
            self.hardware = select_hardware(self.args)  # only now, since a resumed run has its own --seed and --amp
            stop.hold_deadline(True)
            cleanup.callback(stop.hold_deadline, False)
            self._cleanup = cleanup.pop_all()  # the lock is held until __exit__
        return self

    def continue_from(self, saved: dict[str, Any] | None) -> None:
        """Make this the checkpoint that `begin` restores."""
        self._saved = saved
        self.resuming = saved is not None
        # Those of the run that is resumed, or else of the starting weights.
        self.earlier_settings: dict[str, Any] = saved["settings"] if saved else {}
        self.earlier_encoders: Any = saved["encoders"] if saved else {}
        # The script's own plain values and tensors, such as its epoch. They are saved and restored with the run.
        self.state: dict[str, Any] = saved["state"] if saved else {}
        if self.earlier_settings.get("preset") == self.args.preset:
            cli.inherit(self.args, self.earlier_settings)

    def starting_weights(self, implied: Path | None = None) -> dict[str, Any]:
        """The checkpoint that a new run starts from: --init_from, else `implied`, else an empty dict.

        The model's flags that were not typed take its values. `state["seen_rows"]` gets the keys of the rows that it
        has learnt from, which must not be validated on.
        """
        path = self.args.init_from or implied
        if not path or self.resuming:
            return {}
        log.info(f"starting from the weights of {path}")
        start = checkpoint.load(Path(path), self.trainer)
        self.earlier_settings = settings = start.get("settings", {})
        self.earlier_encoders = start.get("encoders", {})
        self.state["seen_rows"] = self.earlier_encoders.get("seen_rows")
        if self.args.preset in ("tuned", "demo"):
            self.state["memory"] = {name: start[name] for name in ("encoders", "partner") if name in start}
        if "preset" not in self.args.typed or settings.get("preset") == self.args.preset:
            cli.inherit(
                self.args, {name: settings[name] for name in settings if self.args.affects.get(name) == "model"}
            )
        return start

    @property
    def memory(self) -> checkpoint.Memory[Any, Any]:
        """Empty except after a warm start, or a resume of one."""
        return self.state.get("memory", {})

    def workspace(self) -> Path:
        """A place for caches: the run's folder, or a temporary one if it has none."""
        return self.folder or Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))

    def begin(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer | LRScheduler],
        *,
        steps: int,
        encoders: Mapping[str, Any],
        data: Mapping[str, str],
        columns: Sequence[str] = (),
        may_change: Sequence[str] = (),
    ) -> None:
        """Restore the folder's run into the model and optimizers if there is one, and bring its files in line.

        Any schedulers are among the `optimizers`. `encoders` are the plain values that prediction needs besides the
        weights. `data` holds a fingerprint for each part of the data. `columns` come first in metrics.csv, even while
        they are empty. `may_change` lists further flags that a resume may change, such as the epoch count if the
        schedule does not depend on it.
        """
        self.model = model
        self.optimizers = optimizers
        self.steps: int = self.state.get("stopped_at", steps)
        self.stretch_end = self.steps
        self.encoders: Any = encoders
        settings = {name: getattr(self.args, name) for name in self.args.affects}
        self.config = {
            "format_version": migration.FORMAT_VERSION,
            "trainer": self.trainer,
            "code": self.code,
            "settings": settings,
            "data": dict(data),
        }
        own_folder = None if ranks.rank() else self.folder
        self.metrics = Metrics(own_folder, list(columns), self._saved["metrics"] if self._saved else [])
        if self.folder and self._saved:
            folder.refuse_changes(self.folder, self._saved, self.args, data, may_change)
            folder.check_code(self.folder, self.code, self._saved["code"], self.args.allow_edits)
            self._restore(self._saved)
            self._saved = None
        self._first_step = self.step
        self._last_save = time.monotonic()
        self._progress = log.Progress("training", self.steps, "steps", self.step)

        is_own_run = self.resuming and not self.restarts  # and not one that `continue_from` has brought
        is_own_run &= self._closes_alike()
        summary = folder.read_json(self.folder / "summary.json") if self.folder and is_own_run else {}
        self.finished = summary.get("status") == "finished" and summary.get("steps") == self.step == self.steps
        self.summary = summary if self.finished else {}
        if own_folder:
            self._prepare_folder(own_folder)
        if ranks.count() > 1 and not ranks.rank():
            log.info(f"training on {ranks.count()} ranks")
            ranks.wait()  # lets the others out of __enter__
        ranks.wait()
        self._cleanup.enter_context(stop.in_step())
        self._began = True

    def _closes_alike(self) -> bool:
        """--blend may be changed at any time. The run is then closed again."""
        return self.earlier_settings.get("blend") == vars(self.args).get("blend")

    def _restore(self, saved: Mapping[str, Any]) -> None:
        if saved["step"] > self.steps:
            raise InputError(f"{self.folder} holds a run that is already past this many epochs. {folder.WAYS_OUT}")
        self.config["code"] = saved["code"]
        try:
            self.model.load_state_dict(saved["model"])
            for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | state)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{self.folder} holds a run of a model with other shapes. {folder.WAYS_OUT}") from error
        self.step = saved["step"]
        self.best = saved["best"]
        if self.step == self.steps and self._closes_alike():
            self.final = saved["final"]
            self.pieces = saved["pieces"]
        self.validated = saved["validated"]
        self._sums = saved["sums"]
        torch.set_rng_state(saved["random"])
        if torch.cuda.is_initialized():
            torch.cuda.set_rng_state_all(saved["cuda_random"][: torch.cuda.device_count()])

    def _prepare_folder(self, path: Path) -> None:
        if self.restarts:
            folder.archive(path, self.own_files)
        (path / folder.RESTART_PENDING).unlink(missing_ok=True)
        log.copy_to(path / "log.txt")
        if self.finished:
            log.info("this run has finished; --restart would train again")
            with suppress(InputError):  # a lost best.pt is written again below
                checkpoint.load(path / "best.pt", self.trainer)
                return
        else:
            files.write_json(path / "config.json", self.config | {"versions": folder.versions()})
            self._write_summary("running")
        self.metrics.rewrite()
        if self.args.tensorboard:
            self.metrics.open_board(self.step)
        self._cleanup.callback(self.metrics.close)
        if self.resuming:
            log.info(f"resuming at step {self.step} of {self.steps}")
            checkpoint.save(path / "best.pt", self.best_checkpoint())
        # Other ranks start from a checkpoint. So must a requeued job, if --restart has moved the starting weights.
        needs_checkpoint = ranks.count() > 1 or (self.restarts and self.args.init_from)
        if needs_checkpoint and not (path / "checkpoint.pt").exists():
            self.save()

    def epochs(self, per_epoch: int) -> Iterator[int]:
        """The number of each epoch that is still to be trained or validated."""
        return self.stretches(itertools.count(per_epoch, per_epoch))

    def stretches(self, ends: Iterable[int]) -> Iterator[int]:
        """`epochs` for any rising steps at which to validate. The run's last step ends the last stretch."""
        for number, end in enumerate(ends):
            self.stretch_end = min(end, self.steps)
            if self.stretch_end > self.validated and self.stretch_end >= self.step:
                yield number
                if self.step != min(self.stretch_end, self.steps):
                    raise self._miscounted()
                self.validated = self.step
                stop.hold_deadline(False)
            if self.validated == self.steps:
                return

    def _miscounted(self) -> InputError:
        problem = f"the loop is out of step: this epoch ends at step {self.stretch_end}, and it is at step {self.step}"
        return InputError(f"{problem}. Loop over run.batches(loader), which skips the batches that are done")

    def batches(self, source: Callable[[int], Sized] | DataLoader[Any]) -> Iterator[Any]:
        """What is left of the stretch: a DataLoader's batches, or the rows that a function gives for each step.

        It also stops, saves, and times and counts the steps.
        """
        batch_at = Loaded(source, self.args.seed) if isinstance(source, DataLoader) else source
        while self.step < self.stretch_end:
            self.stop_if_asked()
            self.save_if_due()
            with self.timed(0):
                batch = batch_at(self.step)
                self.timer.latest_examples = (source.batch_size or 1) if isinstance(source, DataLoader) else len(batch)
                yield batch
                if self.step + 1 == self.stretch_end:
                    self.hardware.wait()  # so that the steps' time includes what a GPU still has to do of them
            self.step += 1

    def end_early(self) -> None:
        """Make this step the run's last. Under torchrun, all ranks must agree."""
        if self.step < self.steps:
            log.info("stopping early: the validation score no longer improves")
            self.steps = self.state["stopped_at"] = self.step

    def end_if_stalled(self, patience: int) -> None:
        """End early once so many rows have been recorded after the best model's. A patience of 0 never runs out."""
        rows_since_best = sum(int(row["step"]) > self.best["step"] for row in self.metrics.rows)
        if ranks.total(0 < patience <= rows_since_best):  # on GPUs, the ranks' scores may differ in the last digit
            self.end_early()

    def switch_to(self, model: torch.nn.Module, optimizers: Sequence[Optimizer], encoders: Mapping[str, Any]) -> None:
        """Go on with another model, and forget the best weights of the one before."""
        self.model = model
        self.optimizers = optimizers
        self.encoders = encoders
        self.best = {}

    def stop_if_asked(self) -> None:
        """Raise Stopped on a signal, --max_minutes or --stop_after_steps. Leaving the `with Run` block then saves."""
        if self.step >= self.stretch_end:
            raise self._miscounted()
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
        with self.timer.measuring(examples, steps), self.hardware.training_precision():
            yield
        self.seconds += self.timer.latest_seconds
        stop.hold_deadline(False)
        if self.step == self._first_step:
            edits.check_first_update(self.model, self.optimizers)

    def note(self, weight: float = 1, /, **values: Any) -> None:
        """Add a step's values, such as its loss, to the weighted `means`. These survive a resume.

        A tensor on a GPU is summed there, and is looked at only for a row of metrics.csv or a checkpoint.
        """
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                value = value.item() if value.is_cpu else value.detach().double()
            if not isinstance(value, torch.Tensor):
                self.require_finite(value, name)
            total, weights = self._sums.get(name, (0, 0))
            self._sums[name] = [total + weight * value, weights + weight]

    def means(self) -> dict[str, float]:
        """Of what was noted since the last `record`."""
        return {name: total / weights for name, (total, weights) in self._finite_sums().items()}

    def _finite_sums(self) -> dict[str, list[float]]:
        sums = self._sums.items()
        return {name: [self.require_finite(float(total), name), weights] for name, (total, weights) in sums}

    def record(self, row: Mapping[str, Any]) -> None:
        """Add a row to metrics.csv, a line to the log, and with --tensorboard its events."""
        self.metrics.add({"step": self.step, **row, "seconds": round(self.seconds, 2)})
        self.metrics.add_events(self.step, row)
        self.seconds = 0.0
        self._sums = {}

    def require_finite(self, value: float, what: str = "loss") -> float:
        if not np.isfinite(value):
            raise Diverged(f"the {what} is not finite at step {self.step}")
        return value

    def require_finite_weights(self) -> None:
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point() and tensor.numel():
                self.require_finite(float(tensor.max() - tensor.min()), f"weight {name}")

    def keep_if_best(
        self,
        valid: Scores,
        metric: str | None,
        model: torch.nn.Module | None = None,
        higher_is_better: bool | None = None,
    ) -> None:
        """Remember the present weights, or `model`'s, if they score best so far. Without a score, the last are kept.

        A metric that is not one of the usual ones needs `higher_is_better`.
        """
        self.require_finite_weights()
        if metric and valid:
            if metric not in valid:
                raise InputError(f"run.keep_if_best was given no {metric}, only {', '.join(valid)}")
            if higher_is_better is None and metric not in HIGHER_IS_BETTER:
                raise InputError(f"is a higher {metric} better? Give run.keep_if_best higher_is_better=True or False")
            is_rising = HIGHER_IS_BETTER[metric] if higher_is_better is None else higher_is_better
            self.state["higher_is_better"] = {metric: is_rising}  # for `report`
            score = valid[metric]
            before = self.best.get("valid", {}).get(metric)
            if score is not None:
                self.require_finite(score, f"validation {metric}")
                if before is not None and not is_better(score, before, is_rising):
                    return
        self.best = {"model": checkpoint.snapshot(model or self.model), "step": self.step, "valid": dict(valid)}

    def checkpoint(self) -> dict[str, Any]:
        """What checkpoint.pt holds."""
        self.require_finite_weights()
        return self.config | {
            "model": dict(self.model.state_dict()),
            "encoders": self.encoders,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "step": self.step,
            "state": self.state,
            "best": self.best,
            "final": self.final,
            "pieces": self.pieces,
            "validated": self.validated,
            "sums": self._finite_sums(),
            "metrics": self.metrics.rows,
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

    def once(self, name: str, compute: Callable[[], Piece]) -> Piece:
        """A piece of the closing. Its result, of plain values, is saved with the run, and a resume goes on after it."""
        if name not in self.pieces:
            earlier = dict(self.pieces)
            with torch.random.fork_rng([]):  # so that no piece depends on where a stop came
                piece = compute()
            self.pieces = earlier | {name: piece}  # without the pieces that it was made of
            stop.hold_deadline(False)
            if time.monotonic() - self._last_save >= self.args.checkpoint_seconds:
                self.save()
        return self.pieces[name]

    def best_model(self) -> Any:
        """A copy in eval mode, so that a stop during the last evaluation still saves the latest weights."""
        best = checkpoint.copy_of(self.model)
        if self.best:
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
        test: Scores = NO_SCORES,
        baseline_valid: Scores = NO_SCORES,
        baseline_test: Scores = NO_SCORES,
        more: Scores = NO_SCORES,
    ) -> None:
        """Record the scores of the best model and of any trivial predictor. Call after `save` and any exports."""
        for name, score in [*valid.items(), *test.items()]:
            if isinstance(score, float):
                self.require_finite(score, f"final {name}")
        self.timer.report_profile()
        self.metrics.plot(baseline_valid, self.best.get("step", self.step))
        baseline = baseline_test or baseline_valid
        found = {"valid": valid, "test": test, "baseline": baseline, "baseline_valid": baseline_valid}
        self._write_summary("finished", **found, **more)
        self.finished = True

    def report(self, metric: str, baseline_name: str = "trivial", next_flags: Sequence[str] | None = None) -> None:
        """The closing lines: scores beside the baseline's, and what to type next, by default to predict."""
        log.info(f"finished after {self.step} steps; the best model is from step {self.best.get('step', self.step)}")
        is_scored = self.summary["valid"] or self.summary["test"]
        if self.args.preset == "tuned" and not is_scored and self.args.valid_fraction:
            log.warn("no rows were left to validate on, so the model is unchecked")
        directions = HIGHER_IS_BETTER | self.state.get("higher_is_better", {})
        report_scores(self.summary, metric, directions.get(metric), baseline_name)
        if next_flags is None:
            demo_file = not self.args.train_data and next(self.workspace().glob("demo_test.*"), None)
            next_flags = [f"--predict {shlex.quote(str(demo_file or 'FILE'))}"]
        if self.folder:
            for flags in next_flags:
                log.info(f"next: {cli.program(self.trainer)} --output_dir {shlex.quote(str(self.folder))} {flags}")

    def _write_summary(self, status: str, **scores: Scores) -> None:
        self.summary = {
            "status": status,
            "steps": self.step,
            **self.timer.rates(),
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
            self.timer.report_profile()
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
            if self._began and not self.finished and error and not isinstance(error, Stopped):
                with suppress(WriteError):
                    self._write_summary("failed")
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
            without = " without --restart" if self.restarts and self._began else ""
            message += f". Run the same command{without} to continue"
        return Stopped(message)

    def _has(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).exists()
