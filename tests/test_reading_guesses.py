"""Kinds of input that could be misread in silence. Where a message gives advice, the advice is followed."""

import re
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
from rdkit import Chem

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_gp
import train_graph
import train_textnas
from common.errors import InputError
from common.regression.reading import read_table
from common.tables.options import ReadOptions
from tests.helpers import column, load, quick, said, same_weights, table, write
from tests.trainers import click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)
texts = quick(train_textnas)
graphs = quick(train_graph)
gp = quick(train_gp)
KINDS = [(ratings, rating_rows), (mlp, click_rows), (texts, sentence_rows), (graphs, molecule_rows)]
KIND_NAMES = ["ratings", "clicks", "sentences", "graphs"]


def with_cells(rows, place, change):
    """The same table, with `change(cell, row number)` in one column."""
    changed = rows[:1]
    for number, row in enumerate(rows[1:]):
        cells = row.split(",")
        cells[place] = change(cells[place], number)
        changed.append(",".join(cells))
    return changed


def clicks_labelled(negative, positive):
    return write("named.csv", with_cells(click_rows(0), 1, lambda cell, _: [negative, positive][int(cell)]))


@pytest.mark.parametrize("run", [mlp, autofis])
@pytest.mark.parametrize("labels", [("<=50K", ">50K"), ("good", "bad"), ("1", "2")])
def test_any_two_click_labels_give_the_model_of_0_and_1(run, labels, capsys):
    run(f"--train_data {write('a.csv', click_rows(0))} --predict a.csv")
    expected = column()
    run(f"--train_data {clicks_labelled(*labels)} --positive_label {labels[1]} --restart")
    assert f"positive label: {labels[1]}" in said(capsys)
    run("--predict named.csv")
    assert column() == expected
    assert "auc" in said(capsys)


def test_the_rarer_label_is_positive_unless_the_flag_says_otherwise(capsys):
    rows = with_cells(click_rows(0), 1, lambda _, number: "stay" if number % 3 else "leave")
    data = f"--train_data {write('a.csv', rows)}"
    mlp(data)
    assert load()["encoders"]["schema"]["outcomes"] == ["stay", "leave"]
    mlp(f"{data} --positive_label stay", 2)
    mlp(f"{data} --positive_label go --restart", 2)
    assert "the labels are stay and leave" in said(capsys)
    mlp(f"{data} --positive_label stay --restart")
    assert load()["encoders"]["schema"]["outcomes"] == ["leave", "stay"]


@pytest.mark.parametrize(("mark", "same"), [(",", "1,2340"), (".", "1234")])
def test_a_later_file_has_the_training_datas_decimal_mark(mark, same):
    rows = [row.replace(",", ";").replace(".", mark) for row in click_rows(0)]
    rows[1] = rows[1].rpartition(";")[0] + (";1,234.5" if mark == "." else ";1,5")
    mlp(f"--train_data {write('a.csv', rows)}")
    answers = []
    for price in ("1,234", same):
        mlp(f"--predict {write('new.csv', ['site;ad;price', f's1;a1;{price}'])}")
        answers += column()
    assert answers[0] == answers[1]


def test_the_gp_and_the_graph_trainer_keep_their_decimal_marks(capsys):
    gp("--preset tuned")
    write("a.csv", ["x;y", *(f"{n},5;{n}" for n in range(9))])
    gp(f"--fit a.csv --predict {write('new.csv', ['id;x', 'a;1,234'])}")
    gp(f"--fit a.csv --predict {write('plain.csv', ['id;x', 'a;1,2340'])}")
    assert column(path="new.predictions.csv") == column(path="plain.predictions.csv")

    rows = [row.replace(",", ";").replace(".", ",") for row in molecule_rows(0)]
    test = write("test.csv", ["smiles;y", "CCO;1,234"])
    summary = graphs(f"--train_data {write('m.csv', rows)} --test_data {test} --restart")
    assert summary["baseline"]["mae"] == pytest.approx(abs(load()["encoders"]["mean"][0] - 1.234), abs=1e-5)


def test_a_libffm_field_that_first_appears_late_is_learnt(monkeypatch):
    monkeypatch.setattr("common.clicks.libsvm.CHUNK_LINES", 100)
    early = [f"{n % 2} 0:{n % 7}:1" for n in range(300)]
    late = [f"{n % 2} 0:{n % 7}:1 1:{10 + n % 2}:1" for n in range(600)]
    summary = mlp(f"--train_data {write('a.ffm', early + late)} --epochSize 4000")
    assert summary["valid"]["auc"] == 1


def dated_clicks(form, days):
    """The later a row stands, the earlier its day."""
    first = date(2024, 1, 1)
    rows = click_rows(0)
    dates = [(first + timedelta(days - 1 - days * n // 400)).strftime(form) for n in range(400)]
    return write("a.csv", [f"{row},{cell}" for row, cell in zip(rows, ["date", *dates], strict=True)])


@pytest.mark.parametrize(("form", "day_first"), [("%d/%m/%Y", "true"), ("%m/%d/%Y", "false"), ("%d.%m.%y", "true")])
def test_the_order_of_day_and_month_comes_from_the_column_or_the_flag(form, day_first, capsys):
    mlp(f"--train_data {dated_clicks('%Y-%m-%d', 70)}")
    assert mlp(f"--train_data {dated_clicks(form, 70)}")  # which finds the same data

    mlp(f"--train_data {dated_clicks('%Y-%m-%d', 10)} --restart")
    mlp(f"--train_data {dated_clicks(form, 10)}", 2)
    assert "Set --day_first true or false" in said(capsys)
    mlp(f"--train_data a.csv --day_first {day_first}")


def test_a_closing_row_of_totals_is_left_out(capsys):
    rows = ["name,x,y", *(f"n{n},{n},{n % 4}" for n in range(20)), "Total,190,30"]
    assert len(read_table(write("a.csv", rows), ReadOptions()).y) == 20
    assert "as a row of totals" in said(capsys)


def test_a_unit_is_named(capsys):
    rows = ["mass,x,y", *(f"{n}.5 kg,{n},{n % 4}" for n in range(20))]
    with pytest.raises(InputError, match=r"line 2, column 1.*because of its 'kg'.*--ignore"):
        read_table(write("a.csv", rows), ReadOptions())
    assert read_table("a.csv", ReadOptions(), ignore="mass").x.shape == (20, 1)


@pytest.mark.parametrize("between", ["|", ";", " "])
def test_several_labels_in_a_cell_are_named(between, capsys):
    random = np.random.default_rng(0)
    genres = ["drama", "comedy", "horror", "war", "crime", "music", "sport"]
    rows = with_cells(sentence_rows(0), 2, lambda *_: between.join(random.permutation(genres)[: random.integers(1, 4)]))
    texts(f"--train_data {write('a.csv', rows)}", 2)
    assert "hold several labels" in said(capsys)
    texts(f"--train_data {write('a.csv', with_cells(rows, 2, lambda cell, _: cell.split(between)[0]))}")


def test_one_user_is_a_warning_that_names_the_flag(capsys):
    rows = [
        "user,item,rating,member",
        *(f"shop,{row.split(',', 1)[1]},{row.split(',')[0]}" for row in rating_rows(0)[1:]),
    ]
    ratings(f"--train_data {write('a.csv', rows)}")
    assert re.search("the same user.*--user_column", said(capsys))
    ratings("--train_data a.csv --user_column member --restart")
    assert "--user_column" not in said(capsys)


def graded(name, grades):
    return write(name, with_cells(sentence_rows(0), 2, lambda _, number: grades[number % len(grades)]))


def test_is_binary_has_one_rule_for_all_files(capsys):
    summary = texts(f"--train_data {graded('five.csv', '000134')} --test_data {graded('two.csv', '01')} --is_binary")
    assert summary["baseline"]["accuracy"] == 1  # all are negative
    assert "both 0 and 1 count as negative" in said(capsys)

    summary = texts("--train_data two.csv --test_data two.csv --is_binary --restart")
    assert summary["baseline"]["accuracy"] == 0.5
    texts("--predict five.csv", 2)
    assert "the training data's were 0 and 1" in said(capsys)


def test_later_texts_follow_the_training_columns(capsys):
    texts(f"--train_data {write('a.csv', sentence_rows(0))} --text_column 2 --label_column 3")
    write("new.csv", ["text,ticket_id", "so great,7", ",", "so awful,9"])
    texts("--predict new.csv --text_column 2 --label_column 3")
    assert [(row["ticket_id"], row["text"]) for row in table()] == [("7", "so great"), ("", ""), ("9", "so awful")]

    texts(f"--predict {write('new.csv', ['subject,remark', 'a film,it was great', 'the cast,so awful'])}", 2)
    assert "Set --text_column to one of subject, remark" in said(capsys)
    texts("--predict new.csv --text_column remark")
    assert table()[1]["text"] == "so awful"


@pytest.mark.parametrize("features", ["rich", "elements"])
def test_written_hydrogens_change_no_prediction(features):
    plain = ["CCO", "N=C(CC)N", "c1ccccc1O", "C[C@H](N)O"]
    written = [Chem.MolToSmiles(Chem.AddHs(Chem.MolFromSmiles(smiles))) for smiles in plain]
    written[1] = "[H]/N=C(/CC)N"
    graphs(f"--train_data {write('a.csv', molecule_rows(0))} --features {features}")
    graphs(f"--predict {write('new.csv', ['smiles', *plain, *written])}")
    assert column()[4:] == pytest.approx(column()[:4], abs=1e-5)


def test_an_sdf_needs_no_version():
    blocks = [Chem.MolToMolBlock(Chem.MolFromSmiles(smiles)) + "$$$$" for smiles in ("CCO", "CCN")]
    graphs(f"--train_data {write('a.csv', molecule_rows(0))} --predict {write('a.sdf', blocks)}")
    expected = column()
    graphs(f"--predict {write('old.sdf', [block.replace(' V2000', '') for block in blocks])}")
    assert column() == expected


@pytest.mark.parametrize(("run", "rows"), KINDS, ids=KIND_NAMES)
def test_test_rows_that_were_trained_on_get_a_warning(run, rows, capsys):
    header, *lines = rows(0)
    lines = list({line.partition(",")[2] if "id" in header else line: line for line in lines}.values())
    if run is graphs:
        lines = list({Chem.CanonSmiles(line.split(",")[1]): line for line in lines}.values())
    train = write("train.csv", [header, *lines[30:]])
    run(f"--train_data {train} --test_data {write('test.csv', [header, *lines[:30]])}")
    assert "also occur" not in said(capsys)
    run(f"--train_data {train} --valid_data {write('valid.csv', [header, *lines[15:45]])} --restart")
    assert "15 of 30 validation" in said(capsys)


@pytest.mark.parametrize(("run", "rows"), [KINDS[1], KINDS[3], (autofis, click_rows)], ids=["mlp", "graphs", "autofis"])
def test_restart_builds_the_cache_again(run, rows, capsys):
    data = f"--train_data {write('a.csv', rows(0))}"
    run(f"{data} --stop_after_steps 1", 75)
    run(data)
    assert "reusing" in said(capsys)
    run(f"{data} --restart")
    assert "reusing" not in said(capsys)


def test_init_from_reaches_the_model_that_autofis_keeps():
    data = f"--train_data {write('a.csv', click_rows(0))} --threshold 0.01"
    autofis(data)
    before = load()["model"]
    Path("out/best.pt").rename("start.pt")
    flags = f"{data} --init_from start.pt --learning_rate 0"
    autofis(f"{flags} --restart --stop_after_steps 1", 75)
    Path("start.pt").unlink()
    autofis(flags)
    learnt = [name for name in before if not name.startswith("bn")]
    after = load()["model"]
    assert same_weights({name: before[name] for name in learnt}, {name: after[name] for name in learnt})


def test_tsv_output_is_verbatim():
    texts(f"--train_data {write('a.csv', sentence_rows(0))}")
    lines = ['a "great" film', "=so awful", '"so" so']
    texts(f"--predict {write('new.txt', lines)} --format lines --predictions_path p.tsv")
    assert [line.split("\t")[0] for line in Path("p.tsv").read_text().splitlines()[1:]] == lines
