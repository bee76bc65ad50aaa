"""How long a loaded model takes for one row. The networks are trained only briefly, which does not change that."""

import argparse
import csv
import gzip
import importlib
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import train_gp
from benchmarks.contest import ready_split
from benchmarks.splits import write_movielens
from benchmarks.timing import seconds

ROWS = 100


def report(title: str, call: Callable[[Any], object], inputs: Any) -> None:
    call(inputs[0])  # some models fill a cache
    times = [1000 * seconds(partial(call, one)) for one in inputs]
    print(
        f"{title}: median {statistics.median(times):.1f} ms, 95% within {np.quantile(times, 0.95):.1f} ms", flush=True
    )


def first_rows(path: Path) -> list[list[dict[str, str]]]:
    """Tables of one row each."""
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return [[row] for row, _ in zip(csv.DictReader(file), range(ROWS), strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/, ml-latest-small/ and uci/.")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder:
        cases = [
            ("MovieLens", "train_autoencoder --num_epochs 1", write_movielens(data, Path(folder))),
            ("Last.fm", "train_autoencoder --num_epochs 1", ready_split(data, "lastfm")),
            ("bank", "train_ads_mlp --maxEpoch 1", ready_split(data, "bank")),
            ("bank", "train_autofis --epochs 1", ready_split(data, "bank")),
            ("banking77", "train_textnas --num_epochs 1", ready_split(data, "banking77")),
            ("bace", "train_graph --max_epoch 1", ready_split(data, "bace")),
        ]
        for name, command, (train, test) in cases:
            trainer, *flags = command.split()
            script = importlib.import_module(trainer)
            output = f"{folder}/{trainer}-{name}"
            assert script.main([*flags, f"--train_data={train}", f"--output_dir={output}", "--silent"]) == 0
            model = script.load(output)
            report(f"{trainer}, {name}", model.predict, first_rows(test))
            if trainer == "train_autoencoder":
                users = [next(iter(row.values())) for (row,) in first_rows(test)]
                report(f"{trainer}, {name}, ten items", model.recommend, users)
    table = np.loadtxt(data / "uci/concrete.data")
    gp = train_gp.load().fit(table[ROWS:, :-1], table[ROWS:, -1])
    report("train_gp, concrete", gp.predict, table[:ROWS, None, :-1])


if __name__ == "__main__":
    main()
