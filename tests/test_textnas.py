"""The texts that people bring to TextNAS."""

import json
from pathlib import Path

import pytest
import torch

import train_textnas as trainer
from tests.helpers import load, runner, table, write
from tests.trainers import sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
ROWS = sentence_rows(0)
PAIRS = [row.split(",")[1:] for row in ROWS[1:]]
SMALL = "--child_out_filters 16 --child_num_layers 3 --num_epochs 1"


def data(name, lines, flags=""):
    return trainer.load_data(trainer.parse_flags(["--train_data", write(name, lines), *flags.split()]), {})


@pytest.mark.parametrize(
    "name, header, line",
    [
        ("a.tsv", [], lambda text, label: f"{label}\t{text}"),
        ("a.txt", [], lambda text, label: f"{text}\t{label}"),
        ("a.txt", [], lambda text, label: f"{text};{label}"),
        ("a.txt", [], lambda text, label: f'{label},"{text}"'),
        ("a.csv", ["Mood;Words"], lambda text, label: f'{label};"{text}"'),
        ("a.txt", ["text,label"], lambda text, label: f"{text},{label}"),
        ("a.jsonl", [], lambda text, label: json.dumps({"Sentence": text, "label": [label], "n": 1})),
        ("a.txt", [], lambda text, label: f"{label} {text}"),
        ("a.train", [""], lambda text, label: f"__label__{label} {text}"),
        ("a.txt", [], lambda text, label: f"{text} __label__{label}"),
    ],
)
def test_every_format_gives_the_same_texts(name, header, line):
    found = data(name, header + [line(*pair) for pair in PAIRS])
    assert found.train.texts.fingerprint() == data("plain.csv", ROWS).train.texts.fingerprint()


@pytest.mark.parametrize(
    "name, lines, flags, message",
    [
        ("a.txt", ["__label__a x", "__label__a __label__b y"], "", "line 2: 2 labels"),
        ("a.jsonl", ['{"text": "x", "label": ["a", "b"]}'], "", "line 1: the label must be one value"),
        ("a.jsonl", ['{"text": "x", "label": "a"}', "{oops"], "", "line 2"),
        ("a.jsonl", ['{"words": "x", "label": "a"}'], "", "--text_column"),
        ("a.txt", ["(2 (2 a) (3 b))", "(2 (2 a)"], "", "line 2: a bracket is never closed"),
        ("a.txt", ["(2 (2 a) (3 b)))"], "", "line 1: expected"),
        ("a.txt", [f"word{n} and more" for n in range(50)], "", "--format labelled"),
        ("a.csv", ["text,colour,size", *(f"words {n},c{n % 2},s{n % 3}" for n in range(9))], "", "--label_column"),
        ("a.csv", ["text,label", "a,x", "b,x"], "", "1 labels"),
        ("a.json", ["[", '{"text": "x", "label": "a"}', "]"], "", "not one object a line"),
        ("a.csv", ROWS, "--is_binary", "labels 0 to 4"),
    ],
)
def test_bad_input_is_named(name, lines, flags, message, capsys):
    run(f"--train_data {write(name, lines)} {flags}", 2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "raw, tokens",
    [
        ("It\u2019s well-made, isn't it?", "It 's well-made , is n't it ?"),
        ("$3.50 (really)...<br />no", "$ 3.50 -LRB- really -RRB- ... no"),
        ("很好看ok", "很 好 看 ok"),
        ("बहुत अच्छा!", "बहुत अच्छा !"),
        ("cafe\u0301 👍👍", "café 👍 👍"),
    ],
)
def test_tokenising(raw, tokens):
    assert trainer.tokenise(raw) == tokens.split()


def test_trees_keep_odd_words_and_any_number_of_children():
    (tree,) = trainer.read_trees(Path(), enumerate(["(3 (2 (2 8\xa01/2)) (1 {)", "", " (4 b))"]))
    assert tree.leaves == ["8\xa01/2", "-LCB-", "b"]
    assert tree.phrases == [(0, 1, "2"), (0, 1, "2"), (1, 1, "1"), (2, 1, "4"), (0, 3, "3")]


@pytest.mark.parametrize("split", ["random", "last"])
def test_whole_trees_are_held_out_before_the_vocabulary_is_made(split):
    found = data("trees.txt", [f"({n % 5} (2 first{n}) (1 second{n}))" for n in range(100)], f"--split {split}")
    held = found.valid.texts.word_counts().keys()
    assert 0 < len(held) == 2 * len(found.valid) < 40 and not held & set(found.encoder["vocabulary"])
    assert len(found.train) == 3 * (100 - len(found.valid)) and (split == "random" or "first99" in held)


def test_new_texts_are_labelled_in_order_whatever_they_hold(capsys):
    rows = [*ROWS, "e,,ja", "u,no label,", "l," + "long " * 900 + ",ja"]
    run(f"--train_data {write('a.csv', rows)} {SMALL} --num_epochs 8")
    printed = capsys.readouterr()
    assert "1 empty texts, and 1 without a label" in printed.err and "1 of them cut to 64" in printed.out
    assert sorted(row["class"] for row in table("out/classes.csv")) == ["ja", "nein", "也许"]
    run(f"--predict {write('new.txt', ['so, GREAT, yes', '', 'awful ' * 99, 'unheard-of', '=middling'])}")
    found = table()
    assert [row["prediction"] for row in found[:3]] == ["ja", "", "nein"] and found[4]["text"] == "'=middling"
    assert [row["note"] for row in found[:3]] == ["", "empty text", "cut to 64 tokens"]
    assert sum(float(value) for name, value in found[3].items() if name.startswith("p_")) == pytest.approx(1)
    run(f"--predict {write('new.csv', ['label,text', 'ja,great', 'other,great'])}")
    assert "accuracy=0.5" in (printed := capsys.readouterr()).out and "never saw" in printed.err


@pytest.mark.parametrize(
    "lines, flags",
    [
        (["id,feedback", '1,"Great film, loved it"'], ""),
        (["text,remark,n", 'other,"Great film, loved it",1'], "--text_column remark"),
        (["Great film, loved it"], ""),
    ],
)
def test_a_file_to_predict_may_have_other_columns(lines, flags):
    run(f"--train_data {write('a.csv', ROWS)} {SMALL}")
    run(f"--predict {write('new.csv', lines)} {flags}")
    assert [row["text"] for row in table()] == ["Great film, loved it"]


def test_labels_that_are_binary_already_stay_so():
    found = data("a.csv", ["text,label", *(f"word{n},{n % 2}.0" for n in range(40))], "--is_binary --valid_fraction 0")
    assert found.encoder["counts"] == [20, 20]


def test_macro_f1():
    logits = torch.eye(4)[[0, 0, 1, 1, 1]]
    scores = trainer.score(logits, torch.tensor([0, 1, 1, 1, 2]))
    assert (scores["accuracy"], scores["macro_f1"]) == pytest.approx((3 / 5, (2 / 3 + 2 / 3 + 0) / 3))


@pytest.mark.parametrize("header", [[], ["4 3"]])
def test_word_vectors_of_any_width(header, capsys):
    vectors = write("v.vec", [*header, "Great 1 2 3 ", "at name@x . 7 7 7", "great 4 5 6", "unused 0 0 0"])
    flags = f"--train_data {write('a.csv', ROWS)} {SMALL} --embedding_path {vectors} --child_lr_max 0 --child_lr_min 0"
    for lowercase, expected in ((True, [1, 2, 3]), (False, [4, 5, 6])):
        run(f"{flags} --lowercase {lowercase} --restart --stop_after_steps 1", 75)
        run(f"{flags} --lowercase {lowercase}")
        assert load()["model"]["embedding.weight"][load()["encoders"]["vocabulary"].index("great")].tolist() == expected
    assert "3-wide vectors for 1 of" in capsys.readouterr().out
    write(vectors, ["a 1 2 3", "great 1 2"])
    run(f"{flags} --restart", 2)
    assert "line 2" in capsys.readouterr().err


def test_a_warm_start_matches_words_and_classes():
    run(f"--train_data {write('a.csv', ROWS)} {SMALL}")
    before, more = load(), write("b.csv", [*ROWS, *(f"n{n},aardvark {n},first" for n in range(9))])
    run(f"--train_data {more} {SMALL} --restart --init_from out/best.pt --child_lr_max 0 --child_lr_min 0")
    for name, ids, item in (("embedding.weight", "vocabulary", "great"), ("linear_out.weight", "classes", "ja")):
        old, new = (saved["encoders"][ids].index(item) for saved in (before, load()))
        assert old != new and torch.equal(before["model"][name][old], load()["model"][name][new])


def test_dropout_keeps_its_share_and_the_mean():
    dropped = trainer.dropout(torch.ones(999, 101), 0.2)
    assert (float((dropped == 0).float().mean()), float(dropped.mean())) == pytest.approx((0.2, 1), abs=0.01)


def test_sst_has_its_published_counts(real_data):
    trees = real_data / "sst/trees"
    flags = (
        f"--preset paper --train_data {trees}/train.txt.gz --valid_data {trees}/dev.txt --test_data {trees}/test.txt"
    )
    found = trainer.load_data(trainer.parse_flags(flags.split()), {})
    assert (found.train.texts.whole.sum(), len(found.valid), len(found.test)) == (6920, 872, 1821)
