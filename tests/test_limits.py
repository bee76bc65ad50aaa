"""Small files that would take hours or all memory are refused, with the limit named."""

import gzip
from pathlib import Path

import pytest

import train_ads_mlp
import train_autoencoder
import train_autofis
import train_graph
import train_textnas
from common.errors import InputError
from common.regression.reading import read_table
from common.tables.options import ReadOptions
from common.tables.text import TextFile
from common.upstream import config
from tests.helpers import runner, write

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.parametrize("script", [train_autoencoder, train_ads_mlp, train_autofis, train_textnas, train_graph])
def test_a_small_archive_of_a_billion_blank_lines_is_refused(script, capsys):
    Path("blank.csv.gz").write_bytes(gzip.compress(b"\n" * 10**6) * 1000)
    runner(script)("--train_data blank.csv.gz", status=2)
    assert "line 1: more than the limit of 2,000,000 blank lines" in capsys.readouterr().err


@pytest.mark.parametrize("blank", ["", " ", ",,", "\t"])
def test_only_blank_lines_in_a_row_count(blank):
    path = Path("rows.csv")
    gap = f"{blank}\n" * 2_000_000
    path.write_text(f"a\n{gap}b\n{gap}")
    assert b"".join(TextFile(path).blocks(1 << 16)) == path.read_bytes()
    path.write_text(f"a\n{gap}b\n{gap}{blank}\n")
    with pytest.raises(InputError, match=r"line 2000003: more than the limit"):
        list(TextFile(path).blocks(1 << 16))


@pytest.mark.parametrize("form", ["{{a: {0}, b: {0}}}", "{{<<: [{0}, {0}]}}"])
def test_nested_aliases_are_refused(form):
    levels = [f"k{n}: &k{n} {form.format(f'*k{n - 1}')}" for n in range(1, 41)]
    with pytest.raises(InputError, match=r"has 80 aliases .* limit is 20"):
        config.read(write("c.yaml", ["k0: &k0 {x: 1}", *levels]))


def test_a_few_aliases_are_expanded():
    path = write("c.yaml", ["train: &shared {batch_size: 8}", "test: {<<: *shared, seed: 1}"])
    assert config.read(path) == {"train.batch_size": 8, "test.batch_size": 8, "test.seed": 1}


def test_autofis_refuses_too_many_fields_and_its_advice_works(capsys):
    header = ",".join(["label", *(f"c{n}" for n in range(1001))])
    rows = [",".join([str(n % 2), *["ab"[n % 2]] * 1001]) for n in range(40)]
    write("wide.csv", [header, *rows])
    run = runner(train_autofis)
    run("--train_data wide.csv", status=2)
    assert "limit is 1,000 fields. Leave columns out with --ignore" in capsys.readouterr().err
    assert run("--train_data wide.csv --ignore c5-c1000 --epochs 1")["status"] == "finished"


def test_the_gp_counts_columns_before_it_reads_them():
    def wide_table(columns):
        header = ",".join(f"c{n}" for n in range(columns))
        return write("wide.csv", [header, *("0," * (columns - 2) + f"{n},{2 * n}" for n in range(5))])

    assert read_table(wide_table(2000), ReadOptions()).x.tolist() == [[0], [1], [2], [3], [4]]
    with pytest.raises(InputError, match="2,001 columns, and the limit is 2,000"):
        read_table(wide_table(2001), ReadOptions())
