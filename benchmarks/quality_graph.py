"""train_graph.py beside a random forest and LightGBM, and all its networks on QM8 under one budget."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.contest import contest, ready_split
from benchmarks.splits import write_molecules

PEERS = ["peers_molecules.random_forest", "peers_molecules.light_gbm"]


def assays(data: Path, folder: Path) -> None:
    for name in ("bace", "clintox"):
        contest(name, "auc", ["train_graph --target all", *PEERS], *ready_split(data, name))


def esol(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "esol/esol.csv", folder)
    entrants = [f"train_graph --valid_data {paths['valid']}", *PEERS]
    contest("ESOL", "rmse", entrants, paths["train"], paths["test"], also=["coverage"])


def qm8(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "qm8/qm8.csv", folder)
    entrants = [f"train_graph --target all --valid_data {paths['valid']}"]
    contest("QM8", "mae", entrants, paths["train"], paths["test"], seeds=1, also=["coverage"])


def networks(data: Path, folder: Path) -> None:
    import prepare_graphs  # here, or each peer's process would be charged for torch
    import train_graph as trainer
    from benchmarks.runs import ours

    paths = write_molecules(data / "qm8/qm8.csv", folder)
    prepared = {part: path.with_suffix(".npz") for part, path in paths.items()}
    for part, path in paths.items():
        prepare_graphs.main([str(path), str(prepared[part]), "--target", "all"])
    for network in trainer.NETWORKS:
        width = 8 if network is trainer.GAT else 64
        ours(trainer.main, folder, f"--model {network.__name__} --max_epoch 3 --hidden_dim {width}", **prepared)


def main() -> None:
    parts = {"assays": assays, "esol": esol, "qm8": qm8, "networks": networks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/, esol/ and qm8/.")
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else parts:
            parts[name](args.data, Path(folder))


if __name__ == "__main__":
    main()
