"""Whole commands and single steps, beside those of release 404238c. The two take turns."""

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
from benchmarks.timing import seconds

ROOT = Path(__file__).resolve().parent.parent
WHOLE_RUNS = {
    "citeulike": ("train_autoencoder.py", "ndcg"),
    "bace": ("train_graph.py", "auc"),
    "cr": ("train_textnas.py", "accuracy"),
}
LINES = 400_000
READ_LINES = """
import sys, time, train_ads_mlp
started = time.perf_counter()
train_ads_mlp.main([*sys.argv[1:], "--stop_after_steps=1", "--silent"])
print(time.perf_counter() - started)
"""


def run(checkout: Path, *command: str) -> str:
    return subprocess.run([sys.executable, *command], cwd=checkout, capture_output=True, text=True).stdout


def report(title: str, then: float, now: float, more: str = "") -> None:
    print(f"{title}: {then:.3g} s in the release, {now:.3g} s now, {then / now:.2f} times{more}", flush=True)


def whole_runs(checkouts: list[Path], data: Path, folder: Path) -> None:
    for name, (script, metric) in WHOLE_RUNS.items():
        train, test = ready_split(data, name)
        times = []
        summaries = []
        for checkout in checkouts:
            output = Path(tempfile.mkdtemp(dir=folder))
            flags = [f"--train_data={train}", f"--test_data={test}", f"--output_dir={output}"]
            times.append(seconds(partial(run, checkout, script, *flags)))
            summaries.append(json.loads((output / "summary.json").read_text()))
        report(name, times[0], times[1], f"; {metric} {[round(own['test'][metric], 4) for own in summaries]}")
        report("  a step", *(own["seconds_per_step"] for own in summaries))


def libffm(checkouts: list[Path], folder: Path) -> None:
    """From the file to the first step: choosing the layout, reading, encoding and caching."""
    random = np.random.default_rng(0)
    for fields in (15, 39):
        path = folder / f"{fields}.ffm"
        with path.open("w") as file:
            for ids in random.zipf(1.3, (LINES, fields)) % 5000 + 5000 * np.arange(fields):
                print(ids[0] % 2, *(f"{field}:{index}:1" for field, index in enumerate(ids.tolist())), file=file)
        flags = [[f"--train_data={path}", f"--output_dir={tempfile.mkdtemp(dir=folder)}"] for _ in checkouts]
        then, now = (float(run(own, "-c", READ_LINES, *more)) for own, more in zip(checkouts, flags, strict=True))
        report(f"libffm of {fields} fields", then, now, f"; {LINES / now:,.0f} lines a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/.")
    data = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(ROOT / "tests/released/404238c.tar.gz") as archive:
            archive.extractall(folder / "release", filter="data")
        checkouts = [folder / "release", ROOT]
        whole_runs(checkouts, data, folder)
        libffm(checkouts, folder)


if __name__ == "__main__":
    main()
