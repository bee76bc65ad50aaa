"""Trained models as a program uses them, and tables in the formats that are not text."""

import importlib
import json
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import train_ads_mlp
import train_autoencoder
import train_gp
from common.errors import InputError
from common.tables import table as tables
from common.tables.options import ReadOptions
from common.tables.typed import Frame
from tests.helpers import load, quick, said, same_weights, table, write
from tests.launch import ROOT
from tests.trainers import TRAINERS, click_rows, rating_rows, regression_rows

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")

pytestmark = pytest.mark.usefixtures("in_empty_folder")
EACH = pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.name)
WRITERS = {
    "t.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=70),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def assert_is_the_file(answer, rows):
    assert list(answer) == list(rows[0])
    for name, values in answer.items():
        cells = [row[name] for row in rows]
        if values.dtype == object:
            assert values.tolist() == cells
        else:
            np.testing.assert_array_equal(values, np.array([cell or "nan" for cell in cells], values.dtype))


def trained(trainer):
    """The loaded model, after --predict has written p.csv for new.csv."""
    script = importlib.import_module(trainer.name)
    write("a.csv", trainer.rows(0))
    header, first, *rest = trainer.rows(1)[:30]
    write("new.csv", [header, first, "," * header.count(","), *rest])
    if script is train_gp:
        assert script.main(["--fit=a.csv", "--predict=new.csv", "--predictions_path=p.csv", "--plot=false"]) == 0
        return script.load().fit("a.csv")
    quick(script)("--train_data a.csv --predict new.csv --predictions_path p.csv")
    return script.load("out")


@EACH
def test_every_kind_of_rows_gets_the_numbers_of_the_command_line(trainer, capsys):
    model = trained(trainer)
    capsys.readouterr()
    frame = pd.read_csv("new.csv")
    kinds = ["new.csv", Path("new.csv"), frame, frame.to_dict("list"), frame.to_dict("records"), pl.read_csv("new.csv")]
    with ThreadPoolExecutor(4) as threads:
        for answer in threads.map(model.predict, kinds * 2):
            assert_is_the_file(answer, table("p.csv"))
    assert said(capsys) == ""


@EACH
def test_a_model_loads_and_predicts_in_inference_mode(trainer):
    trained(trainer)
    script = importlib.import_module(trainer.name)
    with torch.inference_mode():
        model = script.load().fit("a.csv") if script is train_gp else script.load("out")
        assert_is_the_file(model.predict("new.csv"), table("p.csv"))
    assert_is_the_file(model.predict("new.csv"), table("p.csv"))


@EACH
def test_loading_leaves_the_program_as_it_was(trainer, capsys):
    trained(trainer)
    capsys.readouterr()

    def state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)

    torch.set_num_threads(1)
    before = state()
    script = importlib.import_module(trainer.name)
    model = script.load().fit("a.csv") if script is train_gp else script.load(Path("out/best.pt"))
    model.predict("new.csv")
    assert state() == before
    assert said(capsys) == ""
    with pytest.raises(InputError, match="no such checkpoint"):
        script.load("nowhere")


@pytest.mark.parametrize("trainer", TRAINERS[3:5], ids=lambda trainer: trainer.name)
def test_a_list_of_texts_or_smiles(trainer):
    model = trained(trainer)
    frame = pd.read_csv("new.csv")
    from_list = model.predict(frame.iloc[:, 1].tolist())["prediction"]
    np.testing.assert_array_equal(from_list, model.predict(frame)["prediction"])


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/1/train_*")), ids=lambda path: path.name)
def test_a_stored_run_loads(stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    words = json.loads(Path("commands.json").read_text())["predict"].split()
    script = importlib.import_module(stored.name)
    assert script.main([*words, "--predictions_path", "p.csv"]) == 0
    flags = dict(pairwise(words))
    model = script.load(flags.get("--checkpoint", "out"))
    if script is train_gp:
        model = model.fit(flags["--fit"])
    assert_is_the_file(model.predict(flags["--predict"]), table("p.csv"))


def test_bad_input_has_the_message_of_the_command_line(capsys):
    model = trained(TRAINERS[1])
    capsys.readouterr()
    quick(train_ads_mlp)(f"--predict {write('bad.csv', ['site,ad,price', 's1,a1,2', 's1,a1,dear'])}", 2)
    with pytest.raises(InputError) as raised:
        model.predict("bad.csv")
    assert f"error: {raised.value}\n" == capsys.readouterr().err
    for rows, message in [
        ({"site": ["s1"], "ad": ["a1"], "price": ["dear"]}, "row 1, column 3: 'dear' is not a finite number"),
        ({"site": ["s1"], "price": [1]}, "cannot find the training data's ad"),
        ({"site": ["s1"], "ad": [], "price": [1]}, "equally long"),
        ({"site": "s1", "ad": "a1", "price": 1}, "must be a sequence"),
        ({"site": [], "ad": [], "price": []}, "no data rows"),
        (7, "expected a path"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(rows)


@pytest.mark.parametrize("ending", ["", ".0"])
def test_whole_number_ids_match_their_text_even_beside_gaps(ending):
    rows = [re.sub(r"[ui](\d+)", rf"\g<1>{ending}", row) for row in rating_rows(0)]
    quick(train_autoencoder)(f"--train_data {write('a.csv', rows)}")
    answer = train_autoencoder.load("out").predict(pd.DataFrame({"user": [3, None, 999], "item": [4, 4, 4]}))
    assert answer["note"].tolist() == ["", "empty id", "unseen user or item: fallback"]


@EACH
@pytest.mark.parametrize("name", WRITERS)
def test_a_table_gives_the_same_model_in_every_format(trainer, name):
    script = importlib.import_module(trainer.name)
    WRITERS[name](pd.read_csv(write("a.csv", trainer.rows(0))), name)
    if script is train_gp:
        first, second = (script.load().fit(path).predict(path) for path in ("a.csv", name))
        np.testing.assert_array_equal(first["prediction"], second["prediction"])
        return
    quick(script)("--train_data a.csv")
    from_text = load()["model"]
    quick(script)(f"--train_data {name} --restart --predict {name} --predictions_path p.parquet")
    assert same_weights(load()["model"], from_text)
    written = pd.read_parquet("p.parquet")
    for column, values in script.load("out").predict("a.csv").items():
        np.testing.assert_array_equal(written[column].to_numpy(), values)


def cells(source, **options):
    opened = tables.Table(source, ReadOptions(**options))
    places = range(len(opened.names))
    chunks = list(opened.chunks(opened.names, places))
    return {opened.names[place]: [cell for chunk in chunks for cell in chunk.texts(place)] for place in places}


def test_typed_columns_keep_their_meaning():
    typed = pa.table(
        {
            "code": pa.array(["007", 'a,"b"\n c'], pa.large_string()),
            "id": pa.array([2**63 + 1, None], pa.uint64()),
            "share": pa.array([0.1, float("nan")], pa.float32()),
            "count": [7.0, 1e-7],
            "seen": [True, None],
            "at": pa.array([datetime(2024, 1, 31), datetime(2024, 1, 31, 9, 30)], pa.timestamp("ns")),
            "kind": pa.array(["x", None]).dictionary_encode(),
            "tags": [["a", "b"], None],
            "nothing": [None, None],
            "raw": [b"x", None],
        }
    )
    pq.write_table(typed, "t.parquet")
    expected = {
        "code": ["007", 'a,"b"\n c'],
        "id": ["9223372036854775809", ""],
        "share": ["0.1", ""],
        "count": ["7", "1e-07"],
        "seen": ["True", ""],
        "at": ["2024-01-31", "2024-01-31 09:30:00"],
        "kind": ["x", ""],
        "tags": ["a|b", ""],
        "nothing": ["", ""],
        "raw": ["x", ""],
    }
    assert cells("t.parquet") == cells(Frame(pl.read_parquet("t.parquet"))) == cells(Frame(typed)) == expected


def test_a_typed_number_has_no_decimal_comma():
    opened = tables.Table(Frame({"typed": [1.234], "text": ["1,5"]}), ReadOptions())
    (chunk,) = opened.chunks(opened.names, [0, 1], decimals={0: ",", 1: ","})
    assert [chunk.numbers(0)[0], chunk.numbers(1)[0]] == [1.234, 1.5]


def test_typed_chunks_end_where_those_of_text_do(monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 700)
    frame = pd.read_csv(write("a.csv", click_rows(0)), dtype=str)
    frame.to_parquet("t.parquet", row_group_size=70)

    def sizes(source):
        opened = tables.Table(source, ReadOptions())
        return list(map(len, opened.chunks(opened.names, [0])))

    assert sizes("a.csv") == sizes("t.parquet") == sizes(Frame(frame))


def test_a_folder_of_parquet_partitions():
    pd.DataFrame({"x": [1, 2, 3], "day": ["a b", "c", "a b"]}).to_parquet("log", partition_cols=["day"])
    assert cells("log") == {"x": ["1", "3", "2"], "day": ["a b", "a b", "c"]}


def test_a_sheet_with_a_title_a_margin_and_totals():
    book = openpyxl.Workbook()
    rows = [["Sales"], [], ["size", "price"], *([n, n / 2] for n in range(1, 9)), ["Total", 18]]
    for row in rows:
        book.active.append([None, *row])
    book.create_sheet("notes")
    book.save("t.xlsx")
    found = cells("t.xlsx")
    assert list(found) == ["size", "price"]
    assert found["price"] == ["0.5", "1", "1.5", "2", "2.5", "3", "3.5", "4"]
    book["notes"].append(["remark"])
    book["notes"].append(["none"])
    book.save("t.xlsx")
    with pytest.raises(InputError, match="Set --sheet to one of: Sheet, notes"):
        cells("t.xlsx")
    assert cells("t.xlsx", sheet="Sheet") == found
    assert cells("t.xlsx", sheet="notes", header=True) == {"remark": ["none"]}


@pytest.mark.parametrize("name, package", [("t.parquet", "pyarrow"), ("t.xlsx", "openpyxl")])
def test_a_damaged_file_or_a_missing_extra_gets_one_message(name, package, monkeypatch, capsys):
    WRITERS[name](pd.read_csv(write("a.csv", click_rows(0))), name)
    Path(name).write_bytes(Path(name).read_bytes()[:900])
    quick(train_ads_mlp)(f"--train_data {name}", 2)
    assert "cannot read it as" in said(capsys)
    monkeypatch.setitem(sys.modules, package, None)
    quick(train_ads_mlp)(f"--train_data {name}", 2)
    assert f"pip install {package}" in said(capsys)


def test_the_gp_takes_arrays():
    x = np.random.default_rng(0).random((60, 2))
    with torch.no_grad():
        model = train_gp.load().fit(x, np.sin(4 * x[:, 0]))
    answer = model.predict([[0.5, 0.5], [0.25, 0.1]])
    assert answer["prediction"] == pytest.approx(np.sin([2, 1]), abs=1e-3)
    assert (answer["std"] < 0.01).all()


@pytest.fixture(params=["", ",5"], ids=["interactions", "ratings"])
def clubs(request):
    """Even users like the even items, and odd users the odd ones. User u lacks the items u and u + 2."""
    rows = [f"u{u},{i}{request.param}" for u in range(40) for i in range(u % 2, 20, 2) if (i - u) % 20 not in (0, 2)]
    if request.param:
        rows += [f"u{u},{i},1" for u in range(40) for i in range(1 - u % 2, 20, 2) if (i + u) % 3]
    write("a.csv", ["user,item" + (",rating" if request.param else ""), *rows])
    quick(train_autoencoder)("--train_data a.csv --num_epochs 20")
    return train_autoencoder.load("out")


def test_recommendations_as_they_are_served(clubs):
    def items(answer):
        return list(map(int, answer["item"]))

    assert sorted(items(clubs.recommend("u0", 2))) == [0, 2]
    assert items(clubs.recommend("u0", 1, exclude=[0])) == [2]
    assert items(clubs.recommend("u0", 5, allowed=[2, 4, 999])) == [2]
    assert clubs.recommend(["u1", "u0"], 1)["user"].tolist() == ["u1", "u0"]
    for odd in (0, 1):
        history = [odd, odd + 2, odd + 4, odd + 6]
        for found in (clubs.recommend(k=3, history=history), clubs.similar(odd, 3, exclude=history)):
            assert [item % 2 for item in items(found)] == [odd] * 3
            assert not set(items(found)) & set(history)
    for call in (lambda: clubs.similar(999), lambda: clubs.recommend("u0", allowed=["x"]), clubs.recommend):
        with pytest.raises(InputError):
            call()


def test_a_user_without_a_history_gets_the_most_popular_items():
    pairs = [f"u{user},{item}" for user in range(60) for item in range(20) if user % (item + 1) == 0]
    quick(train_autoencoder)(f"--train_data {write('a.csv', ['user,item', *pairs])}")
    assert train_autoencoder.load("out").recommend("stranger", 3)["item"].tolist() == ["0", "1", "2"]


def test_the_flags_serve_what_python_does(clubs):
    write("stock.txt", range(12))
    for flags, answer in [
        ("--user u3,u0 --allowed stock.txt", clubs.recommend(["u3", "u0"], 3, allowed=range(12))),
        ("--history 1=4,3 --exclude 5,7", clubs.recommend(k=3, history={1: 4, 3: None}, exclude=[5, 7])),
        ("--user u0 --history 0", clubs.recommend("u0", 3, history=[0])),
        ("--similar_to 4,5", clubs.similar([4, 5], 3)),
    ]:
        quick(train_autoencoder)(f"--recommend 3 {flags} --predictions_path p.csv")
        assert_is_the_file(answer, table("p.csv"))


def test_the_examples_of_the_docs_run():
    names = ["runs/ratings", "runs/clicks", None, "runs/reviews", "runs/molecules"]
    for trainer, folder in zip(TRAINERS, names, strict=False):
        if folder:
            quick(importlib.import_module(trainer.name))(f"--train_data {write('a.csv', trainer.rows(0))}")
            Path("runs").mkdir(exist_ok=True)
            Path("out").rename(folder)
    pd.read_csv(write("a.csv", click_rows(1))).to_parquet("new.parquet")
    write("table.csv", regression_rows(0))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(examples) >= 3
    for example in examples:
        exec(example, {})
