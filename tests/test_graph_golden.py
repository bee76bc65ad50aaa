"""The eleven networks and the training loop against upstream's numbers."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.nn.utils.rnn import pad_sequence

import train_graph as trainer
from common.graphs.arrays import BONDS, Graph, Graphs
from common.graphs.batches import Encoded
from common.graphs.closing import outputs_of
from common.graphs.encoder import atom_names, fit_encoder
from common.hardware import Hardware
from tests import helpers
from tests.helpers import DEVICES, column, load, runner, same_weights, table, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
GOLDEN = helpers.GOLDEN / "graph"
NETWORKS = sorted(path.stem for path in GOLDEN.glob("*.npz") if path.stem != "runner")
FOLDER = GOLDEN / "preprocessed"
CONFIG = f"-c {GOLDEN}/tiny_lanczos_net.yaml --data_path {FOLDER} --meta_data_path {FOLDER}/QM8_meta.p"


def weights(golden):
    """The large ones are stored as the seed of their values."""
    arrays = {}
    for name, (seed, bound, shape) in json.loads(str(golden["seeded"])).items():
        arrays[name] = np.random.RandomState(seed).uniform(-bound, bound, shape)
    arrays |= {key.removeprefix("w/"): golden[key] for key in golden if key.startswith("w/")}
    return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}


def by_graph(golden, name):
    """An array with a row for each node, cut into its graphs."""
    return np.split(golden[name], golden["num_nodes"].cumsum())


def graphs_of(golden, num_atom):
    graphs = []
    for g, size in enumerate(golden["num_nodes"]):
        edges = [(i, j, BONDS[kind]) for owner, i, j, kind in golden["edges"].tolist() if owner == g]
        graph = Graph({}, golden["labels"][g], [""] * size, edges)
        if "atoms" in golden:
            graph = graph._replace(nodes=[atom_names(num_atom)[atom] for atom in by_graph(golden, "atoms")[g]])
        if "features" in golden:
            graph = graph._replace(features=by_graph(golden, "features")[g])
        graphs.append(graph)
    header = {"targets": list("abc"), "classes": [None] * 3, "edge_kinds": BONDS}
    if "atoms" in golden:
        header["features"] = "elements"
    return Graphs.of(graphs, header)


def use_random_inputs(data, golden):
    """Make the batches hold upstream's draws in place of our own."""
    own_batch = data.batch

    def batch(rows, device="cpu", draw=0):
        tensors = own_batch(rows, device, draw)
        for name in golden.keys() & {"start", "partition", "neighbours"}:
            drawn = [torch.tensor(by_graph(golden, name)[g]) for g in rows]
            tensors[name] = pad_sequence(drawn, batch_first=True).to(device)
        return tensors

    data.batch = batch


def set_up(golden, where):
    """The flags, the model and the data, with the golden's weights, graphs and random inputs."""
    config = write("c.yaml", [str(golden["config"])])
    args = trainer.parse_flags(["-c", config, "--train_data", "x"])
    graphs = graphs_of(golden, args.num_atom)
    encoder = fit_encoder(graphs, None, args.num_atom, standardise=False, seen_rows=torch.zeros(0))
    encoder |= {"mean": [0] * 3, "deviation": [1] * 3}
    model = trainer.build_model(args, encoder)
    trainer.copy_weights(model, encoder, {"model": weights(golden)})
    data = Encoded(graphs, encoder, args)
    data.prepare(**model.needs())
    use_random_inputs(data, golden)
    return args, model.to(where), data


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_predictions_loss_and_gradients(name, where):
    golden = dict(np.load(GOLDEN / f"{name}.npz"))
    args, model, data = set_up(golden, where)
    prefix = "fixed/" if "fixed/pred" in golden else ""  # the numbers of upstream with its fault repaired
    for batch_size in (1, 4):
        args.test_batch_size = batch_size
        found = outputs_of(model, data)
        np.testing.assert_allclose(found, golden[f"{prefix}pred"], rtol=0, atol=2e-5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    figures = trainer.train_step(model, optimizer, np.arange(4), args, Hardware(torch.device(where)), data)
    assert figures["train_loss"].item() == pytest.approx(golden[f"{prefix}loss"], abs=2e-5)
    keys = [key for key in golden if key.startswith(f"{prefix}grad/")]
    assert keys
    for key in keys:
        gradient = model.get_parameter(key.removeprefix(f"{prefix}grad/")).grad.cpu()
        np.testing.assert_allclose(gradient, golden[key], rtol=0, atol=2e-5, err_msg=key)


def upstream_snapshot(name="LanczosNet"):
    torch.save({"model": weights(np.load(GOLDEN / f"{name}.npz")), "optimizer": {}, "step": 1}, "start.pth")
    return "start.pth"


def test_the_training_loop(capsys):
    golden = np.load(GOLDEN / "runner.npz")
    summary = run(f"{CONFIG} --is_resume --resume_model {upstream_snapshot()}")
    stats = pickle.loads(Path("out/train_stats.p").read_bytes())
    assert len(stats["val_loss"]) == 6  # upstream never validates its last epoch
    for name, found in (stats | {"val_loss": stats["val_loss"][:5]}).items():
        np.testing.assert_allclose(found, golden[name], rtol=1e-4, err_msg=name)
    assert load("model_snapshot_best.pth")["step"] == golden["best_step"]
    assert summary["test"]["mae"] == pytest.approx(golden["test_mae"], rel=1e-4)
    written = {path.stem.removeprefix("model_snapshot_") for path in Path("out").glob("*.pth")}
    assert written == {"best", "last", "0000002", "0000004"}
    torch.save({key: load("model_snapshot_best.pth")[key] for key in ("model", "optimizer", "step")}, "theirs.pth")
    for flags in (f"{CONFIG} --test_model theirs.pth", "-c out/config.yaml"):
        capsys.readouterr()
        run(f"{flags} -t")
        assert f"\nmae={summary['test']['mae']:.5g}" in capsys.readouterr().out


def test_a_snapshot_of_ours_resumes_exactly():
    run(f"{CONFIG} --shuffle --dropout 0.1")
    expected_weights = load("checkpoint.pt")["model"]
    expected_scores = column("valid_mae", "out/metrics.csv")
    shutil.move("out", "first")
    run(f"{CONFIG} --shuffle --dropout 0.1 --is_resume --resume_model first/model_snapshot_0000002.pth")
    assert same_weights(load("checkpoint.pt")["model"], expected_weights)
    assert column("valid_mae", "out/metrics.csv") == expected_scores
    assert Path("out/config.yaml").exists()


@pytest.mark.parametrize("flags, validations", [("", 10), ("--patience 3", 4)])
def test_early_stopping(flags, validations, capsys):
    for _ in range(2):
        assert run(f"{CONFIG} --lr 0 --max_epoch 50 {flags}")["status"] == "finished"
    assert len(table("out/metrics.csv")) == validations
    assert "has finished" in capsys.readouterr().out


def test_upstreams_gat_only_gives_starting_weights(capsys):
    flags = f"{CONFIG} --model GAT --hidden_dim 4,5 --num_heads 2"
    run(f"{flags} -t --test_model {upstream_snapshot('GAT')}", 2)
    assert "--init_from" in capsys.readouterr().err
    run(f"{flags} --init_from start.pth --lr 0")
    assert same_weights(load()["model"], torch.load("start.pth")["model"])


def test_the_float_feature_layout_is_scored_by_mse():
    for path in FOLDER.glob("QM8_preprocess_*"):
        stored = pickle.loads(path.read_bytes())
        stored["node_feat"] = np.eye(30)[stored["node_feat"], :4]
        del stored["label_weight"]
        Path(path.name.replace("QM8_preprocess", "synthetic")).write_bytes(pickle.dumps(stored))
    dataset = {"loader_name": "GraphData", "data_path": ".", "node_emb_dim": 4, "graph_emb_dim": 3, "num_edge_type": 6}
    settings = {
        "dataset": dataset,
        "model": {"name": "LanczosNetGeneral", "hidden_dim": [8]},
        "train": {"max_epoch": 2},
    }
    summary = run(f"-c {write('c.yaml', [yaml.dump(settings)])}")
    assert pickle.loads(Path("out/train_stats.p").read_bytes())["best_val_loss"] == [summary["valid"]["mse"]]
    assert "embedding.weight" not in load()["model"]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--update_func MLP", "--update_func: invalid choice"),
        ("--model GGNN --num_layer 1 --msg_func embedding", "GGNN takes only --msg_func MLP"),
        ("--long_diffusion_dist 2,inf", "--long_diffusion_dist: expected a comma-separated list"),
        ("--loss CrossEntropy", "--loss: invalid choice"),
        ("--short_diffusion_dist 2,2", "--short_diffusion_dist repeats a distance"),
        ("--optimizer RMSprop", "--optimizer: invalid choice"),
        ("--output_dim 4", "output_dim is 4, but the data has 3"),
        ("--num_atom 3", "is not one of upstream's graphs for these settings"),
    ],
)
def test_what_would_crash_upstream_is_refused(flags, message, capsys):
    run(f"{CONFIG} {flags}", 2)
    err = capsys.readouterr().err
    assert err.count("error:") == 1
    assert message in err


def test_a_pickle_cannot_run_code(capsys):
    shutil.copytree(FOLDER, "data")
    Path("data/QM8_preprocess_train_0000003.p").write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    run(f"{CONFIG} --data_path data", 2)
    assert "could run code" in capsys.readouterr().err
    assert not Path("ran").exists()
