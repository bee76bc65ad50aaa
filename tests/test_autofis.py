"""AutoFIS: upstream's numbers, config and files, and the search."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_autofis as trainer
from common.clicks.data import DEMO_PAIRS
from common.scores import auc
from tests.helpers import DEVICES, GOLDEN, column, load, runner, same_weights, table, write
from tests.trainers import click_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
CONFIG = f"-m {GOLDEN}/autofis/config.yaml"
SMALL = "--train_data log.csv --epochs 2 --threshold 0.6"


def assert_close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach().cpu(), expected, rtol=1e-4, atol=1e-4)


def named(golden, prefix):
    """Paddle's linear layers are the transpose of torch's."""
    arrays = {key.removeprefix(prefix): torch.tensor(golden[key]) for key in golden if key.startswith(prefix)}
    return {name: a.T if name.startswith("linear") and a.dim() == 2 else a for name, a in arrays.items()}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("stage", [0, 1])
def test_one_pass_equals_upstreams(stage, where):
    golden = np.load(GOLDEN / f"autofis/stage{stage}.npz")
    model = trainer.AutoFIS(5, 40, 4, 8, 2, comb_mask=golden["comb_mask"]).to(where)
    model.load_state_dict(named(golden, "init/"))
    ids, labels = torch.tensor(golden["x"]).to(where), torch.tensor(golden["y"]).float().flatten().to(where)
    assert_close(model.eval()(ids).sigmoid(), golden["pred_eval"].ravel())
    logits = model.train()(ids)
    (loss := F.binary_cross_entropy_with_logits(logits, labels)).backward()
    assert_close(logits.sigmoid(), golden["pred_train"].ravel())
    assert_close(loss, golden["loss"])
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad.to_dense(), named(golden, "grad/")[name])
    for name, expected in named(golden, "stats/").items():
        assert_close(model.state_dict()[name], expected)


@pytest.mark.parametrize("stage", [0, 1])
def test_an_epoch_of_the_config_equals_upstreams(stage, monkeypatch, capsys):
    golden, construct = np.load(GOLDEN / f"autofis/stage{stage}.npz"), trainer.GRDA.__init__

    def with_upstreams_noise(self, gates, *settings):
        construct(self, gates, *settings)
        self.state[gates[0]]["accumulator"] = torch.tensor(golden["run_acc0"])

    monkeypatch.setattr(trainer.GRDA, "__init__", with_upstreams_noise)
    torch.save(named(golden, "init/"), "start.pt")
    np.save("comb_mask.npy", golden["comb_mask"])
    run(f"{CONFIG} -o stage={stage} --dense_adam --shuffle false --init_from start.pt")
    lines = [line for line in capsys.readouterr().out.splitlines() if "avg_reader_cost" in line]
    steps = [dict(field.split("=") for field in line.split()) for line in lines]
    assert_close([float(step["loss"]) for step in steps], golden["run_loss"])
    assert [float(step["lr"]) for step in steps] == pytest.approx(golden["run_lr"], rel=1e-4)
    (epoch,) = table("out/metrics.csv")
    for ours, theirs in (("train_auc", "run_auc"), ("train_logloss", "run_log_loss")):
        assert float(epoch[ours]) == pytest.approx(golden[theirs], abs=2e-3)
    # A bias before a batch norm has a gradient of mere rounding errors, which Adam magnifies.
    noise = {"linear.0.bias", "linear.1.bias", "bn.0._mean", "bn.1._mean"}
    for name, expected in named(golden, "run_final/").items():
        if name not in noise:
            assert_close(load(f"stage{stage}/0/model.pt")["model"][name], expected)
    assert stage or np.load("out/comb_mask.npy").tolist() == golden["run_comb_mask"].tolist()


@pytest.mark.parametrize("prefix", ["a/", "b/"])
def test_grda_equals_upstreams(prefix):
    golden = named(np.load(GOLDEN / "autofis/grda.npz"), prefix)
    gates = torch.nn.Parameter(golden["gate0"])
    optimizer = trainer.GRDA([gates], *(float(golden[name]) for name in ("lr", "c", "mu")))
    optimizer.state[gates]["accumulator"] = golden["acc0"]
    for gates.grad, expected in zip(golden["grads"], golden["gate"], strict=True):
        optimizer.step()
        assert_close(gates, expected)
        assert torch.equal(gates == 0, expected == 0)


def test_upstreams_three_commands(capsys):
    run(f"{CONFIG} -o runner.epochs=2")
    search = Path("out/stage0/1/model.pt").read_bytes()
    assert run(f"{CONFIG} -o stage=1 runner.epochs=2")["steps"] == 40
    assert load()["model"]["mask"].numel() == np.load("out/comb_mask.npy").sum() < 10
    assert Path("out/stage0/1/model.pt").read_bytes() == search
    capsys.readouterr()
    summary = run(f"{CONFIG} --infer -o stage=1 runner.infer_end_epoch=2 runner.infer_load_path=out")
    out = capsys.readouterr().out
    assert "epoch=0 auc" in out and f"epoch=1 auc={summary['test']['auc']:.5g}" in out
    run(f"--predict {shutil.copy(GOLDEN / 'autofis/data/train_x.txt', 'new_x.txt')}")
    labels = np.loadtxt(GOLDEN / "autofis/data/train_y.txt")
    assert auc(np.array(column()), labels, 1 - labels) == pytest.approx(summary["test"]["auc"])
    run(f"{CONFIG} -o stage=1 runner.model_init_path=out/stage0/1 --restart", 2)


def test_a_new_run_can_start_after_last_epoch():
    run(f"{CONFIG} -o runner.epochs=3 -o last_epoch=0")
    assert [row["epoch"] for row in table("out/metrics.csv")] == ["1", "2"]


@pytest.mark.parametrize(
    "option, message",
    [
        ("runner.use_xpu=true", "use_xpu"),
        ("runner.epoch=2", "unknown config key"),
        ("runner.epochs=many", "whole number"),
        ("hyper_parameters.input_size=30", "train_x.txt, line 1"),
        ("hyper_parameters.num_inputs=6", "num_inputs"),
        ("stage=1", "Run stage 0"),
    ],
)
def test_bad_settings_are_named(option, message, capsys):
    run(f"{CONFIG} -o {option}", 2)
    assert message in capsys.readouterr().err


def test_x_and_y_files_must_be_equally_long(capsys):
    write("d/a_x.txt", ["1 2", "3 4", "1 4"])
    write("d/a_y.txt", ["0", "1"])
    run("--train_data_dir d", 2)
    assert "3 rows" in capsys.readouterr().err


def test_the_search_keeps_the_planted_pairs_and_closes_most_others():
    run("")
    pairs = [(row["field_1"], row["field_2"]) for row in table("out/pairs.csv") if row["kept"] == "1"]
    assert set(pairs[:3]) == set(DEMO_PAIRS) and len(pairs) <= 8 and len(table("out/pairs.csv")) == 45


@pytest.mark.parametrize("steps", [63, 64, 65])
def test_a_stop_at_the_change_of_stage_changes_nothing(steps):
    write("log.csv", click_rows(0))
    flags = f"{SMALL} --train_batch_size 23 --epochs 4 --forcecpu"  # only a CPU repeats itself bit for bit
    assert run(flags)["steps"] == 128
    expected, pairs = load()["model"], table("out/pairs.csv")
    run(f"{flags} --restart --stop_after_steps {steps}", 75)
    run(flags)
    assert same_weights(load()["model"], expected) and table("out/pairs.csv") == pairs


@pytest.mark.parametrize("dense", [False, True])
def test_only_dense_adam_moves_rows_that_are_not_in_the_batch(dense):
    write("log.csv", click_rows(0))
    flags = f"{SMALL} --train_batch_size 2 --dense_adam {dense} --l2 0 --stop_after_steps"
    tables = [run(f"{flags} {steps}", 75) and load("checkpoint.pt")["model"]["v_embeddings.weight"] for steps in (5, 1)]
    moved = (tables[0] != tables[1]).any(1).sum()
    assert moved > 6 if dense else 0 < moved <= 6  # two rows of three fields


def test_autofm_learns_with_one_bias_in_place_of_the_layers():
    write("log.csv", click_rows(0))
    assert run(f"{SMALL} --epochs 8 --depth 0")["valid"]["auc"] > 0.75
    assert [name for name in load()["model"] if name.startswith(("linear", "bias"))] == ["bias"]


def test_a_model_without_pairs_learns():
    write("log.csv", click_rows(0))
    assert run(f"{SMALL} --epochs 8 --threshold 99")["valid"]["auc"] > 0.75
    assert load()["model"]["mask"].numel() == 0


def test_paddles_sample_trains(real_data):
    assert (
        run(f"--train_data_dir {real_data}/autofis --width 16 --embedding_size 2 --train_batch_size 30")["steps"] == 4
    )


def test_a_model_without_layers_or_pairs_is_still_trained():
    write("log.csv", click_rows(0))
    summary = run("--train_data log.csv --epochs 8 --depth 0 --threshold 1000")
    assert not np.load("out/comb_mask.npy").any()
    assert summary["valid"]["auc"] > 0.7
