"""The texts that people bring to TextNAS, and its kernels beside the plain torch operations."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import train_textnas as trainer
from common.kernels import ragged
from common.kernels.dropout import dropout
from common.sentences.reading import read_trees
from common.sentences.scores import score
from common.sentences.texts import tokenise
from common.tables.text import TextFile
from tests.helpers import load, runner, table, write
from tests.trainers import sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
ROWS = sentence_rows(0)
PAIRS = [row.split(",")[1:] for row in ROWS[1:]]
SMALL = "--child_out_filters 16 --child_num_layers 3 --num_epochs 1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The flag that names a model of ROWS."""
    place = tmp_path_factory.mktemp("trained")
    run(f"--train_data {write(place / 'a.csv', ROWS)} {SMALL} --output_dir {place}/out")
    return f"--checkpoint {place}/out"


def data(name, lines, flags=""):
    args = trainer.parse_flags(["--train_data", write(name, lines), *flags.split()])
    return trainer.load_data(args, None, {})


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
    assert found.fingerprints == data("plain.csv", ROWS).fingerprints


@pytest.mark.parametrize(
    "name, lines, flags, message",
    [
        ("a.txt", ["__label__a x", "__label__a __label__b y"], "", "line 2: 2 labels"),
        ("a.jsonl", ['{"text": "x", "label": ["a", "b"]}'], "", "line 1: the label must be one value"),
        ("a.jsonl", ['{"text": "x", "label": "a"}', "{oops"], "", "line 2: expected one JSON object"),
        ("a.jsonl", ["// exported", '{"text": "x", "label": "a"}'], "", "line 1: expected one JSON object"),
        ("a.jsonl", ['{"words": "x", "label": "a"}'], "", "--text_column"),
        ("a.txt", ["(2 (2 a) (3 b))", "(2 (2 a)"], "", "line 2: a bracket is never closed"),
        ("a.txt", ["(2 (2 a) (3 b)))"], "", "line 1: expected"),
        ("a.txt", [f"word{n} and more" for n in range(50)], "", "--format labelled"),
        ("a.csv", ["text,colour,size", *(f"words {n},c{n % 2},s{n % 3}" for n in range(9))], "", "--label_column"),
        ("a.csv", ["text,label", "a,x", "b,x"], "", "1 labels on 2 rows"),
        ("a.csv", ROWS, "--text_column text --label_column 2", "column text two roles"),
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
    assert tokenise(raw) == tokens.split()


def test_trees_keep_odd_words_and_any_number_of_children():
    (tree,) = read_trees(TextFile(Path(write("tree.txt", ["(3 (2 (2 8\xa01/2)) (1 {)", "", " (4 b))"]))))
    assert tree.leaves == ["8\xa01/2", "-LCB-", "b"]
    assert tree.phrases == [(0, 1, "2"), (0, 1, "2"), (1, 1, "1"), (2, 1, "4"), (0, 3, "3")]


def test_of_json_keys_that_look_alike_the_last_is_read():
    ids = {"_id": {"$oid": "a"}, "id": 1}
    records = [ids | {"text": text, "label": label} for text, label in PAIRS]
    found = data("a.jsonl", map(json.dumps, records))
    assert found.encoders["schema"]["keys"] == {"text": "text", "label": "label", "id": "id"}


@pytest.mark.parametrize("split, held_trees", [("random", [3, 14, 26, 35, 69, 71, 82, 88]), ("last", range(90, 100))])
def test_whole_trees_are_held_out_before_the_vocabulary_is_made(split, held_trees):
    trees = [f"({n % 5} (2 first{n}) (1 second{n}))" for n in range(100)]
    found = data("trees.txt", trees, f"--split {split}")
    held_words = {f"first{n}" for n in held_trees} | {f"second{n}" for n in held_trees}
    assert found.valid.texts.word_counts().keys() == held_words
    assert not held_words & set(found.encoders["vocabulary"])
    assert len(found.valid) == len(held_trees)
    assert len(found.train) == 3 * (100 - len(held_trees))


def test_new_texts_are_labelled_in_order_whatever_they_hold(capsys):
    rows = [*ROWS, "e,,ja", "u,no label,", "l," + "long " * 900 + ",ja"]
    run(f"--train_data {write('a.csv', rows)} {SMALL} --num_epochs 8")
    printed = capsys.readouterr()
    assert "skipped 1 empty texts, and 1 without a label" in printed.err
    assert ", 1 of them cut to 64" in printed.out
    assert [row["class"] for row in table("out/classes.csv")] == ["ja", "nein", "也许"]

    run(f"--predict {write('new.txt', ['so, GREAT, yes', '', 'awful ' * 99, 'unheard-of', '=middling'])}")
    great, empty, long, unknown, formula = table()
    assert [row["prediction"] for row in (great, empty, long)] == ["ja", "", "nein"]
    assert [row["note"] for row in (great, empty, long)] == ["", "empty text", "cut to 64 tokens"]
    assert formula["text"] == "'=middling"
    assert sum(float(unknown[name]) for name in ("p_ja", "p_nein", "p_也许")) == pytest.approx(1)

    capsys.readouterr()
    run(f"--predict {write('new.csv', ['label,text', 'ja,great', 'other,great'])}")
    printed = capsys.readouterr()
    assert re.search("^accuracy=0.5 macro_f1=0.66667 ", printed.out, re.MULTILINE)  # the baseline's scores come later
    assert "1 texts have a label that training never saw" in printed.err


@pytest.mark.parametrize(
    "lines, flags",
    [
        (["id,feedback", '1,"Great film, loved it"'], ""),
        (["text,remark,n", 'other,"Great film, loved it",1'], "--text_column remark"),
        (["Great film, loved it"], ""),
    ],
)
def test_a_file_to_predict_may_have_other_columns(trained, lines, flags):
    run(f"{trained} --predict {write('new.csv', lines)} {flags}")
    assert [row["text"] for row in table()] == ["Great film, loved it"]


def test_labels_that_are_binary_already_stay_so():
    found = data("a.csv", ["text,label", *(f"word{n},{n % 2}.0" for n in range(40))], "--is_binary --valid_fraction 0")
    assert found.encoders["counts"] == [20, 20]


def test_a_class_of_a_run_without_label_rules_is_never_a_missing_label(capsys):
    rows = ["text,label", *(f"{text},{'NA' if label == 'ja' else 'EU'}" for text, label in PAIRS)]
    run(f"--train_data {write('a.csv', rows)} {SMALL}")
    capsys.readouterr()
    run("--predict a.csv")
    expected = capsys.readouterr().out
    assert "  NA: texts=" in expected
    saved = load() | {"format_version": 1}
    saved["partner"]["sharpnesses"] = saved["partner"].pop("calibration")
    del saved["encoders"]["schema"]["label_rules"], saved["encoders"]["schema"]["more_text"]
    torch.save(saved, "out/best.pt")
    run("--predict a.csv")
    assert capsys.readouterr().out == expected


def test_cudnn_is_deterministic_only_while_training(monkeypatch):
    seen = set()
    compute_loss = trainer.compute_loss

    def noting(*given):
        seen.add(torch.backends.cudnn.deterministic)
        return compute_loss(*given)

    monkeypatch.setattr(trainer, "compute_loss", noting)
    run(f"--train_data {write('a.csv', ROWS)} {SMALL} --blend false")
    assert seen == {True}
    assert not torch.backends.cudnn.deterministic


@pytest.mark.parametrize(
    "flags, steps",
    [
        ("--evals_per_epoch 2", [2, 3, 5, 6, 8, 9]),
        ("--evals_per_epoch 7", [1, 2, 3, 4, 5, 6, 7, 8, 9]),
        ("--evals_per_epoch 2 --eval_every_epochs 2", [5, 6, 8, 9]),
    ],
)
def test_when_validations_are(flags, steps):
    flags += " --num_epochs 3 --batch_size 70 --blend false --upstream_reports"
    run(f"--train_data {write('a.csv', ROWS)} {SMALL} {flags}")
    assert [int(row["step"]) for row in table("out/metrics.csv")] == steps
    assert load("model.pth")["epoch"] == 3


def test_macro_f1():
    logits = torch.eye(4)[[0, 0, 1, 1, 1]]
    scores = score(logits, torch.tensor([0, 1, 1, 1, 2]))
    assert scores["accuracy"] == pytest.approx(3 / 5)
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)


@pytest.mark.parametrize("header", [[], ["4 3"]])
def test_word_vectors_of_any_width(header, capsys):
    vectors = write("v.vec", [*header, "Great 1 2 3 ", "at name@x . 7 7 7", "great 4 5 6", "unused 0 0 0"])
    flags = f"--train_data {write('a.csv', ROWS)} {SMALL} --embedding_path {vectors} --child_lr_max 0 --child_lr_min 0"
    for lowercase, expected in ((True, [1, 2, 3]), (False, [4, 5, 6])):
        run(f"{flags} --lowercase {lowercase} --restart --stop_after_steps 1", 75)
        run(f"{flags} --lowercase {lowercase}")
        saved = load()
        row = saved["encoders"]["vocabulary"].index("great")
        assert saved["model"]["embedding.weight"][row].tolist() == expected
    assert "3-wide vectors for 1 of" in capsys.readouterr().out
    write(vectors, ["a 1 2 3", "great 1 2"])
    run(f"{flags} --restart", 2)
    assert "line 2: expected a word and 3 numbers" in capsys.readouterr().err


def test_a_warm_start_matches_words_and_classes():
    run(f"--train_data {write('a.csv', ROWS)} {SMALL}")
    before = load()
    new_rows = [f"n{n},aardvark {n},first" for n in range(9)]
    more = write("b.csv", ROWS + new_rows)
    run(f"--train_data {more} {SMALL} --restart --init_from out/best.pt --child_lr_max 0 --child_lr_min 0")
    after = load()
    for name, ids, item in (
        ("embedding.weight", "vocabulary", "great"),
        ("linear_out.weight", "classes", "ja"),
        ("linear_out.bias", "classes", "ja"),
    ):
        old = before["encoders"][ids].index(item)
        new = after["encoders"][ids].index(item)
        assert torch.equal(before["model"][name][old], after["model"][name][new])
    assert "aardvark" in after["encoders"]["vocabulary"] and "first" in after["encoders"]["classes"]


def test_sst_has_its_published_counts(real_data):
    trees = real_data / "sst/trees"
    flags = f"--train_data {trees}/train.txt.gz --valid_data {trees}/dev.txt --test_data {trees}/test.txt"
    found = trainer.load_data(trainer.parse_flags(["--preset", "paper", *flags.split()]), None, {})
    assert found.train.texts.whole.sum() == 6920
    assert len(found.valid) == 872
    assert len(found.test) == 1821


# -------------------------------------------------------------------------------------------------------- kernels

LIMIT = 6
CHANNELS = 8
LENGTHS = torch.tensor([2, 6, 1, 3, 2, 5])
REAL = torch.arange(LIMIT) < LENGTHS[:, None]


def assert_same_as_plain(kernel, plain, parameters=(), limit=LIMIT):
    """`kernel` takes the real tokens (T, C) and their layout, and `plain` the padded batch (B, C, L)."""
    x = torch.randn(int(REAL.sum()), CHANNELS, dtype=torch.float64, requires_grad=True)
    padded = x.new_zeros(*REAL.shape, CHANNELS)
    padded[REAL] = x
    found = kernel(x, ragged.Layout(LENGTHS, limit, padding_in_norm=True, device=x.device))
    expected = plain(F.pad(padded.mT, (0, limit - LIMIT))).mT[:, :LIMIT][REAL]
    torch.testing.assert_close(found, expected)
    inputs = [x, *parameters]
    direction = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, direction),
        torch.autograd.grad(expected, inputs, direction),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(
    "width, options",
    [
        (1, {}),
        (3, {}),
        (5, {}),
        (7, {}),
        (9, {}),
        (4, {}),
        (3, {"dilation": 2}),
        (2, {"dilation": 3}),
        (3, {"groups": 2}),
    ],
)
def test_the_convolution_is_torchs(width, options):
    conv = nn.Conv1d(CHANNELS, CHANNELS, width, padding="same", **options).double()
    assert_same_as_plain(lambda x, layout: ragged.convolve(conv, x, layout), conv, conv.parameters())


@pytest.mark.parametrize("kind, plain", [(ragged.AveragePool, F.avg_pool1d), (ragged.MaxPool, F.max_pool1d)])
@pytest.mark.parametrize("limit", [LIMIT, LIMIT + 3])
def test_the_pooling_is_torchs(kind, plain, limit):
    assert_same_as_plain(kind(), lambda x: plain(x, 3, stride=1, padding=1), limit=limit)


def test_the_attention_is_torchs():
    heads = 2
    project = nn.Linear(CHANNELS, 3 * CHANNELS).double()

    def plain(x):
        qkv = project(x.mT).unflatten(2, (3, heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, REAL[:, None, None])
        return attended.mT.flatten(1, 2)

    assert_same_as_plain(lambda x, layout: ragged.attend(project(x), layout, heads), plain, project.parameters())


@pytest.mark.parametrize("options", [{}, {"num_layers": 2}, {"bias": False}])
def test_the_gru_is_torchs(options):
    gru = nn.GRU(CHANNELS, CHANNELS, bidirectional=True, **options).double()

    def plain(x):
        packed, _ = gru(pack_padded_sequence(x.mT, LENGTHS, batch_first=True, enforce_sorted=False))
        states, _ = pad_packed_sequence(packed, batch_first=True)
        return states.unflatten(2, (2, -1)).sum(2).mT

    assert_same_as_plain(lambda x, layout: ragged.summed_gru(gru, x, layout), plain, gru.parameters())


@pytest.mark.parametrize("value", [0.0, 1.5])
def test_the_batch_norm_is_torchs_on_the_padded_batch(value):
    norm = ragged.Norm(CHANNELS).double()
    ours = norm.bn
    nn.init.normal_(ours.weight)
    nn.init.normal_(ours.bias)
    theirs = copy.deepcopy(ours)
    assert_same_as_plain(
        lambda x, layout: norm(x, layout, value)[0],
        lambda x: theirs(x.masked_fill(~REAL[:, None], value)),
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_dropout_keeps_its_share_and_the_mean():
    dropped = dropout(torch.ones(999, 101), 0.2)
    assert float((dropped == 0).float().mean()) == pytest.approx(0.2, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)


def test_new_words_in_a_used_folder_are_named_as_a_change_of_data(capsys):
    write("texts.csv", ROWS)
    run(f"--train_data texts.csv {SMALL}")
    before = Path("out/checkpoint.pt").read_bytes()
    write("texts.csv", [*ROWS, *(f"new{n},unheard of word{n},ja" for n in range(9))])
    run(f"--train_data texts.csv {SMALL}", status=2)
    assert "differs in the training data" in capsys.readouterr().err
    assert Path("out/checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("name", ["text", "Our Words"])
def test_a_single_column_to_predict_is_read_whole(name):
    data = write("texts.csv", [f"id,{name},label", *ROWS[1:]])
    run(f"--train_data {data} {SMALL}")
    cases = [
        ([name, "great film", "awful film"], ["great film", "awful film"]),
        ([name.upper(), "so, great", "so, awful"], ["so, great", "so, awful"]),
        ([f'"{name}"', '"so, ""great"""', "a bit awful; yes"], ['so, "great"', "a bit awful; yes"]),
        ([name, f"id,{name}", "1,great film", "2,awful film"], ["great film", "awful film"]),  # a title
    ]
    for lines, texts in cases:
        run(f"--predict {write('new.csv', lines)}")
        assert [row["text"] for row in table()] == texts
