"""The papers' results and claims, under --preset paper. The runs stay in a folder, so the same command resumes them."""

import argparse
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.splits import write_criteo, write_molecules, write_movielens

ROOT = Path(__file__).parent.parent
SEEDS = [0, 1, 2]
AUTOENCODERS = {  # each adds one of the paper's three steps to the one before
    "shallow": "--hidden_layers 512 --drop_prob 0 --aug_step 0",
    "deep": "--drop_prob 0 --aug_step 0",
    "dropout": "--aug_step 0",
    "published": "",
}


def run(command: str) -> None:
    """A run that diverges shows as unfinished in the table."""
    subprocess.run([sys.executable, *command.split()], cwd=ROOT, check=False)


def compare(folder: Path) -> None:
    run(f"examples/compare.py {' '.join(map(str, sorted(folder.glob('run-*'))))}")


def qm8(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "qm8/qm8.csv", folder)
    files = " ".join(f"--{part}_data {path}" for part, path in paths.items())
    for model in ("GCNFP", "GCN", "LanczosNet"):
        run(f"train_graph.py --preset paper --model {model} --target all {files} --output_dir {folder}/run-{model}")
    run(f"train_graph.py --target all {files} --output_dir {folder}/run-tuned")
    compare(folder)


def gp(data: Path, folder: Path) -> None:
    for table in sorted(data.glob("uci/*.data")):
        protocol = f"-t --test.data_path {table.parent} --file_name {table.stem} --repeat 2 --mll_opt --train_iter 50"
        run(f"train_gp.py {protocol} --save_dir {folder} --silent")
        (path,) = folder.glob(f"{table.stem}*_results.p")
        means = {name: np.mean(values) for name, values in pickle.loads(path.read_bytes()).items()}
        ratios = [f"{name} {means[f'{name}_ai']:.3g} over {means[f'{name}_opt']:.3g}" for name in ("rmse", "time")]
        print(f"{table.stem}, the network over direct optimisation: {', '.join(ratios)}", flush=True)


def autoencoder(data: Path, folder: Path) -> None:
    train, test = write_movielens(data, folder)
    for name, flags in AUTOENCODERS.items():
        files = f"--train_data {train} --test_data {test} --output_dir {folder}/run-{name}"
        run(f"train_autoencoder.py --preset paper {flags} {files} --upstream_reports false --silent")
    compare(folder)


def autofis(data: Path, folder: Path) -> None:
    """The published batch would make 7 steps of so few rows. The thresholds keep all pairs, and about a fifth."""
    train, test = write_criteo(data, folder)
    for threshold in (0.001, 0.62):
        for seed in SEEDS:
            output = folder / f"run-{threshold}-{seed}"
            files = f"--train_data {train} --test_data {test} --output_dir {output}"
            run(f"train_autofis.py --preset paper --train_batch_size 256 --threshold {threshold} --seed {seed} {files}")
    compare(folder)


def main() -> None:
    parts = {"gp": gp, "autoencoder": autoencoder, "autofis": autofis, "qm8": qm8}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data that docs/benchmarks.md describes.")
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        folder = ROOT / "runs/reproduce" / name
        folder.mkdir(parents=True, exist_ok=True)
        parts[name](args.data.absolute(), folder)


if __name__ == "__main__":
    main()
