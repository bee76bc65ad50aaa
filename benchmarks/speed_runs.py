"""Whole commands with default flags, by the clock. With --beside, they take turns with those of a commit."""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contest import ready_split
from benchmarks.splits import write_molecules
from benchmarks.timing import seconds

ROOT = Path(__file__).resolve().parent.parent
WHOLE_RUNS = [
    ("train_autoencoder.py", "citeulike", "ndcg"),
    ("train_ads_mlp.py", "amazon", "auc"),
    ("train_autofis.py", "amazon", "auc"),
    ("train_textnas.py", "cr", "accuracy"),
    ("train_textnas.py", "banking77", "accuracy"),
    ("train_graph.py", "bace", "auc"),
    ("train_graph.py", "esol", "rmse"),
]
LINES = 400_000
READ_LINES = """
import sys, time, train_ads_mlp
started = time.perf_counter()
train_ads_mlp.main([*sys.argv[1:], "--stop_after_steps=1", "--silent"])
print(time.perf_counter() - started)
"""


def run(checkout: Path, *command: str) -> str:
    return subprocess.run([sys.executable, *command], cwd=checkout, capture_output=True, text=True).stdout


def whole_runs(checkouts: dict[str, Path], data: Path, folder: Path) -> None:
    for script, name, metric in WHOLE_RUNS:
        train, test = ready_split(data, name)
        if name == "esol":
            train, _, test = write_molecules(data / "esol/esol.csv", folder).values()
        for title, checkout in checkouts.items():
            output = Path(tempfile.mkdtemp(dir=folder))
            flags = [f"--train_data={train}", f"--test_data={test}", f"--output_dir={output}"]
            taken = seconds(partial(run, checkout, script, *flags))
            summary = json.loads((output / "summary.json").read_text())
            details = f"{1e3 * summary['seconds_per_step']:.3g} ms a step, {metric} {summary['test'][metric]:.4f}"
            print(f"{script} on {name}, {title}: {taken:.3g} s, {details}", flush=True)


def libffm(checkouts: dict[str, Path], folder: Path) -> None:
    """From the file to the first step: choosing the layout, reading, encoding and caching."""
    random = np.random.default_rng(0)
    for fields in (15, 39):
        path = folder / f"{fields}.ffm"
        with path.open("w") as file:
            for ids in random.zipf(1.3, (LINES, fields)) % 5000 + 5000 * np.arange(fields):
                print(ids[0] % 2, *(f"{field}:{index}:1" for field, index in enumerate(ids.tolist())), file=file)
        for title, checkout in checkouts.items():
            flags = [f"--train_data={path}", f"--output_dir={tempfile.mkdtemp(dir=folder)}"]
            taken = float(run(checkout, "-c", READ_LINES, *flags))
            print(f"libffm of {fields} fields, {title}: {taken:.3g} s, {LINES / taken:,.0f} lines a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/ and esol/.")
    parser.add_argument("--beside", metavar="COMMIT", help="Also time this commit of the clone, such as a release.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkouts = {"this code": ROOT}
        if args.beside:
            subprocess.run(["git", "archive", f"--output={folder}/code.tar", args.beside], cwd=ROOT, check=True)
            with tarfile.open(folder / "code.tar") as archive:
                archive.extractall(folder / "code", filter="data")
            checkouts[args.beside] = folder / "code"
        whole_runs(checkouts, args.data.resolve(), folder)
        libffm(checkouts, folder)


if __name__ == "__main__":
    main()
