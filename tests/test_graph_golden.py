"""The eleven networks and the training loop against upstream's numbers."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import train_graph as trainer
from common import graphs
from common.graphs import Graph, Graphs
from tests import helpers
from tests.helpers import DEVICES, column, load, runner, same_weights, table, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
GOLDEN = helpers.GOLDEN / "graph"
NETWORKS = sorted(path.stem for path in GOLDEN.glob("*.npz") if path.stem != "runner")
FOLDER = GOLDEN / "preprocessed"
CONFIG = f"-c {GOLDEN}/tiny_lanczos_net.yaml --data_path {FOLDER} --meta_data_path {FOLDER}/QM8_meta.p"


def weights(golden):
    seeded = json.loads(str(golden["seeded"])).items()
    arrays = {name: np.random.RandomState(seed).uniform(-b, b, shape) for name, (seed, b, shape) in seeded}
    arrays |= {key[2:]: golden[key] for key in golden if key.startswith("w/")}
    return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}


def learner_for(golden, where):
    """With the golden's weights, graphs and random inputs."""
    args = trainer.parse_flags(["-c", write("c.yaml", [str(golden["config"])]), "--train_data", "x", "--lr", "0"])
    sizes, made = golden["num_nodes"], []
    parts = {name: np.split(golden[name], sizes.cumsum()) for name in golden if golden[name].shape[:1] == (33,)}
    for g, size in enumerate(sizes):
        edges = [(i, j, graphs.BONDS[c]) for owner, i, j, c in golden["edges"].tolist() if owner == g]
        kinds = [trainer.atom_names(args)[atom] for atom in parts["atoms"][g]] if "atoms" in parts else [""] * size
        made.append(Graph({}, golden["labels"][g], kinds, edges, parts["features"][g] if "features" in parts else None))
    header = {"targets": list("abc"), "classes": [None] * 3, "edge_kinds": graphs.BONDS}
    source = Graphs.of(made, header | ({"features": "elements"} if "atoms" in parts else {}))
    encoder = trainer.fit_encoder(source, None, args) | {"mean": [0] * 3, "deviation": [1] * 3}
    data, model = trainer.Encoded(source, encoder, args), trainer.build_model(vars(args), encoder)
    trainer.copy_weights(model, encoder, {"model": weights(golden)})
    drawn, plain = {name: parts[name] for name in ("start", "partition", "neighbours") if name in parts}, data.batch
    data.batch = lambda rows, *_: (
        plain(rows)
        | {
            name: torch.nn.utils.rnn.pad_sequence([torch.tensor(own[g]) for g in rows], batch_first=True)
            for name, own in drawn.items()
        }
    )
    return trainer.Learner(model.to(where), trainer.Data(encoder, {"training": data}), args)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", NETWORKS)
def test_predictions_loss_and_gradients(name, where):
    golden = dict(np.load(GOLDEN / f"{name}.npz"))
    learner, prefix = learner_for(golden, where), "fixed/" if "fixed/pred" in golden else ""
    for learner.args.test_batch_size in (1, 4):
        found = trainer.outputs_of(learner.model, learner.train)
        np.testing.assert_allclose(found, golden[f"{prefix}pred"], rtol=0, atol=2e-5)
    assert learner.step(np.arange(4), 0, 0) == pytest.approx(golden[f"{prefix}loss"], abs=2e-5)
    for key in [key for key in golden if key.startswith(f"{prefix}grad/")]:
        gradient = learner.model.get_parameter(key.partition("grad/")[2]).grad.cpu()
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
    assert {path.stem[15:] for path in Path("out").glob("*.pth")} == {"best", "last", "0000002", "0000004"}
    torch.save({key: load("model_snapshot_best.pth")[key] for key in ("model", "optimizer", "step")}, "theirs.pth")
    for flags in (f"{CONFIG} --test_model theirs.pth", "-c out/config.yaml"):
        capsys.readouterr()
        run(f"{flags} -t")
        assert f"\nmae={summary['test']['mae']:.5g}" in capsys.readouterr().out


def test_a_snapshot_of_ours_resumes_exactly():
    run(f"{CONFIG} --shuffle --dropout 0.1")
    expected = load("checkpoint.pt")["model"], column("valid_mae", "out/metrics.csv")
    shutil.move("out", "first")
    run(f"{CONFIG} --shuffle --dropout 0.1 --is_resume --resume_model first/model_snapshot_0000002.pth")
    assert same_weights(load("checkpoint.pt")["model"], expected[0])
    assert column("valid_mae", "out/metrics.csv") == expected[1]


@pytest.mark.parametrize("flags, validations", [("", 10), ("--patience 3", 4)])
def test_early_stopping(flags, validations, capsys):
    for _ in range(2):
        assert run(f"{CONFIG} --lr 0 --max_epoch 50 {flags}")["status"] == "finished"
    assert len(table("out/metrics.csv")) == validations and "has finished" in capsys.readouterr().out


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
    "flags",
    [
        "--update_func MLP",
        "--model GGNN --num_layer 1 --msg_func embedding",
        "--long_diffusion_dist 2,inf",
        "--loss CrossEntropy",
        "--short_diffusion_dist 2,2",
        "--optimizer RMSprop",
        "--output_dim 4",
        "--num_atom 3",
    ],
)
def test_what_would_crash_upstream_is_refused(flags, capsys):
    run(f"{CONFIG} {flags}", 2)
    assert capsys.readouterr().err.count("error:") == 1


def test_a_pickle_cannot_run_code(capsys):
    shutil.copytree(FOLDER, "data")
    Path("data/QM8_preprocess_train_0000003.p").write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    run(f"{CONFIG} --data_path data", 2)
    assert "could run code" in capsys.readouterr().err and not Path("ran").exists()
