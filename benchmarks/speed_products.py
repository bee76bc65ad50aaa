"""A step of each published network with MKL alone, with oneDNN where it is preferred, and with --amp."""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import splits
from benchmarks.speed_autoencoder import ITEMS, RATINGS_PER_USER, random_ratings
from benchmarks.timing import with_mkl_alone


def published_commands(data: Path, folder: Path) -> list[str]:
    """A few steps of each published network, on files that are written to the folder."""
    clicks = splits.write_criteo(data, folder)[0]
    molecules = splits.write_molecules(data / "qm8/qm8.csv", folder)["valid"]
    texts = splits.sst_trees(data)["valid"]
    ratings = folder / "ratings.txt"
    known = random_ratings(128 * 30, RATINGS_PER_USER, ITEMS, 0)
    np.savetxt(ratings, np.column_stack([known.rows(), known.columns, known.values]), "%d")
    return [
        f"train_autoencoder --preset paper --train_data {ratings} --lr 1e-4 --stop_after_steps 25",
        f"train_ads_mlp --preset paper --train_data {clicks} --maxEpoch 1 --stop_after_steps 1000",
        f"train_autofis --preset paper --train_data {clicks} --dense_adam false --epochs 9 --stop_after_steps 20",
        f"train_textnas --preset paper --train_data {texts} --stop_after_steps 30",
        f"train_graph --preset paper --train_data {molecules} --target all --bucket --stop_after_steps 62",
        "train_gp --preset paper --num_sets 192 --subsample_size 2 --stop_after_steps 3",
    ]


def milliseconds(command: str, folder: Path) -> float:
    script, *flags = command.split()
    importlib.import_module(script).main([*flags, f"--output_dir={folder}", "--restart", "--silent"])
    return 1e3 * json.loads((folder / "summary.json").read_text())["seconds_per_step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data.")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for command in published_commands(data, folder):
            output = Path(tempfile.mkdtemp(dir=folder))
            with with_mkl_alone:
                mkl = milliseconds(command, output)
            usual = milliseconds(command, output)
            amp = milliseconds(f"{command} --amp", output)
            print(f"{command.split()[0]}: MKL {mkl:.3g} ms, as usual {usual:.3g} ms, --amp {amp:.3g} ms", flush=True)


if __name__ == "__main__":
    main()
