"""LanczosNetwork's own flags, config keys, folders of pickled graphs, reports and snapshots, and its mode -t."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import cli, log
from common.errors import InputError
from common.graphs.arrays import BONDS, Graph, Graphs, Header
from common.graphs.data import SPLITS, Read, usable
from common.graphs.encoder import atom_names
from common.hardware import select_hardware
from common.run import Run
from common.tables import options, serving
from common.tables.checks import refuse_changed_file
from common.upstream import config, pickles, snapshots
from common.upstream.parser import UpstreamParser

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
PUBLISHED: dict[str, dict[str, Any]] = {  # what `upstream` and `paper` also set for single networks
    "AdaLanczosNet": {"short_diffusion_dist": [1, 2, 3], "long_diffusion_dist": [5, 7, 10, 20, 30]},
    "GCNFP": {"num_layer": 3},
    "GAT": {"hidden_dim": [16]},
    "GGNN": {"num_layer": 1, "num_prop": 15},
    "GPNN": {"num_layer": 1, "num_prop": 10},
    "MPNN": {"num_layer": 1, "num_prop": 7},
    "LanczosNetGeneral": {"batch_size": 10, "valid_epoch": 100},
}
OWN_FLAGS = {  # flags that shape only some networks, and those networks
    "short_diffusion_dist long_diffusion_dist num_eig_vec": "LanczosNet LanczosNetGeneral AdaLanczosNet",
    "spectral_filter_kind spectral_filter_width": "LanczosNet LanczosNetGeneral AdaLanczosNet",
    "use_reorthogonalization": "AdaLanczosNet",
    "polynomial_order": "ChebyNet",
    "diffusion_dist": "DCNN",
    "agg_func num_sample_neighbors": "GraphSAGE",
    "num_heads": "GAT",
    "num_prop msg_func aggregate_type": "GGNN GPNN MPNN",
    "update_func": "GGNN GPNN",
    "num_partition num_prop_cluster num_prop_cut": "GPNN",
    "num_step_set2vec": "MPNN",
}
DECLARED_WIDTHS = {  # what configs state, though the data shows it: the encoder's list of that length, and its meaning
    "output_dim": ("mean", "targets"),
    "graph_emb_dim": ("mean", "targets"),
    "node_emb_dim": ("feature_mean", "float features"),
    "num_bond_type": ("edge_kinds", "kinds of edge"),
    "num_edge_type": ("edge_kinds", "kinds of edge"),
}
SPLIT_NAMES = {"training": "train", "validation": "dev", "test": "test"}
REPAIRED = ["GAT", "AdaLanczosNet"]


class Parser(UpstreamParser):
    """With upstream's flags, aliases and config files."""

    reporting_flags = ("snapshots", "display_iter", "is_resume", "config_file")

    def __init__(self, trainer: str, doc: str | None, presets: Mapping[str, Any]) -> None:
        super().__init__(trainer, doc, presets, snapshots.ALIASES, SPLITS)
        snapshots.add_flags(self)
        add = self.group(snapshots.OTHER_FLAGS, affects="nothing")
        add("-t", "--test", **cli.OFF, help="Only score --checkpoint, or the run's best model, on the test data.")
        add("--meta_data_path", metavar="FILE", help="The file QM8_meta.p, which has the labels' mean and deviation.")
        add("--display_iter", type=cli.count, default=100, help="Log one batch's loss every N steps. 0 means never.")
        add = self.group(snapshots.OTHER_FLAGS)
        add(
            "--loader_name",
            choices=["QM8Data", "GraphData"],
            default="QM8Data",
            help="What the pickles hold. `QM8Data` has atom ids, and `GraphData` float features.",
        )
        for name, (_, what) in DECLARED_WIDTHS.items():
            add(f"--{name}", type=cli.positive, help=f"The number of {what}. It is only checked against the data.")

    def resolve(self, argv: Sequence[str] | None) -> Namespace:
        """The flags over any config file and their preset, which is `upstream` if they name the data in its ways."""
        args = self.parse(argv)
        if args.config_file:
            values = config.read(args.config_file)
            if values.get("model.name") == "MPNN" and values.pop("model.update_func", "GRU") != "GRU":
                log.warn("model.update_func does nothing in MPNN")
            if not (args.test or args.predict):
                values.pop("test.test_model", None)
            config.apply(self, args, values, CONFIG_FLAGS, IDLE_KEYS)
        as_upstream = args.config_file or args.data_path
        if args.train_data:
            args.data_path = None
        implied = "tuned" if args.test and args.preset != "demo" else None
        if as_upstream:
            implied = "upstream"
            args.output_dir = args.output_dir or str(Path(args.exp_dir or "exp", f"{args.model}_{args.dataset_name}"))
        self.apply_preset(args, implied)
        if args.preset in ("upstream", "paper"):
            cli.inherit(args, PUBLISHED.get(args.model, {}))

        if not args.test:
            self.check_data_flags(args, args.data_path)
        if as_upstream and not (args.train_data or args.data_path or args.test or args.predict):
            self.error("there is no training data: give --train_data or dataset.data_path")
        if not args.config_file:  # upstream's configs have keys that their network ignores
            for names, models in OWN_FLAGS.items():
                cli.warn_unused(args, names, args.model not in models.split(), f"in {args.model}")
        cli.warn_unused(args, "lr_decay lr_decay_steps", args.lr_schedule != "steps", "without --lr_schedule steps")
        if args.typed.keys() & DECLARED_WIDTHS.keys():  # which they check
            self.turn_reports_on(args)
        snapshots.check_flags(self, args)
        return args


def read_data_path(args: Namespace) -> dict[str, Graphs]:
    return {part: graphs for part in SPLIT_NAMES if (graphs := read_pickles(args, part))}


def read_pickles(args: Namespace, part: str) -> Graphs | None:
    """The "training", "validation" or "test" graphs of --data_path, which has a file for each, if there are any."""
    if not args.data_path:
        return None
    atoms = atom_names(args.num_atom)
    header: Header = {"scale": [0.0, 1.0], "metric": "mse"}
    if args.loader_name == "QM8Data":
        path = Path(args.meta_data_path or Path(args.data_path, "QM8_meta.p"))
        meta = pickles.load(path)
        if "mean" not in meta or "std" not in meta:
            raise InputError(f"{path} has no mean and std")
        scale = [np.ravel(meta[name]).tolist() for name in ("mean", "std")]
        header = {"scale": scale, "features": "elements", "node_kinds": atoms}
    split = SPLIT_NAMES[part]
    paths = sorted(Path(args.data_path).glob(f"*_{split}_*.p"))
    if not paths and part == "training":
        raise InputError(f"{args.data_path} has no files named like QM8_preprocess_train_0000000.p")
    if not paths:
        return None

    listed = []
    eigenpairs = []
    widths = set()
    for path in log.counted(paths, f"reading {split}", "graphs"):
        try:
            stored = pickles.load(path)
            count = np.shape(stored["L_multi"])[2]
            header["edge_kinds"] = BONDS if count == len(BONDS) else list(map(str, range(count)))
            graph = _graph(path.name, stored, atoms, header)
            values = torch.tensor(stored["D_simple"])
            vectors = torch.tensor(stored["V_simple"]).reshape(len(graph.nodes), -1)
            widths.add((len(graph.labels), np.shape(stored["node_feat"])[1:], count))
            if len(widths) > 1:
                raise ValueError("its labels, features or bonds are not as wide as the first file's")
        except (LookupError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is not one of upstream's graphs for these settings: {error!r}") from error
        listed.append(graph)
        eigenpairs.append((values, vectors))

    targets = [str(k + 1) for k in range(len(graph.labels))]
    graphs = Graphs.of(listed, header | {"targets": targets, "classes": [None] * len(targets)})
    graphs.eigenpairs = eigenpairs
    return graphs


def _graph(name: str, stored: Mapping[str, Any], atoms: list[str], header: Header) -> Graph:
    """The stored labels are standardised, and these are in their own units."""
    nodes = np.asarray_chkfinite(stored["node_feat"])  # (n,) atom ids, or (n, d) float features
    n = len(nodes)
    bonds = np.asarray(stored["L_multi"])[:n, :n]  # (n, n, kinds of edge)
    present = np.ravel(stored.get("label_weight", 1)) != 0
    mean, deviation = header["scale"]
    labels = np.ravel(stored["label"]) * deviation + mean
    return Graph(
        ids={"file": name},
        labels=np.where(present, labels, np.nan).tolist(),
        nodes=[atoms[atom] for atom in nodes] if nodes.ndim == 1 else [""] * n,
        edges=[(i, j, header["edge_kinds"][kind]) for i, j, kind in np.argwhere(bonds).tolist()],
        features=nodes if nodes.ndim == 2 else None,
    )


def _refuse_unrepaired(saved: Mapping[str, Any], model: str) -> None:
    """Upstream's snapshots, which have no encoders, fit two of the networks only as starting weights."""
    if saved and "encoders" not in saved and model in REPAIRED:
        problem = f"upstream's {model} has a fault that is repaired here, so its weights would predict wrongly"
        raise InputError(f"{problem}. Train on from them with --init_from")


class Reports:
    """What upstream's runner reads, checks and writes around the steps."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.args = run.args

    def starting_weights(self) -> dict[str, Any]:
        """Those of is_resume or --init_from. Call it before the data is loaded, since it may resume the run."""
        resumed = snapshots.resume(self.run, self.args.resume_model) if self.args.is_resume else {}
        _refuse_unrepaired(resumed, self.args.model)
        refuse_changed_file(self.run, "meta_data_path")
        self.statistics = snapshots.Statistics(self.run)
        return resumed or self.run.starting_weights()

    def check(self, encoder: Mapping[str, Any]) -> None:
        """Refuse data of other widths than the config states."""
        for name, (key, _) in DECLARED_WIDTHS.items():
            declared = getattr(self.args, name)
            if declared not in (None, len(encoder[key])):
                raise InputError(f"{name} is {declared}, but the data has {len(encoder[key])}")

    def after_step(self, figures: Mapping[str, Any], epoch: int) -> None:
        step = self.run.step + 1
        loss = figures["train_loss"]
        self.statistics.add(step, {"train_loss": loss})
        if self.args.display_iter and step % self.args.display_iter == 0:
            log.info(f"Loss @ epoch {epoch:04d} iteration {step:08d} = {loss:.6g}")

    def after_epoch(self, epoch: int, valid_loss: float | None) -> None:
        """After this many epochs and any validation: stop by upstream's rule, and write what is due."""
        run = self.run
        self.statistics.fetch()
        if valid_loss is not None:
            self.statistics.add(run.step, {"val_loss": valid_loss})
            if self.args.patience == 0 and self.statistics.has_stalled():
                run.end_early()
        snapshots.save_config(run, CONFIG_FLAGS)
        if run.best.get("step") == run.step:
            snapshots.save(run, "best", epoch + 1)
        if epoch and epoch % self.args.snapshot_epoch == 0:
            snapshots.save(run, f"{epoch:07d}", epoch)

    def after_training(self, epochs: int) -> None:
        snapshots.save(self.run, "last", epochs + 1)
        self.statistics.save()


def complete(saved: Mapping[str, Any], args: Namespace, load_data: Callable[..., Any]) -> dict[str, Any]:
    """A checkpoint for upstream's snapshot. That has no encoder, so one is fitted on the training data again."""
    _refuse_unrepaired(saved, args.model)
    if not (args.data_path or args.train_data):
        raise InputError("upstream's snapshots hold neither settings nor the labels' scale: give their config with -c")
    return {**saved, "settings": vars(args), "encoders": load_data(args, None)["training"].encoder}


def test(args: Namespace, load_predictor: Callable[..., serving.Model], read: Read) -> None:
    """The mode -t: predict the test data only for the scores that this logs."""

    def read_test(path: str | None, reading: options.ReadOptions, like: Header) -> Graphs:
        graphs = usable(read(path, reading, like), path, like) if path else read_pickles(args, "test")
        if not graphs:
            raise InputError("-t needs --test_data, or test files in dataset.data_path")
        return graphs

    model = load_predictor(args, select_hardware(args), read_test)
    list(model.blocks(args.test_data, options.pick(options.ReadOptions, args)))
