"""One value has one spelling, in whichever file or library it comes."""

import zipfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
import torch

import train_ads_mlp
import train_autoencoder
import train_graph
import train_textnas
from common.errors import InputError
from common.tables.cells import Vocabulary
from common.tables.typed import Frame
from tests.helpers import load, quick, said, table, write
from tests.test_python import cells
from tests.trainers import molecule_rows, sentence_rows

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")

pytestmark = pytest.mark.usefixtures("in_empty_folder")

START = datetime(2024, 3, 30)
COLUMNS = {  # from small whole numbers
    "int": lambda n: pd.Series(n * 1000 - 7),
    "nullable int": lambda n: pd.Series(n, dtype="Int16"),
    "arrow int": lambda n: pd.Series(n, dtype="int64[pyarrow]"),
    "float": lambda n: pd.Series(n / 10),
    "float32": lambda n: pd.Series(n / 10, dtype="float32"),
    "nullable float32": lambda n: pd.Series(n / 10, dtype="Float32"),
    "arrow float32": lambda n: pd.Series(n / 10, dtype="float32[pyarrow]"),
    "large float32": lambda n: pd.Series(n + 1_234_567, dtype="float32"),
    "decimal": lambda n: pd.Series([Decimal(25 * int(own)).scaleb(-2) for own in n]),
    "bool": lambda n: pd.Series(n % 2 == 0, dtype="boolean"),
    "text": lambda n: pd.Series([["007", "7", "a, b", 'say "é"', "two\r\nlines"][own % 5] for own in n]),
    "category": lambda n: pd.Series(n, dtype="category"),
    "date": lambda n: pd.Series([date(2024, 1, 1 + own) for own in n]),
    "time": lambda n: pd.Series([START + timedelta(hours=6 * int(own)) for own in n]),
    "zoned time": lambda n: COLUMNS["time"](n).dt.tz_localize(UTC).dt.tz_convert("Europe/Berlin"),
    "duration": lambda n: pd.Series(pd.to_timedelta(7 * n + 1, "h")),
    "period": lambda n: pd.Series(pd.period_range("2024-01", periods=30, freq="M")[n]),
}
NOT_IN_WORKBOOKS = {"zoned time", "period", "duration", "float32", "nullable float32", "arrow float32"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_the_same_ids_in_every_form(kind, seed):
    random = np.random.default_rng(seed)
    values = COLUMNS[kind](random.integers(0, 20, 30))
    if seed:
        values = values.where(random.random(30) < 0.8)
    frame = pd.DataFrame({"key": [f"k{n}" for n in range(30)], "value": values}).set_index("key")
    frame.astype({"value": "float32"} if "float32" in kind else {}).to_csv("t.csv")  # or Arrow's would gain digits
    frame.to_parquet("t.parquet")
    forms = ["t.csv", "t.parquet", Frame(frame), Frame({"key": frame.index, "value": frame["value"].array})]
    if kind != "period":  # of which other libraries see only the ordinals
        arrow = pq.read_table("t.parquet", columns=["key", "value"])
        columns = dict(zip(arrow.column_names, arrow.columns, strict=True))
        forms += map(Frame, [arrow, arrow.to_batches()[0], columns, pl.from_arrow(arrow).lazy()])
    if kind not in NOT_IN_WORKBOOKS:
        frame.to_excel("t.xlsx")
        forms.append("t.xlsx")
    found = [cells(form, header=True) for form in forms]
    assert all(list(own) == ["key", "value"] for own in found)
    for trained_on in found:
        known = Vocabulary(dict.fromkeys(filter(None, trained_on["value"])), grow=False)
        for own in found:
            assert known.numbers(own["value"]).tolist() == pd.factorize(values)[0].tolist()


def test_arrays_and_tensors_are_their_values():
    values = np.array([[1, 0.1], [2, 0.3]], np.float32)
    named = {"a": ["1", "2"], "b": ["0.1", "0.3"]}
    tensor = torch.tensor(values, requires_grad=True)
    records = np.rec.fromarrays(values.T, names="a,b")
    for rows in (records, {"a": tensor[:, 0].long(), "b": tensor[:, 1]}, [{"a": a, "b": b} for a, b in tensor]):
        assert cells(Frame(rows)) == named
    assert cells(Frame(tensor)) == cells(Frame(list(tensor))) == cells(Frame(values)) == {"": named["b"]}
    assert cells(Frame(np.ma.masked_greater(values, 0.2))) == {"": ["0.1", ""]}
    assert cells(Frame({"a": np.ma.masked_equal([1, 2], 1), "b": list(pa.array([None, "x"]))})) == {
        "a": ["", "2"],
        "b": ["", "x"],
    }


def test_parquet_of_other_writers():
    pd.DataFrame({"x": [5, 6, 7]}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet("t.parquet", row_group_size=2)
    assert cells("t.parquet") == {"id": ["10", "12", "14"], "x": ["5", "6", "7"]}
    pd.DataFrame({"x": [5, 6, 7], "day": list("aba")}).rename_axis("id").to_parquet("log", partition_cols=["day"])
    assert list(cells("log")) == ["x", "day"]  # its parts do not say which of the ids they have
    pq.write_table(pa.table({"until": [datetime(9999, 12, 31)]}), "t.parquet", use_deprecated_int96_timestamps=True)
    assert cells("t.parquet") == {"until": ["9999-12-31"]}


def test_whole_numbers_and_their_floats_are_one_id_but_codes_stay_apart():
    assert Vocabulary().numbers(["3", "3.0", "-4.0", "-4", "007", "7", "1.10", "1.1"]).tolist() == [
        0,
        0,
        1,
        1,
        2,
        3,
        4,
        5,
    ]


def test_ratings_and_labels_that_were_saved_as_floats(capsys):
    pairs = [(user, item) for user in range(9) for item in range(9)]
    write("a.csv", ["user,item,rating", *(f"{user},{item},{item % 5}" for user, item in pairs[::2])])
    write("b.csv", ["user,item,rating", *(f"{user}.0,{item}.0,3" for user, item in pairs[1::2])])
    assert quick(train_autoencoder)("--train_data a.csv --test_data b.csv --predict b.csv")["test"]["unseen"] == 0
    assert {row["note"] for row in table()} == {""}

    grades = {"ja": "1", "nein": "-1", "也许": "other"}
    for script, rows in ((train_textnas, sentence_rows(0)), (train_graph, molecule_rows(0))):
        starts = [row.rpartition(",")[0] for row in rows]
        labels = list(grades.values()) * 2 + ["other"] * 7
        for name, ending in (("a.csv", ""), ("b.csv", ".0")):
            spelled = [label + ending * (label != "other") for label in labels] * 20
            write(name, [rows[0], *map(",".join, zip(starts[1:], spelled, strict=False))])
        summary = quick(script)("--train_data a.csv --valid_data a.csv --test_data b.csv --restart --output_dir out")
        assert summary["test"] == summary["valid"]
        assert len(np.ravel(load()["encoders"]["classes"])) == 3
        Path("out").rename(script.__name__)
    assert "does not have" not in said(capsys)


@pytest.mark.parametrize("script", [train_autoencoder, train_ads_mlp])
def test_a_warm_start_knows_its_rows_when_their_ids_have_become_floats(script, capsys):
    rows = ["user_id,item_id,label", *(f"{n // 20},{n % 20},{n % 7 % 2}" for n in range(400))]
    flags = f"--train_data {write('a.csv', rows)} --split last --restart"
    flags += " --stack false" * (script is not train_autoencoder)  # for a network with embeddings
    quick(script)(f"{flags} --valid_fraction 0")
    before = load()["model"]
    write("a.csv", [rows[0], *(row.replace(",", ".0,") for row in rows[1:])])
    frozen = "--lr 0" if script is train_autoencoder else "--rateOfLearning 0"
    quick(script)(f"{flags} --init_from out/best.pt {frozen}")
    assert "of 40 rows to hold out, 0 are new" in said(capsys)
    name = "encode_w.0" if script is train_autoencoder else "fields.weight"
    assert torch.equal(load()["model"][name], before[name])


def part(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)


def test_a_folder_gives_its_parts_and_nothing_else():
    part("log/day=007/000000_0", x=[1])
    part("log/day=8/a.parquet", x=[2.5])
    part("log/day=8/_temporary/0/a.parquet", x=[9])
    part("log/late.parquet", x=[3])
    write("log/notes.txt", ["x", "9"])
    write("log/_SUCCESS", [])
    assert cells("log") == {"x": ["1", "2.5", "3"], "day": ["007", "8", ""]}
    Path("log/_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta table"):
        cells("log")

    part("flat/a.parquet", x=[1])
    part("flat/b_1", x=[2])
    write("flat/notes.txt", ["two parts"])
    assert cells("flat") == {"x": ["1", "2"]}

    for name in ("a.csv", "000001_0", "backup2", "lr=0.1/metrics.csv"):
        write(f"texts/{name}", ["x,y", f"{name},1"])
    save_sheet([["code", "meaning"], [1, "a long story"]])
    Path("t.xlsx").rename("texts/codebook.xlsx")
    assert cells("texts")["x"] == ["000001_0", "a.csv"]


def save_sheet(rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    book.save("t.xlsx")


def edit_workbook(old, new):
    with zipfile.ZipFile("t.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile("t.xlsx", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def test_merged_cells_and_escapes_in_a_workbook():
    rows = [
        ["Sales"],
        ["shop", "note", "price"],
        ["a", "one_x000D_\ntwo", 1],
        [None, "tile_x0256_y", 2],
        ["Total", None, 3],
    ]
    save_sheet(rows, merged=["A1:C1", "A3:A4", "A5:B5"])
    assert cells("t.xlsx") == {"shop": ["a", "a"], "note": ["one\ntwo", "tile_x0256_y"], "price": ["1", "2"]}


def test_a_formula_needs_its_saved_value():
    save_sheet([["x", "y"], [1, "=A2-1"]])
    for old, new in ((b"<v />", b"<v>0</v>"), (b' fullCalcOnLoad="1"', b"")):
        with pytest.raises(InputError, match=r"formula in B2 has no saved value\. Open the file"):
            cells("t.xlsx")
        edit_workbook(old, new)
    assert cells("t.xlsx") == {"x": ["1"], "y": ["0"]}


def test_json_lines_may_start_with_an_empty_object():
    assert cells(write("t.jsonl", ["{}", '{"x": 1, "y": 2}'])) == {"x": ["", "1"], "y": ["", "2"]}
    texts = quick(train_textnas)
    texts(f"--train_data {write('a.csv', sentence_rows(0))}")
    texts("--predict " + write("t.jsonl", ["{}", '{"text": "great, film"}']))
    assert [row["text"] for row in table()] == ["", "great, film"]
