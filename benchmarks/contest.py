"""Our trainers and their peers on one split, each run in a fresh process, with its CPU time and peak memory."""

import importlib
import json
import multiprocessing
import resource
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

SEEDS = 3


def ready_split(data: Path, name: str) -> tuple[Path, Path]:
    return data / f"splits/{name}/train.csv.gz", data / f"splits/{name}/test.csv.gz"


def _ours(command: str, train: Path, test: Path, seed: int) -> dict[str, float]:
    script, *flags = command.split()
    with tempfile.TemporaryDirectory() as folder:
        flags += [f"--train_data={train}", f"--test_data={test}", f"--seed={seed}", f"--output_dir={folder}"]
        assert importlib.import_module(script).main([*flags, "--silent"]) == 0
        summary = json.loads(Path(folder, "summary.json").read_text())
    scores = dict(summary["test"])
    for part in summary.keys() & {"network", "partner"}:
        scores |= {f"{part} {name}": value for name, value in summary[part]["test"].items()}
    return scores


def _run(entrant: str, train: Path, test: Path, seed: int) -> dict[str, float]:
    if entrant.startswith("train_"):
        scores = _ours(entrant, train, test, seed)
    else:
        module, function = entrant.split(".")
        scores = getattr(importlib.import_module(f"benchmarks.{module}"), function)(train, test, seed)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return scores | {"cpu": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss / 1024}


def contest(
    title: str,
    metric: str,
    entrants: list[str],
    train: Path,
    test: Path,
    seeds: int = SEEDS,
    also: Sequence[str] = (),
) -> list[float]:
    """Print and return each entrant's mean score. `also` names further scores to print.

    An entrant is a trainer's name with any flags, or a peer's `module.function` in this folder.
    """
    found = []
    for entrant in entrants:
        runs = []
        for seed in range(seeds):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(_run, entrant, train, test, seed).result())
        names = [name for name in runs[0] if all(run.get(name) is not None for run in runs)]
        means = {name: float(np.mean([run[name] for run in runs])) for name in sorted(names)}
        each = ", ".join(f"{run[metric]:.4f}" for run in runs)
        shown = [name for name in means if name.endswith(f" {metric}") or name in also]
        others = "".join(f"; {name} {means[name]:.4f}" for name in shown)
        costs = f"{means['cpu']:.0f} CPU seconds, {means['memory']:,.0f} MB"
        print(f"{title}, {entrant}: {metric} {means[metric]:.4f} ({each}){others}; {costs}", flush=True)
        found.append(means[metric])
    return found
