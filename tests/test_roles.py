"""Which column is learnt, which says the time, and which spellings and values are alike, in every trainer."""

import re
from pathlib import Path

import numpy as np
import pytest

import prepare_graphs
import train_ads_mlp
import train_autoencoder
import train_gp
import train_graph
import train_textnas
from common import sentences
from common.errors import InputError
from common.graphs import arrays, molecules
from common.regression.reading import read_table
from common.tables.options import ReadOptions
from common.tables.table import Table
from tests.helpers import click_data, column, load, quick, said, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
texts = quick(train_textnas)
graphs = quick(train_graph)

DAYS = [str(day) for day in np.datetime64("2023-12-10") + np.arange(60)]


def lines(header, row, count=60, name="a.csv"):
    return write(name, [header, *map(row, range(count))])


def click_roles(path):
    schema = click_data(["--train_data", path, "--output_dir", "out"]).encoder["schema"]
    roles = ["label", "weight", "time", "ids", "numeric", "categorical"]
    return {schema["names"][c]: role for role in roles for c in np.atleast_1d(schema[role]) if c is not None}


@pytest.mark.parametrize(
    "header, row, label",
    [
        ("id,action,site,code", lambda n: f"{n},{n % 2},s{n % 3},{n % 17}", "action"),
        ("sex,age,exited", lambda n: f"{'MF'[n % 2]},{20 + n},{n % 3 == 0}", "exited"),
        ("class,click,site", lambda n: f"{n % 3},{n % 2},s{n % 5}", "click"),
        ("class,churn,site", lambda n: f"{n % 2},{n % 3},s{n % 5}", None),
        ("age,married,fee", lambda n: f"{20 + n % 30},{'yn'[n % 2]},{n}.5", None),
        ("member,age,status", lambda n: f"{n % 2},{20 + n % 30},{['left', 'stayed'][n % 3 > 0]}", None),
    ],
)
def test_a_click_label_goes_by_its_name_or_its_place(header, row, label):
    if label:
        assert click_roles(lines(header, row))[label] == "label"
    else:
        with pytest.raises(InputError, match="--label_column"):
            click_roles(lines(header, row))


@pytest.mark.parametrize(
    "header, row, role",
    [
        ("weight,site,click", lambda n: f"{1 + 9 * (n % 2)},s{n % 3},{n % 2}", "weight"),
        ("weight,site,click", lambda n: f"{55.5 + n},s{n % 3},{n % 2}", "numeric"),
        ("weight,length,click", lambda n: f"{0.5 + n},{n % 7}.5,{n % 2}", "numeric"),
        ("id,site,click", lambda n: f"{n % 3},s{n % 5},{n % 2}", "categorical"),
        ("served,site,click", lambda n: f"{DAYS[-n - 1]},s{n % 5},{n % 2}", "time"),
        ("born,site,click", lambda n: f"{DAYS[n * 7 % 10]},s{n % 5},{n % 2}", "categorical"),
    ],
)
def test_the_values_have_a_say_in_a_click_columns_role(header, row, role):
    assert click_roles(lines(header, row))[header.partition(",")[0]] == role


def test_click_categories_are_joined_across_spellings_but_ids_are_not():
    towns = ["Lyon", "LYON", "Li\u00e8ge", "Lie\u0300ge", "St. Malo", "st. malo"]
    codes = ["ab", "AB"]
    mlp(f"--train_data {lines('town,user_id,click', lambda n: f'{towns[n % 6]},{codes[n % 2]},{n % 5 > 1}')}")
    assert load()["encoders"]["values"] == [towns[::2], codes]
    mlp(f"--predict {write('b.csv', ['town,user_id', 'Lyon,ab', 'lyon,ab', 'Graz,ab'])}")
    assert column()[0] == column()[1] != column()[2]


def test_a_molecules_classes_are_joined_across_spellings():
    labels = ["Active", "inactive", "ACTIVE", "Inactive"]
    graphs(f"--train_data {lines('smiles,result', lambda n: 'C' * (n + 1) + ',' + labels[n % 4], 20)}")
    assert load()["encoders"]["classes"] == [labels[:2]]


@pytest.mark.parametrize(
    "run, header, row, message",
    [
        (texts, "text,topic,sentiment", lambda n: f"a fine film {n},t{n % 3},s{n % 2}", "which column is the label"),
        (texts, "text,source,score", lambda n: f"a fine film {n},s{n % 2},{n}.5", "which column is the label"),
        (graphs, "smiles,mass,result", lambda n: f"{'C' * (n + 1)},{n}.5,r{n % 3}", "several possible targets"),
        (ratings, "user,item,genre,price", lambda n: f"u{n % 7},i{n % 9},g{n % 3},{n}.5", "which column is the rating"),
        (ratings, "user,item,vote", lambda n: f"u{n % 7},i{n % 9},{['like', 'meh'][n % 2]}", "'meh' is neither"),
    ],
)
def test_no_column_is_learnt_merely_because_another_does_not_fit(run, header, row, message, capsys):
    run(f"--train_data {lines(header, row)}", 2)
    assert message in said(capsys)


@pytest.mark.parametrize(
    "run, header, row",
    [
        (texts, "text,kind,label", lambda n: f"a fine film {n},k{n % 3},{n % 2}"),
        (graphs, "smiles,kind,value", lambda n: f"{'C' * (n % 20 + 1)},k{n % 3},{n}.5"),
        (ratings, "user,item,kind", lambda n: f"u{n % 7},i{n % 9},k{n % 3}"),
    ],
)
def test_a_column_that_is_left_unused_is_named(run, header, row, capsys):
    run(f"--train_data {lines(header, row)} --blend false")
    assert "nothing is learnt from column kind" in said(capsys)


def test_an_id_that_recurs_is_the_user():
    ratings(f"--train_data {lines('id,movie,rating,date', lambda n: f'{n % 7},m{n % 9},{n % 5 + 1},{DAYS[n]}')}")
    assert len(load()["encoders"]["users"]) == 7


def test_beside_an_x_the_gp_asks_whether_y_is_the_target():
    with pytest.raises(InputError, match="--target to one of y, depth"):
        train_gp.load().fit(lines("x,y,depth", lambda n: f"{n % 7},{n % 9},{n}"))


@pytest.mark.parametrize(
    "cells, days", [("202311 202312 202401", [30, 31]), ("2023123112 2024010100 2024010118", [0.5, 0.75])]
)
def test_compact_months_and_hours_are_dates(cells, days):
    rows = [f"{cell},{n}" for n, cell in enumerate(cells.split())]
    assert np.diff(read_table(write("a.csv", ["when,sales", *rows]), ReadOptions()).x[:, 0]).tolist() == days


@pytest.mark.parametrize("compact", [False, True])
def test_last_means_the_latest_dates_in_a_file_that_starts_with_them(compact):
    days = [day.replace("-", "") if compact else day for day in DAYS[::-1]]
    path = lines("posted,site,click", lambda n: f"{days[n]},s{n % 3},{n < 6 or n % 2 > 0}")
    assert click_data(["--train_data", path, "--output_dir", "out"]).valid.arrays["label"].tolist() == [1] * 6

    path = lines("posted,text,label", lambda n: f"{days[n]},film number {n},{n < 6 or n % 2 > 0}")
    args = train_textnas.build_parser().resolve(["--train_data", path, "--split", "last"])
    assert list(sentences.load(args).valid.labels) == ["True"] * 6

    path = lines("made,smiles,value", lambda n: f"{days[n]},{'C' * (n + 1)},{n}.5")
    assert prepare_graphs.main([path, "a.npz", "--split", "last", "--test_fraction", "0.1"]) == 0
    assert sorted(arrays.load_npz(Path("a.test.npz")).labels[:, 0]) == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]


@pytest.mark.parametrize(
    "run, header, row, message",
    [
        (ratings, "user,item,value", lambda n: f"u{n % 7},i{n % 9},{n % 5 + 1 if n > 2 else 99}", "value is 99 in 3"),
        (graphs, "smiles,pic50", lambda n: f"{'C' * (n % 20 + 1)},{n / 10 if n > 2 else -999}", "pic50 is -999 in 3"),
    ],
)
def test_a_number_that_stands_for_missing_is_named(run, header, row, message, capsys):
    run(f"--train_data {lines(header, row)} --blend false")
    assert message in said(capsys)


def stereo_marks(smiles):
    graph = molecules.molecule_graph(molecules.chemistry().MolFromSmiles(smiles), {}, {"features": "stereo"})
    return graph.key, [row[-2:] for row in graph.features]


def test_stereo_marks_stay_when_the_exact_rules_take_too_long(monkeypatch):
    smiles = "C[C@H](N)C/C=C/C[C@@H](O)CC"
    exact = stereo_marks(smiles)
    monkeypatch.setattr(molecules, "MAX_CIP_STEPS", 3)
    assert stereo_marks(smiles) == exact and np.count_nonzero(exact[1]) == 4


@pytest.mark.parametrize("group, same_as", [("&1", "CC(N)O"), ("o1", "CC(N)O"), ("a", "C[C@H](N)O")])
def test_a_racemate_is_no_pure_isomer(group, same_as):
    assert stereo_marks(f"C[C@H](N)O |{group}:1|") == stereo_marks(same_as)


def test_a_huge_chain_and_conflicting_copies_are_called_what_they_are(capsys):
    rows = [f"{'C' * size},{size}.5" for size in range(1, 12)]
    graphs(f"--train_data {write('a.csv', ['smiles,y', *rows, 'C(C)C,9', 'CC,2.5', 'C' * 30_000 + ',1'])}")
    log = said(capsys)
    assert "too large" in log and "1 graphs have copies with other labels" in log


@pytest.mark.parametrize("second", [["date,ppm"], [",ppm"], ["Ticker,AAPL", "Date,"]])
def test_a_second_row_of_the_header_is_called_that(second):
    path = write("a.csv", ["time,co2", *second, *(f"{day},{400 + n}" for n, day in enumerate(DAYS))])
    with pytest.raises(InputError, match=re.escape(f"line 2: {second[0]!r} looks like units")):
        read_table(path, ReadOptions())


def test_a_parquet_date_beyond_the_calendar_is_called_that():
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"day": arrow.array([1, 4_000_000], arrow.date32()), "y": [1, 2]}), "a.parquet")
    with pytest.raises(InputError, match="a date outside the years 1 to 9999"):
        read_table("a.parquet", ReadOptions())


@pytest.mark.parametrize("record, kind", [(".hoodie/hoodie.properties", "Hudi"), ("metadata/snap-1.avro", "Iceberg")])
def test_a_table_that_keeps_old_versions_is_refused(record, kind):
    write(f"lake/{record}", [])
    write("lake/data/a.csv", ["x,y", "1,2"])
    with pytest.raises(InputError, match=kind):
        Table("lake/data", ReadOptions())
