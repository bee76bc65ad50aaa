"""LanczosNetwork's own flags, config keys, folders of pickled graphs, and training statistics."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import cli, log
from common.errors import InputError
from common.graphs.arrays import BONDS, Graph, Graphs, Header
from common.graphs.data import Eigenpairs, Part
from common.graphs.encoder import Encoder, LabelScale, atom_names
from common.run import Run
from common.upstream import config, pickles, snapshots

CONFIG_KEYS = {  # each is the flag of its last name
    "": "exp_dir use_gpu seed",
    "dataset.": "loader_name data_path meta_data_path num_atom num_bond_type num_edge_type node_emb_dim graph_emb_dim",
    "model.": """input_dim hidden_dim num_layer dropout short_diffusion_dist long_diffusion_dist num_eig_vec
        spectral_filter_kind spectral_filter_width use_reorthogonalization polynomial_order diffusion_dist agg_func
        num_sample_neighbors num_heads num_prop msg_func aggregate_type update_func num_partition num_prop_cluster
        num_prop_cut num_step_set2vec output_dim loss""",
    "train.": """optimizer lr wd momentum lr_decay lr_decay_steps max_epoch shuffle valid_epoch display_iter
        snapshot_epoch is_resume resume_model""",
    "test.": "test_model",
}
CONFIG_FLAGS = config.by_last_name(CONFIG_KEYS) | {
    "model.name": "model",
    "train.batch_size": "batch_size",
    "gpus": "gpu_ids",
    "dataset.name": "dataset.name",
    "test.batch_size": "test.batch_size",
}
IDLE_KEYS = [
    "exp_name",
    "runner",
    "model.output_func",
    "model.use_power_iteration_cap",
    "train.num_workers",
    "test.num_workers",
]
SPLIT_NAMES = {"training": "train", "validation": "dev", "test": "test"}
REPAIRED = ["GAT", "AdaLanczosNet"]


def add_flags(add: Callable[..., None]) -> None:
    snapshots.add_flags(add)
    add("-t", "--test", **cli.OFF, help="Only score --checkpoint, or the run's best model, on the test data.")
    add("--meta_data_path", metavar="FILE", help="The file QM8_meta.p, which has the labels' mean and deviation.")
    add(
        "--loader_name",
        choices=["QM8Data", "GraphData"],
        default="QM8Data",
        help="What the pickles hold. `QM8Data` has atom ids, and `GraphData` float features.",
    )
    add(
        "--test.batch_size",
        dest="test_batch_size",
        type=cli.positive,
        default=64,
        help="The number of graphs that are scored at a time.",
    )
    add("--num_atom", type=cli.positive, default=70, help="The rows of the embedding under --features elements.")
    add("--output_dim", type=cli.positive, help="The number of targets. It is only checked against the data.")
    add("--num_bond_type", type=cli.positive, help="The number of kinds of edge. It is only checked against the data.")
    add("--num_edge_type", type=cli.positive, help="This is checked like --num_bond_type.")
    add("--node_emb_dim", type=cli.positive, help="The number of float features. It is only checked against the data.")
    add("--graph_emb_dim", type=cli.positive, help="This is checked like --output_dim.")


def config_as_flags(path: str, applying: bool) -> list[str]:
    """For `Parser.add_config`. The config's test_model counts only when `applying` a trained model."""
    values = config.read(path)
    if values.get("model.name") == "MPNN" and values.pop("model.update_func", "GRU") != "GRU":
        log.warn("model.update_func does nothing in MPNN")
    if not applying:
        values.pop("test.test_model", None)
    return config.as_flags(values, CONFIG_FLAGS, IDLE_KEYS)


@dataclass(frozen=True)
class DeclaredWidths:
    """What upstream's configs state, though the data shows it. `cli.pick(DeclaredWidths, args)` fills these."""

    output_dim: int | None
    graph_emb_dim: int | None
    node_emb_dim: int | None
    num_bond_type: int | None
    num_edge_type: int | None

    def check(self, encoder: Encoder) -> None:
        found = DeclaredWidths(
            output_dim=len(encoder["mean"]),
            graph_emb_dim=len(encoder["mean"]),
            node_emb_dim=len(encoder["feature_mean"]),
            num_bond_type=len(encoder["edge_kinds"]),
            num_edge_type=len(encoder["edge_kinds"]),
        )
        for name, declared in asdict(self).items():
            if declared not in (None, getattr(found, name)):
                raise InputError(f"{name} is {declared}, but the data has {getattr(found, name)}")


@dataclass(frozen=True)
class PickledData:
    """Upstream's folder, which has a file for each graph. `cli.pick(PickledData, args)` fills these."""

    data_path: str | None  # without one there are no parts and no scale
    meta_data_path: str | None
    loader_name: str
    num_atom: int

    def label_scale(self) -> LabelScale | None:
        """The mean and deviation by which the stored labels were standardised."""
        if not self.data_path:
            return None
        if self.loader_name == "GraphData":
            return LabelScale(0.0, 1.0)
        path = Path(self.meta_data_path or Path(self.data_path, "QM8_meta.p"))
        meta = pickles.load(path)
        if "mean" not in meta or "std" not in meta:
            raise InputError(f"{path} has no mean and std")
        return LabelScale(np.ravel(meta["mean"]), np.ravel(meta["std"]))

    def read(self, part: str) -> Part | None:
        """The "training", "validation" or "test" graphs, with labels in their own units, if there are any."""
        scale = self.label_scale()
        if not (self.data_path and scale):
            return None
        split = SPLIT_NAMES[part]
        paths = sorted(Path(self.data_path).glob(f"*_{split}_*.p"))
        if not paths and part == "training":
            raise InputError(f"{self.data_path} has no files named like QM8_preprocess_train_0000000.p")
        if not paths:
            return None

        atoms = atom_names(self.num_atom)
        graphs = []
        eigenpairs = []
        widths = set()
        for path in log.counted(paths, f"reading {split}", "graphs"):
            try:
                stored = pickles.load(path)
                graph = _graph(path.name, stored, atoms, scale)
                vectors = np.array(stored["V_simple"], float).reshape(len(graph.nodes), -1)
                eigenpairs.append(Eigenpairs(np.array(stored["D_simple"], float), vectors))
                edge_kinds = _edge_kinds(stored)
                widths.add((len(graph.labels), np.shape(stored["node_feat"])[1:], len(edge_kinds)))
                if len(widths) > 1:
                    raise ValueError("its labels, features or bonds are not as wide as the first file's")
            except (LookupError, ValueError, TypeError) as error:
                raise InputError(f"{path} is not one of upstream's graphs for these settings: {error!r}") from error
            graphs.append(graph)

        header: Header = {}
        if self.loader_name == "QM8Data":
            header = {"features": "elements", "node_kinds": atoms}
        targets = [str(k + 1) for k in range(len(graphs[0].labels))]
        header |= {"targets": targets, "classes": [None] * len(targets), "edge_kinds": edge_kinds}
        return Part(Graphs.of(graphs, header), eigenpairs)


def _edge_kinds(stored: Mapping[str, Any]) -> list[str]:
    count = np.shape(stored["L_multi"])[2]
    return BONDS if count == len(BONDS) else [str(k) for k in range(count)]


def _graph(name: str, stored: Mapping[str, Any], atoms: list[str], scale: LabelScale) -> Graph:
    nodes = np.asarray_chkfinite(stored["node_feat"])  # (n,) atom ids, or (n, d) float features
    n = len(nodes)
    bonds = np.asarray(stored["L_multi"])[:n, :n]  # (n, n, kinds of edge)
    edge_kinds = _edge_kinds(stored)
    present = np.ravel(stored.get("label_weight", 1)) != 0
    labels = np.ravel(stored["label"]) * scale.deviation + scale.mean
    return Graph(
        ids={"file": name},
        labels=np.where(present, labels, np.nan).tolist(),
        nodes=[atoms[atom] for atom in nodes] if nodes.ndim == 1 else [""] * n,
        edges=[(i, j, edge_kinds[kind]) for i, j, kind in np.argwhere(bonds).tolist()],
        features=nodes if nodes.ndim == 2 else None,
    )


def refuse_unrepaired(saved: Mapping[str, Any], model: str) -> None:
    """Upstream's snapshots, which have no encoders, fit two of the networks only as starting weights."""
    if saved and "encoders" not in saved and model in REPAIRED:
        problem = f"upstream's {model} has a fault that is repaired here, so its weights would predict wrongly"
        raise InputError(f"{problem}. Train on from them with --init_from")


def save_stats(run: Run) -> None:
    """Write train_stats.p from the losses in `run.state`."""
    stats = {name: run.state[name] for name in ("train_loss", "val_loss")}
    stats["best_val_loss"] = sorted(stats["val_loss"])[:1]
    snapshots.save_stats(run, stats)
