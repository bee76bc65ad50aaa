"""Tables as people save them."""

import csv
import gzip
import random

import numpy as np
import pytest

from common import cli
from common.errors import InputError
from common.tables import dialect, options, text
from common.tables.cells import Vocabulary
from common.tables.table import Table

NAMES = ["user", "item", "rating"]
ROWS = [["007", "Amélie", "4.5"], ["7", "NA", "-1"], ["12345678901234567890", "x" * 70, "1234.5"], ["7", "b", "0"]]
EXPECTED = [(user, item, float(rating)) for user, item, rating in ROWS]


def table(rows=ROWS, names=NAMES, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in [names] * bool(names) + rows)


def flags(words=""):
    parser = cli.Parser("test", None, {}, {})
    options.add_flags(parser.group)
    return options.pick(options.ReadOptions, parser.parse(words.split()))


def read(path, content=None, words="", schema=NAMES):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows, ids = [], Vocabulary()
    for chunk in Table(path, flags(words), NAMES).chunks(schema, [0, 1, 2]):
        users, items = ids.encode(chunk, 0), ids.encode(chunk, 1)
        names = [*ids.ids, ""]
        rows += [(names[u], names[i], r) for u, i, r in zip(users, items, chunk.numbers(2), strict=True)]
    return rows


FORMS = {
    "clean": table(),
    **{name: table(separator=mark) for name, mark in options.DELIMITERS.items()},
    **{f"{name} without header": table(names=None, separator=mark) for name, mark in options.DELIMITERS.items()},
    "lined up": " " + table(separator=" \t  ", end=" \n "),
    "spaces after commas": table(separator=" , "),
    "windows": table(end="\r\n"),
    "old mac": table(end="\r"),
    "no last line end": table()[:-1],
    "blank rows": "\n" + table(end="\n\n  \n,,\n"),
    "bare separators": table() + ",,\n",
    "title": "Ratings, as exported\n\n" + table(),
    "padded title": "Report,,\nMade,2024-01-01,\n" + table(),
    "comments": "# by hand\n" + table(names=None) + "# end\n",
    "excel hint": "sep=;\n" + table(separator=";"),
    "reordered": table([row[::-1] for row in ROWS], ["RATING ", "Item", "user"]),
    "other names": table(names=["a", "b", "c"]),
    "quoted": table([[f'"{cell}"' for cell in row] for row in ROWS], [f'"{name}"' for name in NAMES]),
    "trailing separator": table(end=",\n"),
    "trailing separator in rows": "user,item,rating\n" + table(names=None, end=",\n"),
    "row numbers": table([[str(n), *row] for n, row in enumerate(ROWS)]),
    "joined files": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "decimal commas": table(separator=";").replace("1234.", "1 234.").replace(".", ","),
    "decimal commas between spaces": table(names=None, separator=" ").replace(".", ","),
    "thousands": table().replace("1234.5", '"1,234.5"'),
    "big-endian utf-32": ("\ufeff" + table()).encode("utf-32-be"),
    "gzip": gzip.compress(table().encode()),
    **{name: table(end="\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_bytes", [5, 1 << 20])
def test_every_form_gives_the_clean_result(tmp_path, monkeypatch, form, block_bytes):
    monkeypatch.setattr("common.tables.table.BLOCK_BYTES", block_bytes)
    assert read(tmp_path / "t.csv", FORMS[form]) == EXPECTED


def test_a_folder_of_parts(tmp_path, capsys):
    (tmp_path / "b.TSV.gz").write_bytes(gzip.compress(table(ROWS[2:], None, "\t").encode()))
    for name, content in {"a.csv": table(ROWS[:2]), "part-9": "", "_SUCCESS": "", "README.txt": "hello"}.items():
        (tmp_path / name).write_text(content)
    assert read(tmp_path) == EXPECTED
    assert "4 rows, 2 files" in capsys.readouterr().out


@pytest.mark.parametrize("block_bytes", [5, 1 << 20])
def test_quoted_cells_may_hold_anything(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("common.tables.table.BLOCK_BYTES", block_bytes)
    assert read(tmp_path / "t", table([['"a,""b""\n\nc"', '5" nail', "1"]])) == [('a,"b"\n\nc', '5" nail', 1)]
    assert read(tmp_path / "t", '"a" b\t"c\t1\n') == [('"a" b', '"c', 1)]


def test_missing_numbers(tmp_path):
    rows = read(tmp_path / "t", table([["a", "b", cell] for cell in ("", "NA", "n/a", "NaN", "null", "?")]))
    assert np.isnan([row[2] for row in rows]).all() and len(rows) == 6


@pytest.mark.parametrize(
    ("content", "words", "expected"),
    [
        ("a;b;1,234\n", "--decimal ,", ("a", "b", 1.234)),
        ("a;b;1,234\n", "--decimal .", ("a", "b", 1234)),
        ("1,2,3\n4,5,6\n", "--header", ("4", "5", 6)),
        ("user,item,3\n", "--header false", ("user", "item", 3)),
        ("1,2,3\n4,5,6\n", "--skip_rows 1", ("4", "5", 6)),
        ("a,b^c^1\n", "--delimiter ^", ("a,b", "c", 1)),
        ('"a,b,1\n', "--quotes false", ('"a', "b", 1)),
        ("映画,b,1\n".encode("shift_jis"), "--encoding shift_jis", ("映画", "b", 1)),
    ],
)
def test_flags_override_each_guess(tmp_path, content, words, expected):
    assert read(tmp_path / "t", content, words) == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no data rows"),
        (table([]), "no data rows"),
        (table() + "a,b\n", "line 6: 2 cells"),
        (table() + "a,b,1,2\n", "line 6: 4 cells"),
        ("1,2\n" + table(names=None), "line 1: 2 cells"),
        (table() + '\n"a\nb",c,1\na,b,good\n', "line 9, column 3: 'good'"),
        (table() + "a,b,inf\n", "line 6, column 3"),
        (table() + "a,b,1_0\n", "line 6, column 3"),
        (table() + '"a,b,1\nc,d,2\n', "line 6: a quote"),
        ("a;b;1,234\n", "line 1, column 3.*--decimal"),
        (table().encode() + b"\xff,b,1\n", "line 6: not utf-8"),
        (table().encode("cp1252"), "line 2: not utf-8 text. Set --encoding .* cp1252"),
        (table() + "a,\0,1\n", "line 6: a zero byte"),
        (gzip.compress(table().encode())[:-9], "cut short"),
        (b"PK\3\4", "zip"),
        ('# export\n{"user": 1, "item": 2, "rating": 3}\n', "line 1: expected one JSON object"),
        ('[{"user": 1, "item": 2, "rating": 3}]\n', "JSON"),
        (table([row[:2] for row in ROWS], NAMES[:2]), "cannot find the training data's rating"),
        (table(names=["item", "who", "rating"]), "cannot find the training data's user"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_errors_name_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"t.csv.*{message}"):
        read(tmp_path / "t.csv", content)


def test_the_line_limit(tmp_path):
    with pytest.raises(InputError, match=r"line 1: longer than"):
        read(tmp_path / "t", b"a" * (text.MAX_LINE_BYTES + 1))


def test_ids_are_numbered_exactly_by_first_appearance(tmp_path, monkeypatch):
    monkeypatch.setattr("common.tables.table.BLOCK_BYTES", 30_000)
    draw = random.Random(0)
    for longest in (8, 20):
        ids = ["".join(draw.choices("ab0", k=draw.randint(1, longest))) for _ in range(20_000)]
        (tmp_path / "t").write_text(table([[name, "x"] for name in ids], None))
        vocabulary = Vocabulary(ids[:5:4])
        chunks = Table(tmp_path / "t", flags()).chunks(["", ""], [0])
        numbers = np.concatenate([vocabulary.encode(chunk, 0) for chunk in chunks])
        assert vocabulary.ids == list(dict.fromkeys(ids[:5:4] + ids))
        assert np.array(vocabulary.ids)[numbers].tolist() == ids


def test_mangled_files_give_rows_or_a_clear_error(tmp_path):
    draw, outcomes = random.Random(0), set()
    forms = [form.encode() if isinstance(form, str) else form for form in FORMS.values()]
    for _ in range(1500):
        content = bytearray(draw.choice(forms))
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(content) + 1)
            content[at : at + draw.choice([0, 1, 9, 99])] = draw.choices(
                b'",;\t \n\r:#.1a\xe9\x1f', k=draw.randint(0, 3)
            )
        try:
            outcomes.add(bool(read(tmp_path / "t", content)))
        except InputError as error:
            outcomes.add("error" if str(tmp_path) in str(error) else str(error))
    assert outcomes == {True, "error"}


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_first_cell_may_have_more_lines_than_the_sample(tmp_path, separator):
    long = "a line\n" * 2 * dialect.SAMPLE_LINES + "end"
    content = table([["u", f'"{long}"', "1"], *ROWS], separator=separator)
    assert read(tmp_path / "t.csv", content) == [("u", long, 1), *EXPECTED]


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(tmp_path):
    plain = [["u", "i", "1"]] * 2 * dialect.SAMPLE_LINES
    rows = [["a", '"open', "1"], *plain, ["b", '12"', "2"]]
    assert len(read(tmp_path / "t.tsv", table(rows, separator="\t"))) == len(rows)
    with pytest.raises(InputError, match=f"line {len(plain) + 2}: a quote encloses whole rows"):
        read(tmp_path / "t.tsv", table(plain + rows, separator="\t"))


def test_pandas_numbers_for_columns_are_a_header(tmp_path):
    (path := tmp_path / "frame.csv").write_text("0,1,2,3\n5,1,2,7\n6,1,0,8\n")
    assert Table(path, flags()).sample == (["5", "1", "2", "7"], ["6", "1", "0", "8"])


@pytest.mark.parametrize(
    "other, words, first, warns",
    [("316", "", 1.366, True), ("316", "--decimal ,", 1366, False), ("2,5", "", 1366, False), (".5", "", 1.366, False)],
)
def test_a_point_between_semicolons_that_may_mark_thousands(tmp_path, capsys, other, words, first, warns):
    assert read(tmp_path / "a.csv", f"user;item;rating\na;b;1.366\nc;d;{other}\n", words)[0][2] == first
    assert ("--decimal" in capsys.readouterr().err) == warns


def test_a_doubtful_point_is_noticed_in_any_part_of_a_folder(tmp_path, capsys):
    for name, value in (("a.csv", "1.366"), ("b.csv", "2")):
        (tmp_path / name).write_text(f"user;item;rating\na;b;{value}\nc;d;316\n")
    assert len(read(tmp_path)) == 4
    assert "a.csv: the point" in capsys.readouterr().err


def test_a_long_cell_is_read_whatever_the_callers_csv_limit_which_stays(tmp_path):
    long = "a, " * 100_000 + "z"
    usual = csv.field_size_limit(1000)
    try:
        rows = read(tmp_path / "t", table([*ROWS, ["8", f'"{long}"', "1"]]))
    finally:
        after = csv.field_size_limit(usual)
    assert rows == [*EXPECTED, ("8", long, 1.0)]
    assert after == 1000
    assert usual < text.MAX_LINE_BYTES  # nor did the import raise it
