"""The GP on series and on categories."""

import numpy as np
import pytest

import train_gp
from common.errors import InputError

pytestmark = pytest.mark.usefixtures("in_empty_folder")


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


def test_a_series_on_two_days_of_the_week_with_another_input_is_forecast():
    days = np.cumsum([3, 4] * 40)
    rows = {"day": days, "offer": np.arange(80) % 3 == 0, "sales": series("growth", 0)[:80]}
    answer = train_gp.load().fit({name: cells[:64] for name, cells in rows.items()}).predict(rows)
    assert (abs(answer["prediction"] - rows["sales"]) < 1.96 * answer["std"])[64:].mean() > 0.85


def shops(count, days=60):
    """Each shop sells ten times as much as the one before, and is as much noisier."""
    random = np.random.default_rng(0)
    shop, day = np.indices((count, days)).reshape(2, -1)
    sales = 10.0**shop * (20 + 4 * np.sin(2 * np.pi * day / 7) + random.normal(size=len(day)))
    return {"store": shop + 1, "date": np.datetime64("2024-01-01") + day, "sales": sales}


def test_numbered_series_get_their_own_scale_and_a_new_one_gets_a_note():
    model = train_gp.load().fit(shops(3))
    with pytest.warns(match="1 rows are of a series that has no fit"):
        answer = model.predict({"store": [1, 2, 3, 4], "date": ["2024-03-01"] * 4})
    assert answer["std"][:3] == pytest.approx([1, 10, 100], rel=0.4)
    assert np.isnan(answer["prediction"][3]) and [bool(note) for note in answer["note"]] == [False] * 3 + [True]
    assert answer["store"].tolist() == ["1", "2", "3", "4"]


def test_two_columns_may_name_a_series_and_the_flag_overrules_the_guess():
    rows = shops(4, days=20)
    rows = {"town": np.where(rows["store"] > 2, "Lyon", "Graz"), "item": rows.pop("store") % 2} | rows
    new = {"town": ["GRAZ", "Lyon"], "item": [1, 0], "date": ["2024-01-08"] * 2}
    assert train_gp.load().fit(rows).predict(new)["prediction"] == pytest.approx([20, 20_000], rel=0.15)
    assert "note" not in train_gp.load().fit(rows, series="none").predict(new)


def test_the_limit_on_rows_holds_for_each_series(monkeypatch):
    monkeypatch.setattr("common.regression.reading.MAX_ROWS", 20)
    train_gp.load().fit(shops(2, days=20))
    with pytest.raises(InputError, match="more than 20 rows in one series"):
        train_gp.load().fit(shops(2, days=21))


@pytest.mark.parametrize("time", [{"day": range(24)}, {"year": [2023] * 12 + [2024] * 12, "month": [*range(12)] * 2}])
def test_series_are_found_beside_times_that_are_numbers(time):
    rows = {name: [*cells, *cells] for name, cells in time.items()} | shops(2, days=24)
    del rows["date"]
    deviations = train_gp.load().fit(rows).predict(rows)["std"]
    assert deviations[24:].mean() > 5 * deviations[:24].mean()
