"""Which labels are one class, and which inputs are told apart."""

import pytest

import train_graph
import train_textnas
from tests.helpers import column, load, quick, said, write
from tests.trainers import molecule_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

texts = quick(train_textnas)
molecules = quick(train_graph)


def test_grades_may_be_classes_or_numbers(capsys):
    rows = [f"{row.split(',')[1]},{n % 5}" for n, row in enumerate(molecule_rows(0)[1:])]
    data = f"--train_data {write('a.csv', ['smiles,grade', *rows])}"
    molecules(data, 2)
    assert "whole numbers 0 to 4, which could be classes. Set --task" in said(capsys)
    assert "accuracy" in molecules(f"{data} --task classification")["valid"]
    assert "rmse" in molecules(f"{data} --task regression --restart")["valid"]
    assert "rmse" in molecules(f"{data} --restart --init_from out/best.pt")["valid"]
    write("a.csv", ["smiles,grade", *(f"{row[:-1]}{n % 2}" for n, row in enumerate(rows))])
    assert "accuracy" in molecules(f"{data} --restart --init_from out/best.pt")["valid"]


STEREO = {
    "centre": ("{}C[C@H](N)C(=O)O", "{}C[C@@H](N)C(=O)O", "OC(=O)[C@@H](N)C{}"),
    "double bond": ("{}C/C=C/F", "{}C/C=C\\F", "F/C=C/C{}"),
    "ring": ("{}C[C@H]1CC[C@H](O)CC1", "{}C[C@H]1CC[C@@H](O)CC1", "O[C@H]1CC[C@H](C{})CC1"),
}


@pytest.mark.parametrize("kind", STEREO)
def test_stereoisomers_are_told_apart_however_they_are_written(kind):
    one, other, _ = STEREO[kind]
    chains = ["C" * size + middle for size in range(1, 7) for middle in ("", "O", "N", "S")]
    rows = [f"{form.format(chain)},{y}" for chain in chains for form, y in ((one, 0.5), (other, 1.5))]
    molecules(f"--train_data {write('a.csv', ['smiles,y', *rows])} --task regression --max_epoch 60 --blend false")
    molecules(f"--predict {write('new.csv', ['smiles', *(form.format('C' * 7) for form in STEREO[kind])])}")
    first, second, first_again = column()
    assert first == pytest.approx(first_again, abs=1e-5)
    assert second - first > 0.5


def test_labels_that_differ_only_in_their_spelling_are_one_class():
    header, *rows = sentence_rows(0)
    respelled = [row.replace(",ja", ",Ja").replace(",nein", ",nein.") for row in rows[:20]]
    texts(f"--train_data {write('a.csv', [header, *respelled, *rows[20:]])}")
    assert load()["encoders"]["classes"] == ["ja", "nein", "也许"]
