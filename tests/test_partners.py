"""The shallow partners of the rating and click trainers, and their blends with the networks."""

import numpy as np
import pytest
import torch

import train_ads_mlp
import train_autoencoder
import train_autofis
from common.blend import choose_share
from common.clicks import partner
from common.ratings.matrix import Ratings
from common.ratings.partner import Ease
from common.scores import auc
from tests.helpers import column, load, quick, runner, said, table, write
from tests.trainers import click_rows, rating_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)


@pytest.mark.parametrize(("rows", "expected"), [(4, 0.5), (40_000, 1.0)])
def test_the_share_leans_to_a_half_on_few_rows(rows, expected):
    network_errors = np.resize([1, -1], rows)  # the partner has none of its own
    noise = np.resize([3, 3, -3, -3], rows)
    assert choose_share(lambda share: ((1 - share) * network_errors + noise) ** 2) == expected


@pytest.mark.parametrize("shape", [(20, 30), (30, 20)])
def test_ease_has_the_papers_solution_by_either_side(shape):
    rows, columns = np.nonzero(np.random.default_rng(0).random(shape) < 0.3)
    known = Ratings.build(rows, columns, np.ones(len(rows), np.float32), shape)
    ease = Ease(known, implicit=True)
    ease.solve(10)
    x = ease.x.sparse().to_dense().double()
    inverse = torch.linalg.inv(x.T @ x + ease.stored["penalty"] * torch.eye(shape[1]))
    weights = (-inverse / inverse.diagonal()).fill_diagonal_(0)
    torch.testing.assert_close(ease._reconstruct(ease.x).double(), x @ weights, atol=2e-3, rtol=0)  # it is in float16


def crossed_rows(seed, count=3000):
    """The label depends on a and b together, and on neither alone."""
    random = np.random.default_rng(seed)
    cells = random.integers(0, 4, (count, 4))
    labels = ((cells[:, 0] + cells[:, 1]) % 2 == 0) ^ (random.random(count) < 0.1)
    return ["label,a,b,c,d", *(f"{y:d},a{a},b{b},c{c},d{d}" for y, (a, b, c, d) in zip(labels, cells, strict=True))]


@pytest.mark.parametrize("run", [mlp, autofis])
def test_the_click_partner_finds_a_cross_and_is_part_of_the_stored_model(run, capsys):
    summary = run(f"--train_data {write('a.csv', crossed_rows(0))} --test_data {write('b.csv', crossed_rows(1))}")
    assert summary["partner"]["test"]["auc"] > 0.88
    assert "test, the network alone" in said(capsys)
    run("--predict b.csv")
    labels = np.array(column("label", "b.csv"))
    assert auc(np.array(column()), labels, 1 - labels) == pytest.approx(summary["test"]["auc"], abs=1e-4)
    fields = table("out/fields.csv")
    assert {row["field"] for row in fields[:2]} == {"a", "b"}
    assert float(fields[2]["share"]) < 0.02


def test_autofis_keeps_the_pair_that_matters_under_any_seed():
    for seed in range(2):
        runner(train_autofis)(f"--train_data {write('a.csv', crossed_rows(0))} --epochs 3 --seed {seed} --restart")
        best = table("out/pairs.csv")[0]
        assert (best["field_1"], best["field_2"], best["kept"]) == ("a", "b", "1")


@pytest.mark.parametrize(("run", "rows"), [(mlp, click_rows), (ratings, rating_rows)], ids=["clicks", "ratings"])
def test_without_the_blend_the_network_stands_alone(run, rows):
    data = f"--train_data {write('a.csv', rows(0))} --test_data {write('b.csv', rows(1))}"
    network = run(data)["network"]["test"]
    metric = "auc" if run is mlp else "rmse"
    assert run(f"{data} --blend false --restart")["test"][metric] == network[metric]
    assert "partner" not in load()


def test_a_partner_that_would_not_fit_is_left_out(monkeypatch, capsys):
    monkeypatch.setattr(partner, "MAX_CELLS", 10)
    assert "partner" not in mlp(f"--train_data {write('a.csv', click_rows(0))}")
    assert "the partner is left out" in said(capsys)


@pytest.mark.parametrize("run", [mlp, autofis])
def test_a_drift_gets_a_warning_and_the_model_learns_the_latest_rows(run, capsys):
    early = [f"{n % 10 == 0:d},old,s{n % 7}" for n in range(1800)]
    data = f"--train_data {write('a.csv', ['label,ad,site', *early, *(f'1,new,s{n % 7}' for n in range(200))])}"
    asked = f"--predict {write('new.csv', ['ad,site', 'new,s1'])} --blend false"
    run(f"{data} {asked}")
    assert "the click rate drifts, from 10.0% in the earlier rows to 100.0%" in said(capsys)
    assert column()[0] > 0.5
    run(f"{data} {asked} --catch_up 0 --restart")
    assert column()[0] < 0.5


def test_a_common_number_leaves_the_others_their_buckets_and_ids_are_categories():
    random = np.random.default_rng(0)
    days = np.where(random.random(8000) < 0.9, -1, random.integers(1, 400, 8000))
    resources = random.choice(10**5, 3000)[(3000 * random.random(8000) ** 2).astype(int)]
    seconds = random.lognormal(5, 1, 8000).astype(int)
    rows = [f"{n % 2},{days[n]},{resources[n]},{seconds[n]}" for n in range(8000)]
    mlp(f"--train_data {write('a.csv', ['label,days,resource,seconds', *rows])}")
    encoder = load()["encoders"]
    assert (encoder["schema"]["numeric"], encoder["schema"]["categorical"]) == ([1, 3], [2])
    assert encoder["edges"][0] == pytest.approx([-1, 400 / 3, 800 / 3], abs=10)  # the other three buckets are thirds


def plays(name):
    random = np.random.default_rng(0)
    pairs = [row.rpartition(",")[0] for row in rating_rows(0)[1:]]
    return write("a.csv", [f"user,item,{name}", *(f"{pair},{1 + int(random.lognormal(3, 1.5))}" for pair in pairs)])


def test_counts_are_confidence_unless_they_are_called_ratings(capsys):
    assert "ndcg" in ratings(f"--train_data {plays('weight')} --recommend 3")["partner"]["valid"]
    assert "counts as confidence" in said(capsys)
    assert load()["encoders"]["known"][2].mean() == pytest.approx(1)
    assert "rmse" in ratings("--train_data a.csv --counts false --restart")["valid"]
    assert "rmse" in ratings("--train_data a.csv --init_from out/best.pt --restart")["valid"]
    assert "rmse" in ratings(f"--train_data {plays('rating')} --restart")["valid"]


def test_the_stored_blend_predicts_the_summarys_ratings():
    header, *rows = rating_rows(0)
    test = write("b.csv", [header, *rows[:60]])
    summary = ratings(f"--train_data {write('a.csv', [header, *rows[60:]])} --test_data {test}")
    assert summary["partner_share"] > 0
    ratings("--predict b.csv")
    errors = np.array(column()) - column("rating", test)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(summary["test"]["rmse"], abs=1e-5)


def test_a_resumed_run_keeps_the_flags_that_are_not_typed():
    data = f"--train_data {write('a.csv', click_rows(0))}"
    mlp(f"{data} --l2 3 --blend false --stop_after_steps 1", 75)
    assert "partner" not in mlp(data)
    assert load()["settings"]["l2"] == 3
