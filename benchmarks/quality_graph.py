"""train_graph.py on ESOL beside a random forest and a GIN, on QM8, and all its networks on QM8 under one budget."""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rdkit import Chem
from rdkit.Chem import Descriptors
from sklearn.ensemble import RandomForestRegressor
from torch_geometric.data import Batch
from torch_geometric.nn import GIN, global_add_pool
from torch_geometric.utils import from_smiles

import prepare_graphs
import train_graph as trainer
from benchmarks.runs import ours
from benchmarks.splits import write_molecules

__all__ = ["main"]


class Molecules(NamedTuple):
    smiles: list[str]
    labels: np.ndarray


Parts = dict[str, Molecules]  # "train", "valid" and "test"
ATOM_FEATURES = 9  # PyG's, each a small whole number
VALUES_PER_FEATURE = 128
WIDTH = 128
EPOCHS = 100


def read_molecules(path: Path) -> Molecules:
    _, *rows = csv.reader(path.read_text().splitlines())
    return Molecules([smiles for smiles, _ in rows], np.array([float(label) for _, label in rows]))


def forest(parts: Parts) -> np.ndarray:
    def descriptors(part: str) -> np.ndarray:
        molecules = map(Chem.MolFromSmiles, parts[part].smiles)
        rows = [list(Descriptors.CalcMolDescriptors(molecule).values()) for molecule in molecules]
        return np.nan_to_num(rows).clip(-1e30, 1e30)

    model = RandomForestRegressor(500, random_state=0, n_jobs=-1)
    model.fit(descriptors("train"), parts["train"].labels)
    return model.predict(descriptors("test"))


def gin(parts: Parts) -> np.ndarray:
    """Four layers on PyG's own atom features. The epoch that is best on validation data is scored."""
    torch.manual_seed(0)
    molecules = {name: list(map(from_smiles, part.smiles)) for name, part in parts.items()}
    labels = {name: torch.tensor(part.labels).float() for name, part in parts.items()}
    atoms = torch.nn.EmbeddingBag(ATOM_FEATURES * VALUES_PER_FEATURE, WIDTH)
    body = GIN(WIDTH, WIDTH, 4, norm="batch_norm")
    head = torch.nn.Linear(WIDTH, 1)
    net = torch.nn.ModuleList([atoms, body, head])
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    def forward(chosen: list[Any]) -> torch.Tensor:
        batch = Batch.from_data_list(chosen)
        h = atoms(batch.x + VALUES_PER_FEATURE * torch.arange(ATOM_FEATURES))
        h = body(h, batch.edge_index)
        return head(global_add_pool(h, batch.batch))[:, 0]

    best_loss = np.inf
    predicted = np.zeros(0)
    for _ in range(EPOCHS):
        net.train()
        for rows in torch.randperm(len(labels["train"])).split(32):
            outputs = forward([molecules["train"][row] for row in rows])
            optimizer.zero_grad()
            F.mse_loss(outputs, labels["train"][rows]).backward()
            optimizer.step()
        schedule.step()
        net.eval()
        loss = F.mse_loss(forward(molecules["valid"]), labels["valid"]).item()
        if loss < best_loss:
            best_loss = loss
            predicted = forward(molecules["test"]).detach().numpy()
    return predicted


def esol(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "esol/esol.csv", folder)
    for seed in range(3):
        ours(trainer.main, folder, f"--seed {seed}", **paths)
    parts = {name: read_molecules(path) for name, path in paths.items()}
    for peer in (forest, gin):
        started = time.perf_counter()
        rmse = np.square(peer(parts) - parts["test"].labels).mean() ** 0.5
        print(f"{peer.__name__}: rmse={rmse:.4f}, {time.perf_counter() - started:.0f} s", flush=True)


def qm8(data: Path, folder: Path) -> None:
    ours(trainer.main, folder, "--target all", **write_molecules(data / "qm8/qm8.csv", folder))


def networks(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "qm8/qm8.csv", folder)
    prepared = {part: path.with_suffix(".npz") for part, path in paths.items()}
    for part, path in paths.items():
        prepare_graphs.main([str(path), str(prepared[part]), "--target", "all"])
    for network in trainer.NETWORKS:
        width = 8 if network is trainer.GAT else 64
        ours(trainer.main, folder, f"--model {network.__name__} --max_epoch 3 --hidden_dim {width}", **prepared)


def main() -> None:
    parts = {"esol": esol, "qm8": qm8, "networks": networks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds esol/ and qm8/.")
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else parts:
            parts[name](args.data, Path(folder))


if __name__ == "__main__":
    main()
