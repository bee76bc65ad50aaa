"""The files in tests/cases, each with its right result. Where a message gives advice, the advice is followed."""

import re
import shutil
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
from common.regression.reading import read_table
from common.tables.options import ReadOptions
from tests.helpers import column, load, quick, runner, said, table, write

CASES = Path(__file__).parent / "cases"

ratings = quick(train_autoencoder)
mlp = quick(train_ads_mlp)
autofis = quick(train_autofis)
texts = quick(train_textnas)
graphs = quick(train_graph)
gp = quick(train_gp)


@pytest.fixture(autouse=True)
def case(request, in_empty_folder):
    """A test named test_FOLDER, or test_FOLDER__DETAIL, starts among that folder's files."""
    name = request.node.originalname.removeprefix("test_").partition("__")[0]
    shutil.copytree(CASES / name, ".", dirs_exist_ok=True)


def encoders():
    return load()["encoders"]


def click_columns(role):
    schema = encoders()["schema"]
    return [schema["names"][index] for index in np.atleast_1d(schema[role])]


def test_one_column_text_csv():
    texts("--train_data t.csv")
    for name in ("new.csv", "short.csv"):
        texts(f"--predict {name}")
        assert [row["text"] for row in table()] == Path(name).read_text().splitlines()[1:]


def test_names_differ_by_case():
    gp("--preset tuned")
    answers = []
    for name in "ab":
        gp(f"--fit t.csv --predict {name}.csv --refine 50")
        answers += column(path=f"{name}.predictions.csv")
    assert answers[0] == answers[1] == pytest.approx(48, abs=2)


def test_gp_id_case():
    gp("--preset tuned")
    gp("--fit table.csv --predict new.csv")
    (row,) = table("new.predictions.csv")
    assert list(row) == ["ID", "prediction", "std"]


def test_empty_predict_row():
    mlp("--train_data c.csv --predict p.csv")
    assert [row["row"] for row in table()] == ["1", "2", "3"]
    shutil.rmtree("out")
    graphs("--train_data m.csv --predict mp.csv")
    assert [(row["smiles"], bool(row["prediction"])) for row in table()] == [("CCO", True), ("", False), ("CCN", True)]


def test_ids_with_spaces():
    ratings("--train_data t.csv")
    assert (len(encoders()["users"]), len(encoders()["items"])) == (30, 20)


def test_gp_year_header():
    data = read_table("t.csv", ReadOptions())
    assert data.columns.names == ["region", "2021", "2022", "2023"]
    assert len(data.y) == 30


def test_invoice_as_item():
    ratings("--train_data shop.csv --rating_column none")
    assert all(item.endswith("A") for item in encoders()["items"])


def test_title_and_body(capsys):
    texts("--train_data news.csv")
    advice = re.search(r"nothing is learnt from column 2.* set (--text_column \S+)", said(capsys))[1]
    assert "superb" not in encoders()["vocabulary"]
    texts(f"--train_data news.csv {advice} --restart")
    assert "nothing is learnt" not in said(capsys)
    texts("--predict news.csv")
    assert table()[0]["text"].startswith("dull news 0 story music")


def test_fasttext_comma():
    texts("--train_data a.txt --predict a.txt")
    assert encoders()["classes"] == ["neg", "pos"]
    assert table()[0]["text"] == "was the awful quite plot music"


def test_ratings_matrix(capsys):
    ratings("--train_data matrix.csv", 2)
    assert re.search("looks like a matrix.*user,item,rating", said(capsys))


def test_adjacency_lists(capsys):
    ratings("--train_data train.txt", 2)
    assert re.search("looks like adjacency lists.*user,item,rating", said(capsys))


@pytest.mark.parametrize(("run", "name"), [(mlp, "c.vw"), (mlp, "s.vw"), (ratings, "r.vw")])
def test_vowpal_wabbit(run, name, capsys):
    run(f"--train_data {name}", 2)
    assert re.search("Vowpal Wabbit.*Save it as CSV", said(capsys))


def test_netflix_blocks():
    fingerprints = []
    for name in ("training_set", "combined.txt"):
        ratings(f"--train_data {name} --restart")
        assert sorted(encoders()["items"]) == list("123456")
        fingerprints.append(load()["data"])
    assert fingerprints[0] == fingerprints[1]


def test_recbole_click_header():
    mlp("--train_data c.inter")
    assert click_columns("label") == ["label:float"]
    assert click_columns("time") == ["timestamp:float"]
    assert click_columns("categorical") == ["user_id:token", "item_id:token", "is_new:token"]


def test_libffm_autofis():
    autofis("--train_data tr.txt --predict tr.txt")
    assert len(click_columns("categorical")) == 3
    assert len(table()) == 120


def test_stray_columns():
    texts("--train_data t.csv")
    assert encoders()["schema"]["columns"] == {"label": 0, "text": 1}


def test_smi_names_with_spaces():
    graphs("--train_data m.csv")
    for name, middle in (("a.smi", "acetic acid"), ("cx.smi", "x1")):
        graphs(f"--predict {name}")
        assert [row["name"] for row in table()] == ["ethanol", middle, "ethylamine"]
        assert len(column()) == 3


@pytest.mark.parametrize("folder", ["first", "second"])
def test_tu_label_columns(folder):
    summary = graphs(f"--train_data {folder} --test_data {folder} --max_epoch 60 --hidden_dim 16")
    assert summary["test"]["accuracy"] == 1


def test_comment_header():
    assert len(read_table("t.txt", ReadOptions()).y) == 40


def test_arff():
    rows = Path("t.arff").read_text().partition("@data\n")[2].split()
    data = read_table("t.arff", ReadOptions())
    assert data.y.tolist() == [float(row.split(",")[-1]) for row in rows]
    assert all(data.columns.names)


def test_backslash_quote():
    ratings("--train_data r.csv --valid_fraction 0")
    assert sum('"' in item for item in encoders()["items"]) == 1


def test_cp1252_taken_for_utf8():
    texts("--train_data t.csv --predict t.csv --encoding cp1252")
    lines = Path("t.csv").read_text("cp1252").splitlines()[1:]
    assert [row["text"] for row in table()] == [line.rpartition(",")[0] for line in lines]


@pytest.mark.parametrize("name", ["cut.vec", "phrase.vec"])
def test_word_vectors(name, capsys):
    texts(f"--train_data t.csv --embedding_path {name}")
    assert re.search("skipped 1 entries.*4-wide vectors", said(capsys), re.DOTALL)


def test_na_label(capsys):
    texts("--train_data t.csv")
    assert encoders()["classes"] == ["0", "1"]
    missing = Path("t.csv").read_text().count(",NA")
    assert f"{missing} without a label" in said(capsys)

    shutil.rmtree("out")
    graphs("--train_data m.csv --test_data m.csv")
    assert encoders()["classes"] == [["active", "inactive"]]
    missing = Path("m.csv").read_text().count(",NA")
    assert f"skipped {missing} graphs without a label" in said(capsys)


def test_na_label__among_regions():
    for run, name, regions in ((texts, "t.csv", ["1", "0"]), (graphs, "m.csv", ['"active"', '"inactive"'])):
        content = Path(name).read_text().replace(f",{regions[0]}", ",EU").replace(f",{regions[1]}", ",AS")
        Path(name).write_text(content)
        run(f"--train_data {name} --test_data {name}")
        assert np.ravel(encoders()["classes"]).tolist() == ["AS", "EU", "NA"]
        shutil.rmtree("out")


def test_numbers_with_units():
    mlp("--train_data clicks.csv")
    assert "price" in click_columns("numeric")
    shutil.rmtree("out")
    graphs("--train_data m.csv --target yield --valid_fraction 0")
    yields = [float(row["yield"].rstrip("%")) for row in table("m.csv")]
    assert encoders()["mean"] == [pytest.approx(np.mean(yields))]


def test_click_iso_time():
    mlp("--train_data clicks.csv")
    assert click_columns("time") == ["timestamp"]


@pytest.mark.parametrize("name", ["a.csv", "b.csv"])
def test_click_year_first_dates(name):
    mlp(f"--train_data {name}")
    assert click_columns("time") == ["date"]


def test_gp_dates():
    days = read_table("t.csv", ReadOptions()).x[:, 0]
    assert np.diff(days)[:3].tolist() == [31, 29, 31]


def test_smiles_with_space():
    graphs("--train_data m.csv --predict p.csv")
    broken, butane = table()
    assert (broken["prediction"], broken["note"]) == ("", "the SMILES has a space in it")
    assert butane["prediction"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("b.csv", "line 2, column 2: '<0.32'.*'<'.*logS"), ("c.sdf", "line 34: '>10000'.*'>'.*IC50")],
)
def test_bounded_values(name, message, capsys):
    graphs(f"--train_data {name}", 2)
    assert re.search(message, said(capsys))
    Path(name).write_text(re.sub(r"[<>](?=\d)", "", Path(name).read_text()))
    graphs(f"--train_data {name}")


def test_code_page(capsys):
    texts("--train_data gbk.csv", 2)
    assert re.search(r"gbk.csv, line \d: not utf-8 text. Set --encoding .* gbk", said(capsys))
    texts("--train_data gbk.csv --encoding gbk --stop_after_steps 1", 75)
    texts("--train_data gbk.csv --predict gbk.csv")  # the run keeps its encoding
    assert sorted(encoders()["classes"]) == ["好评", "差评"]
    expected = [row["text"] for row in table()]
    model = train_textnas.load("out")
    assert model.predict("gbk.csv")["text"].tolist() == expected
    content = Path("gbk.csv").read_text("gbk")
    for saved_as, keywords in [("utf-8-sig", {}), ("utf-16", {}), ("utf-8", {"encoding": "utf-8"})]:
        Path("other.csv").write_text(content, saved_as)
        assert model.predict("other.csv", **keywords)["text"].tolist() == expected


@pytest.mark.parametrize("run", [mlp, autofis])
@pytest.mark.parametrize("trained_on", [r"\1", r"\1.0"])
def test_ids_saved_as_floats(run, trained_on, capsys):
    Path("train.csv").write_text(re.sub(r"(\d+)(?=,s)", trained_on, Path("train.csv").read_text()))
    run("--train_data train.csv --predict whole.csv")
    expected = column()
    run("--predict floats.csv")
    assert column() == expected
    assert "unknown" not in said(capsys)
    Path("padded.csv").write_text(re.sub(r"\n(?=\d)", "\n00", Path("whole.csv").read_text()))
    run("--predict padded.csv")
    assert "most values are unknown to the model in column shop_id" in said(capsys)


def test_sentences_with_commas():
    texts("--train_data train.csv --predict new.txt")
    assert [row["text"] for row in table()] == Path("new.txt").read_text().splitlines()
    Path("new.txt").write_text("Question, comment, or complaint\nwell, it was, fine\n")
    texts("--predict new.txt")
    assert [row["text"] for row in table()] == Path("new.txt").read_text().splitlines()


def test_spaces_then_name():
    assert read_table("boats.data", ReadOptions(), target="1").x[0].tolist() == [6.8, 989, 3]
    Path("boats.data").write_text(Path("boats.data").read_text().replace(' two"', "", 9).replace('"', ""))
    with pytest.raises(InputError, match="spaces separate the numbers, but a tab"):
        read_table("boats.data", ReadOptions(), target="1")


def test_year_dash_month():
    with pytest.raises(InputError, match=r"line 2, column 1: '1-01' is no time\. Give all as numbers or like 2024-01"):
        read_table("sales.csv", ReadOptions())
    Path("sales.csv").write_text(Path("sales.csv").read_text().replace('\n"', '\n"200'))
    assert np.diff(read_table("sales.csv", ReadOptions()).x[:3, 0]).tolist() == [31, 28]


def test_no_break_spaces(capsys):
    ratings("--train_data ratings.dat", 2)
    assert "separated by the no-break space" in said(capsys)
    Path("ratings.dat").write_text(Path("ratings.dat").read_text().replace("\xa0", " "))
    ratings("--train_data ratings.dat")
    assert len(encoders()["users"]) == 20


def test_merged_cells():
    assert runner(train_ads_mlp)("--train_data clicks.xlsx --split random --valid_fraction 0.3")["valid"]["auc"] > 0.75
    assert len(encoders()["values"][click_columns("categorical").index("site")]) == 8


def forecast_error(flags=""):
    assert train_gp.main(f"--fit table.csv --predict new.csv {flags}".split()) == 0
    truth = [float(list(row.values())[-1]) for row in table("truth.csv")]
    return np.std(np.subtract(column(path="new.predictions.csv"), truth), mean=0)


@pytest.mark.parametrize("run", [mlp, autofis])
def test_click_counts_wrong_label(run, capsys):
    run("--train_data ads.csv", 2)
    assert re.search("Clicks has 44 values.*a row must be one impression", said(capsys))
    rows = ["gender,label,sample_weight"]
    for row in table("ads.csv"):
        clicks = int(row["Clicks"])
        rows += [f"{row['gender']},1,{clicks}", f"{row['gender']},0,{int(row['Impressions']) - clicks}"]
    run(f"--train_data {write('twice.csv', rows)}")
    run("--predict twice.csv")
    rate = sum(column("Clicks", "ads.csv")) / sum(column("Impressions", "ads.csv"))
    assert np.mean(column()) == pytest.approx(rate, rel=0.3)


@pytest.mark.parametrize("name", ["churn", "status"])
def test_three_classes(name, capsys):
    Path("a.csv").write_text(Path("customers.csv").read_text().replace("churn", name))
    mlp("--train_data a.csv", 2)
    assert f"{name} has 3 values" in said(capsys)


@pytest.mark.parametrize("words", [("like", "dislike"), ("True", "False"), ("Thumbs up", "thumbs_down")])
def test_dislikes_as_interactions(words):
    text = Path("feedback.csv").read_text()
    Path("a.csv").write_text(text.replace(",like", f",{words[0]}").replace(",dislike", f",{words[1]}"))
    runner(train_autoencoder)("--train_data a.csv --num_epochs 3")
    runner(train_autoencoder)("--recommend 1")
    assert {row["item_id"][:4] for row in table("out/recommendations.csv")} == {"good"}


@pytest.mark.parametrize("name", ["gp_compact_dates", "gp_series_id", "gp_y_not_last"])
def test_gp_compact_dates__and_its_like(name):
    shutil.copytree(CASES / name, ".", dirs_exist_ok=True)
    assert forecast_error("--plot false") < 3


def test_gp_newest_first(capsys):
    scores = []
    for name in ("prices", "oldest_first"):
        assert train_gp.main(f"--fit {name}.csv --split last --plot false".split()) == 0
        scores += re.findall("rows=.*", said(capsys))
    assert scores[0] == scores[1]


def test_category_case():
    answers = [train_gp.load().fit(name).predict("table.csv")["prediction"] for name in ("table.csv", "clean.csv")]
    assert answers[0].tolist() == answers[1].tolist()


def test_missing_marker(capsys):
    forecast_error("--plot false")
    assert "co2 is -99.99 in 4 rows" in said(capsys)
    Path("table.csv").write_text(Path("table.csv").read_text().replace("-99.99", ""))
    assert forecast_error("--plot false") < 1
    assert "far outside" not in said(capsys)


def test_three_shops():
    assert train_gp.main(["--fit", "shops.csv", "--predict", "next.csv"]) == 0
    rows = table("next.predictions.csv")
    for shop, width in {"kiosk": 6, "store": 75, "mall": 2600}.items():
        widths = [1.96 * float(row["std"]) for row in rows if row["shop"] == shop]
        assert np.mean(widths) == pytest.approx(width, rel=0.25)
    assert Path("next.predictions.fit.png").stat().st_size > 10_000
