"""Upstream's numbers, through the code that users run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import train_autoencoder as trainer
from common import ratings
from common.hardware import CPU, Hardware
from tests.helpers import NEEDS_GPU, table
from train_autoencoder import Autoencoder, main

GOLDEN = Path(__file__).parent / "golden/autoencoder"
DATA = ["--path_to_train_data", str(GOLDEN / "train"), "--path_to_eval_data", str(GOLDEN / "eval")]


def assert_close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach().cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(params=["unconstrained", "constrained"])
def golden(request):
    return dict(np.load(GOLDEN / f"{request.param}.npz"))


def starting_model(golden, *arguments, **options):
    model = Autoencoder(12, [8, 6, 5], *arguments, constrained="init/decode_w.0" not in golden, **options)
    model.load_state_dict({key[5:]: torch.tensor(value) for key, value in golden.items() if key.startswith("init/")})
    return model


class Learner:
    """The script's two kinds of update, on upstream's starting weights and data."""

    def __init__(self, golden, flags="", path="sparse"):
        self.args = trainer.build_parser().resolve([*DATA, "--lr", "0.005", "--aug_step", "1", *flags.split()])
        gpu_ids = {"gpu": [0], "two replicas": [0, 0]}.get(path)
        self.hardware = Hardware(torch.device("cuda", 0), gpu_ids) if gpu_ids else CPU
        self.model = starting_model(golden, sparse=path != "dense").to(self.hardware.device)
        self.optimizer = trainer.build_optimizer(self.model, self.args)
        self.data = ratings.load(self.args)

    def step(self, rows):
        batch = self.data.train.take(rows)
        output, figures = trainer.train_step(self.model, self.optimizer, batch, self.args, self.hardware)
        return figures["train_loss"].item(), output

    def three_batches(self):
        losses = []
        for rows in np.arange(12).reshape(3, 4):
            loss, output = self.step(rows)
            trainer.refeed(self.model, self.optimizer, output, self.args, self.hardware)
            losses.append(loss)
        return losses


def test_ids_are_numbered_as_upstream(golden):
    data = Learner(golden).data
    assert (data.users, data.items) == ([*map(str, golden["user_ids"])], [*map(str, golden["item_ids"])])
    assert_close(data.train.sparse().to_dense()[:12], golden["batches"].reshape(12, 12))


@pytest.mark.parametrize("activation", trainer.ACTIVATIONS)
@pytest.mark.parametrize("skip", [False, True])
def test_activations(golden, activation, skip):
    model = starting_model(golden, activation, skip_last_layer_nl=skip)
    x = torch.tensor(golden["batches"][0])
    for training in (True, False):
        assert_close(model.train(training)(x), golden[f"act{'_skip_last' * skip}/{activation}"])


def test_loss_and_gradients(golden):
    learner = Learner(golden)
    loss, output = learner.step(np.arange(4))
    assert_close(loss, golden["loss"])
    assert_close(output, golden["output"])
    for name, parameter in learner.model.named_parameters():
        assert_close(parameter.grad, golden[f"grad/{name}"])


@pytest.mark.parametrize(
    "path", ["sparse", "dense", *(pytest.param(p, marks=NEEDS_GPU) for p in ("gpu", "two replicas"))]
)
def test_training_with_refeeding(golden, path):
    learner = Learner(golden, path=path)
    losses = learner.three_batches()
    assert_close(np.sqrt(losses), golden["step_rmse"])
    for name, weight in learner.model.state_dict().items():
        assert_close(weight, golden[f"after3/{name}"])
    encoders = learner.data.encoders("user")
    recommender = ratings.Recommender(learner.model, learner.args, learner.data.train, encoders)
    assert_close(ratings.evaluate(recommender, learner.data.valid)[0]["rmse"], golden["eval_rmse"])


def test_the_row_of_an_epoch(golden, tmp_path, monkeypatch):
    torch.save(starting_model(golden).state_dict(), tmp_path / "model")
    order = type("InOrder", (), {"per_epoch": 3, "__call__": lambda _, step: 4 * step + np.arange(4)})
    monkeypatch.setattr(trainer, "Shuffled", lambda *_: order())
    flags = f"--logdir {tmp_path} --hidden_layers 8,6,5 --lr 0.005 --aug_step 1 --num_epochs 1 --onnx no"
    assert main([*DATA, *flags.split(), "--constrained", str("init/decode_w.0" not in golden)]) == 0
    (row,) = table(tmp_path / "metrics.csv")
    assert list(row) == ["step", "epoch", "lr", "train_rmse", "valid_rmse", "seconds"]
    assert_close(float(row["train_rmse"]), golden["epoch_rmse"])
    assert_close(float(row["valid_rmse"]), golden["eval_rmse"])


@pytest.mark.parametrize("name", ["wd", "adam", "adagrad", "rmsprop"])
def test_other_optimizers(golden, name):
    learner = Learner(golden, "--weight_decay 0.01" if name == "wd" else f"--optimizer {name}")
    learner.three_batches()
    weights = torch.cat([weight.flatten() for _, weight in sorted(learner.model.state_dict().items())])
    assert_close(weights, golden[f"after3_{name}_flat"])


@pytest.mark.parametrize("prefix", ["", "module."])
def test_upstreams_checkpoint_gives_upstreams_predictions(tmp_path, monkeypatch, capsys, prefix):
    monkeypatch.chdir(tmp_path)
    weights = torch.load(GOLDEN / "model.last", weights_only=True)
    torch.save({prefix + name: w for name, w in weights.items()}, "saved", _use_new_zipfile_serialization=not prefix)
    assert main([*DATA, "--hidden_layers", "8,6,5", "--save_path", "saved"]) == 0
    ours, theirs = np.loadtxt("out.txt", delimiter="\t"), np.loadtxt(GOLDEN / "predictions.txt")
    assert (ours[:, [0, 1, 3]] == theirs[:, [0, 1, 3]]).all()
    assert_close(ours[:, 2], theirs[:, 2])
    for flags, expected in (([], "RMSE: 2.59884"), (["--round"], "RMSE: 2.764168")):
        assert main(["--path_to_predictions", "out.txt", *flags]) == 0
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*DATA, "--save_path", "absent.pt"], "no such checkpoint"),
        ([*DATA, "--save_path", GOLDEN / "model.last", "--hidden_layers", "8,6"], "the model's is [8, 6, 5]"),
        (["--predict", GOLDEN / "eval", "--checkpoint", GOLDEN / "model.last"], "holds no ids"),
        ([*DATA, "--path_to_train_data", GOLDEN / "eval", "--save_path", GOLDEN / "model.last"], "Give their data"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(capsys, flags, message):
    assert main([*map(str, flags)]) == 2
    assert message in capsys.readouterr().err


def test_a_file_called_model_is_the_starting_point(tmp_path):
    shutil.copy(GOLDEN / "model.last", tmp_path / "model")
    flags = f"--logdir {tmp_path} --hidden_layers 8,6,5 --lr 0 --num_epochs 5 --onnx no"
    assert main([*DATA, *flags.split()]) == 0
    assert sorted(path.name for path in tmp_path.glob("model.*")) == [
        *(f"model.epoch_{e}" for e in (0, 3, 4)),
        "model.last",
    ]
    ours, theirs = (torch.load(tmp_path / name, weights_only=True) for name in ("model.last", "model"))
    assert list(ours) == list(theirs) and all(ours[k].equal(theirs[k]) and ours[k].is_contiguous() for k in theirs)
