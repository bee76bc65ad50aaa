"""The end of a run: its scores are those of the model that is served."""

from pathlib import Path

import numpy as np
import pytest

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_graph
from common.scores import auc, report_scores, with_errors
from tests.helpers import column, load, quick, said, table, write
from tests.trainers import click_rows, molecule_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)
molecules = quick(train_graph)


@pytest.mark.parametrize("run", [mlp, autofis])
def test_click_runs_are_scored_on_all_held_out_rows_before_they_learn_them(run):
    data = f"--train_data {write('a.csv', click_rows(0))} --valid_fraction 0.4 --predict a.csv --min_count 400"
    summary = run(data)
    labels = np.array(column("click", "a.csv"))[-160:]
    assert summary["valid"]["rows"] == 160
    run(f"{data} --catch_up 0 --restart")
    assert auc(np.array(column())[-160:], labels, 1 - labels) == pytest.approx(summary["valid"]["auc"])


def test_a_standard_error_is_that_of_the_textbook():
    values = np.random.default_rng(0).normal(0, 3, 40_000)
    found = with_errors(lambda rows: {"mean": values[rows].mean()}, len(values))
    assert found == {"mean": values.mean(), "mean_se": pytest.approx(3 / 200, rel=0.3), "rows": 40_000}


@pytest.mark.parametrize(("error", "warns"), [(0.2, False), (0.05, True)])
def test_the_baseline_gets_a_warning_only_beyond_the_error(capsys, error, warns):
    summary = {"valid": {"auc": 0.4, "auc_se": error}, "baseline_valid": {"auc": 0.5}, "test": {}, "baseline": {}}
    report_scores(summary, "auc", True, "constant")
    assert ("no better than the baseline" in said(capsys)) == warns


def test_a_column_that_the_file_is_sorted_by_keeps_its_rank():
    random = np.random.default_rng(0)
    rows = [(n // 400, random.integers(2)) for n in range(2000)]
    lines = [f"{random.random() < 0.1 + 0.7 * (a % 2) + 0.1 * b:d},a{a},b{b}" for a, b in rows]
    mlp(f"--train_data {write('a.csv', ['label,a,b', *lines])}")
    assert table("out/fields.csv")[0]["field"] == "a"


def test_with_a_time_column_each_users_latest_ratings_are_held_out():
    random = np.random.default_rng(0)
    lines = [
        f"u{u},i{i},{5 if t >= 18 else 1},{100 * u + t}"
        for u in range(30)
        for t, i in enumerate(random.permutation(20))
    ]
    ratings(f"--train_data {write('a.csv', ['user,item,rating,time', 'u0,undated,1,', *random.permutation(lines)])}")
    assert load()["encoders"]["validated"][2].tolist() == [5] * 60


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
    assert "the partner alone (100% of that)" in out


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
