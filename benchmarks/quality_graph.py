"""train_graph.py on ESOL beside a random forest and a GIN, on QM8, and all its networks on QM8 under one budget."""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from typing import Any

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

Parts = dict[str, tuple[list[str], np.ndarray]]


def forest(parts: Parts) -> np.ndarray:
    def descriptors(part: str) -> np.ndarray:
        rows = [list(Descriptors.CalcMolDescriptors(Chem.MolFromSmiles(s)).values()) for s in parts[part][0]]
        return np.nan_to_num(rows).clip(-1e30, 1e30)

    model = RandomForestRegressor(500, random_state=0, n_jobs=-1).fit(descriptors("train"), parts["train"][1])
    return model.predict(descriptors("test"))


def gin(parts: Parts) -> np.ndarray:
    """Four layers of width 128 on PyG's own atom features, for 100 epochs; the best on validation data is scored."""
    torch.manual_seed(0)
    molecules = {part: [from_smiles(s) for s in smiles] for part, (smiles, _) in parts.items()}
    labels = {part: torch.tensor(values).float() for part, (_, values) in parts.items()}
    atoms, body = torch.nn.EmbeddingBag(9 * 128, 128), GIN(128, 128, 4, norm="batch_norm")
    net = torch.nn.ModuleList([atoms, body, head := torch.nn.Linear(128, 1)])
    optimizer, best = torch.optim.Adam(net.parameters(), 1e-3), (np.inf, np.zeros(0))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)

    def forward(chosen: list[Any]) -> torch.Tensor:
        batch = Batch.from_data_list(chosen)
        return head(global_add_pool(body(atoms(batch.x + 128 * torch.arange(9)), batch.edge_index), batch.batch))[:, 0]

    for _ in range(100):
        net.train()
        for rows in torch.randperm(len(labels["train"])).split(32):
            optimizer.zero_grad()
            F.mse_loss(forward([molecules["train"][row] for row in rows]), labels["train"][rows]).backward()
            optimizer.step()
        schedule.step()
        net.eval()
        if (loss := F.mse_loss(forward(molecules["valid"]), labels["valid"]).item()) < best[0]:
            best = loss, forward(molecules["test"]).detach().numpy()
    return best[1]


def esol(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "esol/esol.csv", folder)
    for seed in range(3):
        ours(trainer.main, folder, f"--seed {seed}", **paths)
    rows = {part: list(csv.reader(path.read_text().splitlines()))[1:] for part, path in paths.items()}
    parts = {part: ([s for s, _ in own], np.array([float(y) for _, y in own])) for part, own in rows.items()}
    for peer in (forest, gin):
        started = time.perf_counter()
        rmse = np.square(peer(parts) - parts["test"][1]).mean() ** 0.5
        print(f"{peer.__name__}: rmse={rmse:.4f}, {time.perf_counter() - started:.0f} s", flush=True)


def qm8(data: Path, folder: Path) -> None:
    ours(trainer.main, folder, "--target all", **write_molecules(data / "qm8/qm8.csv", folder))


def networks(data: Path, folder: Path) -> None:
    paths = write_molecules(data / "qm8/qm8.csv", folder)
    prepared = {part: path.with_suffix(".npz") for part, path in paths.items()}
    for part, path in paths.items():
        prepare_graphs.main([str(path), str(prepared[part]), "--target", "all"])
    for model in list(trainer.MODELS)[1:]:
        ours(
            trainer.main,
            folder,
            f"--model {model} --max_epoch 3 --hidden_dim {8 if model == 'GAT' else 64}",
            **prepared,
        )


def main() -> None:
    parts = {"esol": esol, "qm8": qm8, "networks": networks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds esol/ and qm8/")
    parser.add_argument("--only", choices=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else parts:
            parts[name](args.data, Path(folder))


if __name__ == "__main__":
    main()
