"""One training run: starting or resuming it, saving it, and closing it with a summary.

The script keeps its loop. It wraps each update in `with run.training_step(...)`, and a checkpoint is only ever
written on entering that block, on a stop, or at the end. So whatever else the loop does between two steps (logging,
validation) is either wholly in a checkpoint or is done again after a resume, provided it changes the run's state
only after its last interruptible call.

Under torchrun, rank 0 sets up first, building any cache, and saves. The others then resume from that checkpoint.
"""

import copy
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

__all__ = ["Run"]

Scores = Mapping[str, Any]
# Flags that may differ between two starts of one run. The data is compared by content, not by path or dialect.
OPERATIONAL = """preset output_dir train_data valid_data test_data predict predictions_path checkpoint max_minutes
    stop_after_steps checkpoint_seconds restart init_from threads forcecpu forcecuda gpu_ids silent tensorboard profile
    delimiter header encoding decimal skip_rows quotes""".split()
HIGHER_IS_BETTER = {"accuracy", "auc", "ndcg", "recall"}
RESTART_PENDING = ".restart"  # until the old run has moved, even a requeued job must restart
PROFILED_STEPS = 20  # a trace of a whole run would not fit in memory


class Run:
    """Use as a context manager around loading and training. With `write=False` nothing touches the disk."""

    def __init__(
        self, args: Namespace, trainer: str, script: str, own_files: Sequence[str] = (), write: bool = True
    ) -> None:
        self.args, self.trainer, self.own_files = args, trainer, own_files
        self.folder = Path(args.output_dir) if write else None
        sources = [Path(script), *sorted(Path(__file__).parent.glob("*.py"))]
        self.code = folder.fingerprint(*(path.read_bytes() for path in sources))
        self.step = 0
        self.seconds = 0.0  # spent in steps since the last `record`
        self.state: dict[str, Any] = {}  # the script's own plain values, such as its epoch; saved and restored
        self.best: dict[str, Any] = {}  # model, step and valid
        self._saved: dict[str, Any] | None = None
        self._began = False
        self._steps_here = self._timed_steps = self._timed_examples = 0
        self._timed_seconds = 0.0
        self._profiler: torch.profiler.profile | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> "Run":
        if ranks.rank():
            ranks.wait()
            self.continue_from(checkpoint.load(self.folder / "checkpoint.pt", self.trainer) if self.folder else None)
            return self
        log.info(f"{self.trainer}: preset {self.args.preset}, " + (f"in {self.folder}" if self.folder else "no files"))
        if self.args.tensorboard:
            require("tensorboard", "--tensorboard")
        for source in (self.args.train_data, self.args.valid_data, self.args.test_data):
            if self.folder and source and Path(source).resolve() == self.folder.resolve():
                raise InputError(f"{source} holds the data; choose another --output_dir for the run's files")
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
        if self.args.restart and requeued and not (self.folder and (self.folder / RESTART_PENDING).exists()):
            log.info("SLURM has requeued this job, so --restart is ignored")
            self.args.restart = False
        with ExitStack() as cleanup:
            if self.folder:
                cleanup.enter_context(folder.lock(self.folder))
                self._saved = None if self.args.restart else folder.last_checkpoint(self.folder, self.trainer)
                if self.args.restart:
                    files.write_text(self.folder / RESTART_PENDING, "")
            self._cleanup = cleanup.pop_all()
        self.continue_from(self._saved)
        return self

    def continue_from(self, saved: dict[str, Any] | None) -> None:
        """Make this the checkpoint that `begin` restores."""
        self._saved, self.resuming = saved, saved is not None
        self.saved_settings: dict[str, Any] = saved["settings"] if saved else {}
        self.state = saved["state"] if saved else {}

    def starting_weights(self, implied: Path | None = None) -> dict[str, Any]:
        """The checkpoint that a new run starts from: --init_from, else `implied`, else an empty dict."""
        path = self.args.init_from or implied
        if not path or self.resuming:
            return {}
        log.info(f"starting from the weights of {path}")
        return checkpoint.load(Path(path), self.trainer)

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

        `data` holds a fingerprint per part, and `columns` names those of metrics.csv. `may_change` lists the script's
        flags that do not affect the result, with the epoch count if the schedule does not depend on it.
        """
        self.model, self.optimizers, self.steps, self.encoders = model, optimizers, steps, encoders
        settings = {name: value for name, value in vars(self.args).items() if name != "typed"}
        self.config = {"format_version": checkpoint.FORMAT_VERSION, "trainer": self.trainer, "code": self.code}
        self.config |= {"settings": settings, "data": dict(data)}
        self.metrics = Metrics(None if ranks.rank() else self.folder, ["step", *columns, "seconds"])
        if self.folder and self._saved:
            fixed = {name: value for name, value in settings.items() if name not in (*OPERATIONAL, *may_change)}
            folder.refuse_changes(self.folder, self._saved, fixed, data)
            self._restore(self._saved)
            self._saved = None
        self._progress = log.Progress("training", steps, "steps", self.step)
        self._last_save = time.monotonic()
        summary = folder.read_json(self.folder / "summary.json") if self.folder and self.resuming else {}
        self.finished = summary.get("status") == "finished" and summary.get("steps") == self.step == steps
        self.summary = summary if self.finished else {}
        if self.folder and not ranks.rank():
            self._prepare_folder(self.folder)
        if ranks.count() > 1 and not ranks.rank():
            log.info(f"training on {ranks.count()} ranks")
            ranks.wait()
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
        self.step, self.best = saved["step"], saved["best"]
        self.metrics.lines = saved["metrics"]
        torch.set_rng_state(saved["random"])
        if torch.cuda.is_initialized():
            for index, state in enumerate(saved["cuda_random"][: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(state, index)

    def _prepare_folder(self, path: Path) -> None:
        if self.args.restart:
            folder.archive(path, self.own_files)
        (path / RESTART_PENDING).unlink(missing_ok=True)
        log.copy_to(path / "log.txt")
        if self.finished:
            log.info("this run has finished; --restart would train again")
            with suppress(InputError):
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
            self._write_best()
        # The starting weights may just have moved, where a requeued job could not find them.
        if not (path / "checkpoint.pt").exists() and (ranks.count() > 1 or (self.args.restart and self.args.init_from)):
            self.save()

    @contextmanager
    def training_step(self, examples: int, steps: int = 1) -> Iterator[None]:
        """Stop or save if that is due, then time and count the step inside the block. Of several `steps` at once, take
        no more than `steps_allowed`."""
        self._progress.update(self.step)
        if self._steps_here >= self.args.stop_after_steps > 0:
            raise Stopped("stopped by --stop_after_steps")
        if self._steps_here and time.monotonic() - self._last_save >= self.args.checkpoint_seconds:
            self.save()
        if ranks.count() > 1:  # dropout must differ between the ranks, yet only rank 0's random state is saved
            seeds = np.random.SeedSequence([self.args.seed, self.step, ranks.rank()])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
        if self.args.profile and not (self._steps_here or ranks.rank()):
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it announces itself on stderr, even under --silent
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        started = time.perf_counter()
        yield
        self.seconds += (seconds := time.perf_counter() - started)
        if self._steps_here:  # the first step pays for allocations and warm-up
            self._timed_seconds += seconds
            self._timed_examples += examples
            self._timed_steps += steps
        self.step += steps
        self._steps_here += steps
        if self._profiler and self._steps_here >= PROFILED_STEPS:
            self._report_profile()

    def record(self, row: Mapping[str, Any], events: Mapping[str, Any] | None = None) -> None:
        """A row of metrics.csv and a line of the log. TensorBoard gets the same, or `events`."""
        self.metrics.add({"step": self.step, **row, "seconds": round(self.seconds, 2)})
        self.metrics.add_events(self.step, events or row)
        self.seconds = 0.0

    def steps_allowed(self) -> int:
        return (self.args.stop_after_steps or self.steps) - self._steps_here

    def _report_profile(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            log.info(profiler.key_averages().table(sort_by="cpu_time_total", row_limit=10))
            trace = (self.folder or Path()) / "trace.json"
            with files.writing(trace):
                profiler.export_chrome_trace(str(partial := trace.with_name(".trace.json.partial")))
                partial.replace(trace)
            log.info(f"wrote {trace}")

    def require_finite(self, value: float, what: str = "loss") -> float:
        if not np.isfinite(value):
            raise Diverged(f"the {what} is not finite at step {self.step}")
        return value

    def keep_if_best(self, valid: Scores, metric: str, model: torch.nn.Module | None = None) -> None:
        """Remember the present weights, or `model`'s, if they score best so far. Without a score, best means last."""
        self.require_finite_weights()
        score, before = valid.get(metric), self.best.get("valid", {}).get(metric)
        if score is not None:
            self.require_finite(score, f"validation {metric}")
        if score is None or before is None or _is_better(metric, score, before):
            self.best = {"model": checkpoint.snapshot(model or self.model), "step": self.step, "valid": dict(valid)}

    def require_finite_weights(self) -> None:
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point() and tensor.numel():
                self.require_finite(float(tensor.max() - tensor.min()), f"weight {name}")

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
            "metrics": self.metrics.lines,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }

    def save(self) -> None:
        """Commit the run. best.pt follows, and can always be written again from the checkpoint."""
        if self.folder and not ranks.rank():
            checkpoint.save(self.folder / "checkpoint.pt", self.checkpoint(), self.folder / "checkpoint.previous.pt")
            self._write_best()
        self._last_save = time.monotonic()

    def best_model(self) -> Any:
        """A copy, so that a stop during the last evaluation still saves the latest weights."""
        best = copy.deepcopy(self.model)
        best.load_state_dict(self.best["model"])
        return best.eval()

    def best_checkpoint(self) -> dict[str, Any]:
        """What best.pt holds. Until the first validation, that is the latest weights."""
        if not self.best:
            return self.latest(self.model)
        return self.config | {"encoders": self.encoders} | self.best

    def latest(self, model: torch.nn.Module) -> dict[str, Any]:
        """The present weights of the run's model or of an average of it, in the form of best.pt."""
        self.require_finite_weights()
        weights = {"model": checkpoint.snapshot(model), "step": self.step, "valid": {}}
        return self.config | {"encoders": self.encoders} | weights

    def _write_best(self) -> None:
        if self.folder:
            checkpoint.save(self.folder / "best.pt", self.best_checkpoint())

    def finish(self, valid: Scores, test: Scores, baseline_valid: Scores, baseline_test: Scores) -> None:
        """Record the scores of the best model and of the trivial predictor. Call after `save` and any exports."""
        for name, score in [*valid.items(), *test.items()]:
            if isinstance(score, float):
                self.require_finite(score, f"final {name}")
        self._report_profile()
        self.metrics.plot(baseline_valid)
        scores = {"valid": valid, "test": test, "baseline": baseline_test or baseline_valid}
        self._write_summary("finished", **scores, baseline_valid=baseline_valid)
        self.finished = True

    def report(self, metric: str, baseline_name: str, next_flags: Sequence[str] | None = None) -> None:
        """The closing lines: scores beside the baseline's, and what to type next, by default to predict."""
        if next_flags is None:
            next_flags = [f"--predict {(self.args.preset == 'demo' and self.args.test_data) or 'FILE'}"]
        log.info(f"finished after {self.step} steps; the best model is from step {self.best['step']}")
        if self.args.preset == "tuned" and not self.summary["valid"] and self.args.valid_fraction:
            log.warn("there were too few distinct rows to hold any out, so the model is unchecked")
        for part, baseline in (("valid", self.summary["baseline_valid"]), ("test", self.summary["baseline"])):
            if scores := self.summary[part]:
                log.scores(scores, baseline_name, baseline, f"{part}: ")
                if scores.get(metric) is not None and not _is_better(metric, scores[metric], baseline[metric]):
                    log.warn(f"the model's {part} {metric} is no better than the baseline's")
        for flags in next_flags if self.folder else ():
            log.info(f"next: {cli.program(self.trainer)} --output_dir {shlex.quote(str(self.folder))} {flags}")

    def _write_summary(self, status: str, **scores: Scores) -> None:
        self.summary = {
            "status": status,
            "steps": self.step,
            "seconds_per_step": self._timed_seconds / self._timed_steps if self._timed_steps else None,
            "examples_per_second": self._timed_examples / self._timed_seconds if self._timed_steps else None,
            "best_step": self.best.get("step"),
            "valid": self.best.get("valid", {}),
            "test": {},
            "baseline": {},
        } | scores
        if self.folder:
            files.write_json(self.folder / "summary.json", self.summary)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            self._report_profile()
            try:
                if isinstance(error, Stopped) and not (self._began and self.finished):
                    self._save_stopped(error)
            except (Stopped, Diverged) as outcome:
                error = outcome
            if isinstance(error, Diverged):
                self._write_summary("diverged")
                saved = self.folder and (self.folder / "checkpoint.pt").exists()
                advice = " and --restart (the last good checkpoint is untouched)" if saved else ""
                error = Diverged(f"training diverged: {error}. Try a lower learning rate{advice}")
            if self._began and (error is None or isinstance(error, Stopped)):
                ranks.wait()  # once a rank has ended, torchrun gives the others only seconds
            if isinstance(error, Stopped | Diverged):
                raise error
            if ranks.rank() and not error:
                raise Done

    def _save_stopped(self, stopped: Stopped) -> None:
        if self._began:
            self.save()
        if self._began or not (self.folder and (self.folder / "summary.json").exists()):
            self._write_summary("stopped")
        where = f"at step {self.step} of {self.steps}" if self._began else "before training"
        again = "Run the same command" + (" without --restart" if self.args.restart and self._began else "")
        raise Stopped(f"{stopped} {where}" + (f". {again} to continue" if self.folder else ""))


def _is_better(metric: str, score: float, other: float) -> bool:
    return score > other if metric in HIGHER_IS_BETTER else score < other
