"""What a run gets from --init_from, and what it must not get credit for."""

from pathlib import Path

import numpy as np
import pytest

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_graph
import train_textnas
from tests.helpers import column, load, quick, runner, said, table, write
from tests.trainers import click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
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


def day_of_users(day, users=30):
    """Each day has other users, of whom the odd ones click."""
    return ["label,user,site", *(f"{n % 2},d{day}u{n % users},s{n % 7}" for n in range(600))]


@pytest.mark.parametrize("script", [train_ads_mlp, train_autofis])
@pytest.mark.parametrize("flags", ["", "--stack"])
def test_nightly_click_runs_know_the_users_of_earlier_days(script, flags):
    run = quick(script)
    run(f"--train_data {write('a.csv', day_of_users(0))} {flags}")
    for day in (1, 2):
        run(f"--train_data {write('a.csv', day_of_users(day))} --restart --init_from out/best.pt")
    run(f"--predict {write('b.csv', day_of_users(0))}")
    chances = np.array(column())
    assert chances[1::2].min() > chances[::2].max() + 0.2


@pytest.mark.parametrize("script", [train_ads_mlp, train_autofis])
def test_a_click_network_alone_learns_from_four_nights_what_it_does_from_their_rows_together(script):
    random = np.random.default_rng(0)
    effects = random.normal(0, 1.5, 400)
    users = random.integers(400, size=6000)
    clicks = random.logistic(size=6000) < effects[users]
    rows = [f"{int(click)},u{user},s{n % 31}" for n, (click, user) in enumerate(zip(clicks, users, strict=True))]
    header = "label,user,site"
    run = runner(script)
    brief = "--batchSize 200" if script is train_ads_mlp else "--train_batch_size 200"
    flags = f"--blend false --restart {brief} --test_data {write('test.csv', [header, *rows[4000:]])}"
    cold = run(f"--train_data {write('a.csv', [header, *rows[:4000]])} {flags}")
    for first in range(0, 4000, 1000):
        start = "--init_from out/best.pt" if first else ""
        night = run(f"--train_data {write('a.csv', [header, *rows[first : first + 1000]])} {flags} {start}")
    assert night["test"]["auc"] > cold["test"]["auc"] - 0.02


@pytest.mark.parametrize("added", [0, 5])
def test_nights_on_a_file_that_hardly_grows_do_not_learn_its_rows_again(added):
    rows = click_rows(0)
    mlp(f"--train_data {write('a.csv', rows)}")
    for night in range(1, 3):
        rows = rows + click_rows(night)[1 : 1 + added]
        mlp(f"--train_data {write('a.csv', rows)} --restart --init_from out/best.pt")
    partner = load()["partner"]
    assert partner["counts"].sum() == (len(rows) - 1) * len(partner["groups"])


def test_a_few_rows_without_a_click_do_not_decide_the_click_rate():
    mlp(f"--train_data {write('a.csv', day_of_users(0))}")
    header, *rows = day_of_users(1)
    mlp(f"--train_data {write('b.csv', [header, *rows[:10:2]])} --restart --init_from out/best.pt")
    mlp("--predict a.csv")
    assert np.mean(column()) == pytest.approx(0.5, abs=0.15)


def test_a_night_trains_only_on_the_rows_that_are_new(capsys):
    mlp(f"--train_data {write('a.csv', click_rows(0))}")
    mlp(f"--train_data {write('a.csv', click_rows(0) + click_rows(1)[1:201])} --restart --init_from out/best.pt")
    assert "rows: train=180 valid=20" in said(capsys)


def test_a_nightly_autoencoder_does_not_recommend_what_users_had_yesterday():
    header, *lines = rating_rows(0)
    ratings(f"--train_data {write('a.csv', [header, *lines[::2]])}")
    ratings(f"--train_data {write('b.csv', [header, *lines[1::2]])} --restart --init_from out/best.pt --recommend 5")
    had = {(row["user"], row["item"]) for name in ("a.csv", "b.csv") for row in table(name)}
    assert had.isdisjoint((row["user"], row["item"]) for row in table("out/recommendations.csv"))
    assert len(load()["encoders"]["known"][2]) == len(had)


@pytest.mark.parametrize(
    "script, rows, flags",
    [
        (train_autoencoder, rating_rows, "--hidden_layers 8"),
        (train_textnas, sentence_rows, "--child_out_filters 8 --batch_size 16 --patience 0"),
        (train_graph, molecule_rows, "--num_layer 1"),
    ],
    ids=["ratings", "texts", "molecules"],
)
def test_a_night_takes_as_many_epochs_as_its_new_rows_need(script, rows, flags):
    header, *lines = rows(0)[:41]
    run = runner(script)
    flags += " --valid_fraction 0 --blend false"
    cold = run(f"--train_data {write('a.csv', [header, *lines[: len(lines) * 9 // 10]])} {flags}")
    night = run(f"--train_data {write('a.csv', [header, *lines])} {flags} --restart --init_from out/best.pt")
    assert night["steps"] < cold["steps"] / 4


def test_nightly_text_runs_keep_the_words_and_classes_of_earlier_days():
    def day(*pairs):
        return ["text,label", *(f"{word} number{n},{label}" for n in range(40) for word, label in pairs)]

    texts(f"--train_data {write('a.csv', day(('apple', 'fruit'), ('spade', 'tool'), ('robin', 'bird')))}")
    texts(
        f"--train_data {write('a.csv', day(('cherry', 'fruit'), ('wrench', 'tool')))} --restart --init_from out/best.pt"
    )
    found = train_textnas.load("out").predict(["apple", "spade", "robin", "cherry", "wrench"])["prediction"]
    assert list(found) == ["fruit", "tool", "bird", "fruit", "tool"]


def test_a_nightly_molecule_run_keeps_the_molecules_of_earlier_days():
    def day(end, shift):
        return ["smiles,y", *(f"{'C' * n}{end},{shift + n / 20}" for n in range(1, 30))]

    molecules(f"--train_data {write('a.csv', day('O', 10) + day('N', 0)[1:])}")
    molecules(
        f"--train_data {write('a.csv', day('Cl', 3) + day('Br', 5)[1:])} --restart --init_from out/best.pt --lr 1e-9"
    )
    answer = train_graph.load("out").predict(["CCCCCO", "CCCCCN", "CCCCCCl"])
    assert answer["prediction"] == pytest.approx([10.25, 0.25, 3.25], abs=1)
    assert min(answer["similarity"]) == 1
