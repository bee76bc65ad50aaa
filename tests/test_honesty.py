"""Scores are those of the served model on rows that it has not learnt, and nothing is guessed in silence."""

from pathlib import Path

import numpy as np
import pytest

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_gp
import train_graph
import train_textnas
from common.errors import InputError
from common.scores import auc
from tests.helpers import column, load, quick, runner, said, table, write
from tests.trainers import click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)
texts = quick(train_textnas)
molecules = quick(train_graph)


def unpredictable_clicks(count):
    """Each row has a user of its own and a random label, so only a model that has learnt the row can know it."""
    labels = np.random.default_rng(0).integers(0, 2, count)
    return ["label,user,site", *(f"{label},u{n},s{n % 3}" for n, label in enumerate(labels))]


@pytest.mark.parametrize("script", [train_ads_mlp, train_autofis])
@pytest.mark.parametrize("change", ["appended", "moved on", "shuffled"])
def test_a_warm_start_gets_no_credit_for_clicks_that_it_has_learnt(script, change):
    header, *rows = unpredictable_clicks(9400)  # so that some hundred rows are new, and chance stays below the limit
    flags = "--categorical user --l2 0 --blend false --valid_fraction 0.3 --catch_up 5"
    flags += " --epochs 3" if script is train_autofis else " --maxEpoch 2 --epochSize 18000"
    runner(script)(f"--train_data {write('a.csv', [header, *rows[:9000]])} {flags}")
    later = {"appended": rows, "moved on": rows[400:], "shuffled": np.random.default_rng(0).permutation(rows)}[change]
    summary = runner(script)(
        f"--train_data {write('a.csv', [header, *later])} {flags} --restart --init_from out/best.pt"
    )
    assert summary["valid"]["auc"] < 0.62
    assert float(table("out/metrics.csv")[-1]["valid_auc"]) < 0.62


def test_new_clicks_that_equal_old_ones_still_count_as_new(capsys):
    def day(seed):
        return ["label,site", *(f"{n % 2},s{n // 2}" for n in np.random.default_rng(seed).integers(0, 8, 1000))]

    mlp(f"--train_data {write('a.csv', day(0))}")
    mlp(f"--train_data {write('a.csv', day(1))} --restart --init_from out/best.pt")
    assert "of 100 rows to hold out, 100 are new" in said(capsys)


@pytest.mark.parametrize(
    "run, rows",
    [(ratings, rating_rows), (mlp, click_rows), (texts, sentence_rows), (molecules, molecule_rows)],
    ids=["ratings", "clicks", "texts", "molecules"],
)
def test_a_warm_start_validates_on_new_rows_only_and_resumes_alike(run, rows, capsys):
    header, *lines = rows(0)
    run(f"--train_data {write('a.csv', [header, *lines[:100]])} --valid_fraction 0")
    Path("out/best.pt").rename("start.pt")
    warm = "--train_data a.csv --valid_fraction 0.3 --split_seed 1 --init_from start.pt"
    assert run(f"{warm} --restart")["valid"] == {}
    assert "the model is unchecked" in said(capsys)

    run(f"--train_data {write('b.csv', [header, *lines[100:130]])} --init_from start.pt --restart --valid_fraction 0")
    assert run(f"{warm.replace('start.pt', 'out/best.pt')} --restart")["valid"] == {}  # nor after a run in between

    write("a.csv", [header, *lines])
    unbroken = run(f"{warm} --restart")["valid"]
    run(f"{warm} --restart --stop_after_steps 1", 75)
    Path("start.pt").unlink()
    assert run(warm.removesuffix("--init_from start.pt"))["valid"] == unbroken != {}


@pytest.mark.parametrize("run", [mlp, autofis])
def test_click_runs_report_the_served_models_validation_scores(run):
    summary = run(f"--train_data {write('a.csv', click_rows(0))} --valid_fraction 0.4 --predict a.csv")
    is_kept = load()["encoders"]["kept back"].numpy()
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


def test_grades_may_be_classes_or_numbers(capsys):
    rows = [f"{row.split(',')[1]},{n % 5}" for n, row in enumerate(molecule_rows(0)[1:])]
    data = f"--train_data {write('a.csv', ['smiles,grade', *rows])}"
    molecules(data, 2)
    assert "whole numbers 0 to 4, which could be classes. Set --task" in said(capsys)
    assert "accuracy" in molecules(f"{data} --task classification")["valid"]
    assert "rmse" in molecules(f"{data} --task regression --restart")["valid"]
    assert "rmse" in molecules(f"{data} --restart --init_from out/best.pt")["valid"]
    write("a.csv", ["smiles,grade", *(f"{row[:-1]}{n % 2}" for n, row in enumerate(rows))])
    assert "accuracy" in molecules(f"{data} --restart --init_from out/best.pt")["valid"]


def test_a_typed_patience_keeps_the_best_weights(capsys):
    data = f"--train_data {write('a.csv', molecule_rows(0))} --max_epoch 40 --lr 0.05 --patience 2"
    summary = molecules(data)
    assert summary["best_step"] == summary["steps"] - 2 * 5  # steps in an epoch
    molecules(f"{data} --keep last --restart", 2)
    assert "contradicts --keep last" in said(capsys)


STEREO = {
    "centre": ("{}C[C@H](N)C(=O)O", "{}C[C@@H](N)C(=O)O", "OC(=O)[C@@H](N)C{}"),
    "double bond": ("{}C/C=C/F", "{}C/C=C\\F", "F/C=C/C{}"),
    "ring": ("{}C[C@H]1CC[C@H](O)CC1", "{}C[C@H]1CC[C@@H](O)CC1", "O[C@H]1CC[C@H](C{})CC1"),
}


@pytest.mark.parametrize("kind", STEREO)
def test_stereoisomers_are_told_apart_however_they_are_written(kind):
    one, other, _ = STEREO[kind]
    chains = ["C" * size + middle for size in range(1, 7) for middle in ("", "O", "N", "S")]
    rows = [f"{form.format(chain)},{y}" for chain in chains for form, y in ((one, 0.5), (other, 1.5))]
    molecules(f"--train_data {write('a.csv', ['smiles,y', *rows])} --task regression --max_epoch 60 --blend false")
    molecules(f"--predict {write('new.csv', ['smiles', *(form.format('C' * 7) for form in STEREO[kind])])}")
    first, second, first_again = column()
    assert first == pytest.approx(first_again, abs=1e-5)
    assert second - first > 0.5


def test_the_gp_learns_from_a_text_column_of_many_values():
    random = np.random.default_rng(0)
    towns = random.integers(0, 15, 130)
    rows = {"name": [f"house {n}" for n in range(130)], "town": [f"t{n}" for n in towns], "price": towns % 4 + 0.5}
    model = train_gp.load().fit({name: cells[:100] for name, cells in rows.items()})
    assert model.predict(rows)["prediction"][100:] == pytest.approx(rows["price"][100:], abs=0.1)
    with pytest.raises(InputError, match=r"town gives 250, one for each of its values.*--ignore"):
        train_gp.load().fit({"town": [f"t{n // 2}" for n in range(500)], "price": range(500)})


def series(kind, seed):
    steps = np.random.default_rng(seed).normal(size=120)
    months = np.arange(120)
    if kind == "walk":
        return steps.cumsum()
    if kind == "growth":
        return (steps + 1).cumsum()
    return 5 * np.sin(2 * np.pi * months / 12) + (0.3 * steps).cumsum() + months**2 / 500


@pytest.mark.parametrize("kind", ["walk", "growth", "seasons"])
def test_forecasts_have_honest_intervals_and_do_not_lose_to_repeating(kind):
    months = np.arange(120.0)[:, None]
    covered, errors, repeating = [], [], []
    for seed in range(6):
        y = series(kind, seed)
        answer = train_gp.load().fit(months[:96], y[:96]).predict(months[96:])
        errors += list(y[96:] - answer["prediction"])
        covered += list(abs(y[96:] - answer["prediction"]) <= 1.96 * answer["std"])
        repeating += list(y[96:] - np.resize(y[84:96] if kind == "seasons" else y[95], 24))
    assert np.mean(covered) >= 0.88
    assert np.linalg.norm(errors) < (1.15 if kind == "walk" else 0.6) * np.linalg.norm(repeating)


def test_labels_that_differ_only_in_their_spelling_are_one_class():
    header, *rows = sentence_rows(0)
    respelled = [row.replace(",ja", ",Ja").replace(",nein", ",nein.") for row in rows[:20]]
    texts(f"--train_data {write('a.csv', [header, *respelled, *rows[20:]])}")
    assert load()["encoders"]["classes"] == ["ja", "nein", "也许"]


def test_a_series_on_two_days_of_the_week_with_another_input_is_forecast():
    days = np.cumsum([3, 4] * 40)
    rows = {"day": days, "offer": np.arange(80) % 3 == 0, "sales": series("growth", 0)[:80]}
    answer = train_gp.load().fit({name: cells[:64] for name, cells in rows.items()}).predict(rows)
    assert (abs(answer["prediction"] - rows["sales"]) < 1.96 * answer["std"])[64:].mean() > 0.85


@pytest.mark.parametrize(
    "flags, status", [("--predict nope.csv", 2), ("--predict a.csv --predictions_path a.csv/p", 5)]
)
def test_a_prediction_that_must_fail_is_refused_before_training(flags, status):
    mlp(f"--train_data {write('a.csv', click_rows(0))} {flags}", status)
    assert not Path("out").exists()
