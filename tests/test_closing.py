"""The end of a run: its scores are those of the model that is served."""

from pathlib import Path

import numpy as np
import pytest

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_graph
from common.scores import auc
from tests.helpers import column, load, quick, said, write
from tests.trainers import click_rows, molecule_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)
molecules = quick(train_graph)


@pytest.mark.parametrize("run", [mlp, autofis])
def test_click_runs_report_the_served_models_validation_scores(run):
    summary = run(f"--train_data {write('a.csv', click_rows(0))} --valid_fraction 0.4 --predict a.csv")
    is_kept = load()["encoders"]["is_kept_back"].numpy()
    labels = np.array(column("click", "a.csv"))[-160:][is_kept]
    assert 30 < len(labels) < 70
    assert auc(np.array(column())[-160:][is_kept], labels, 1 - labels) == pytest.approx(summary["valid"]["auc"])


def test_the_sparse_export_answers_as_predict_does():
    mlp(f"--train_data {write('a.csv', click_rows(0))} --prune_to 0.3 --predict a.csv")
    served = column()
    mlp("--predict a.csv --checkpoint out/sparse.pt")
    assert column() == pytest.approx(served, abs=1e-6)


def test_the_closing_lines_say_when_the_network_has_no_share(capsys):
    pairs = [f"u{user},i{item}" for user in range(100) for item in range(user % 10, 200, 10)]
    noise = [f"u{user},i{item}" for user, item in np.random.default_rng(0).integers(0, [100, 200], (300, 2))]
    summary = ratings(f"--train_data {write('a.csv', ['user,item', *pairs, *noise])} --lr 1e-9 --valid_fraction 0.3")
    assert summary["partner_share"] == 1
    out = said(capsys)
    assert "an edit to it has no effect on the predictions" in out
    assert "of which the partner is 100%: recall=" in out


def test_an_unfinished_run_loads_with_a_warning():
    mlp(f"--train_data {write('a.csv', click_rows(0))} --stop_after_steps 2", 75)
    with pytest.warns(UserWarning, match="has not finished"):
        train_ads_mlp.load("out")


def test_a_typed_patience_keeps_the_best_weights(capsys):
    data = f"--train_data {write('a.csv', molecule_rows(0))} --max_epoch 40 --lr 0.05 --patience 2"
    summary = molecules(data)
    assert summary["best_step"] == summary["steps"] - 2 * 5  # steps in an epoch
    molecules(f"{data} --keep last --restart", 2)
    assert "contradicts --keep last" in said(capsys)


@pytest.mark.parametrize(
    "flags, status", [("--predict nope.csv", 2), ("--predict a.csv --predictions_path a.csv/p", 5)]
)
def test_a_prediction_that_must_fail_is_refused_before_training(flags, status):
    mlp(f"--train_data {write('a.csv', click_rows(0))} {flags}", status)
    assert not Path("out").exists()
