"""TextNAS: a sentence classifier of convolutions, pooling, GRUs and attention, computed on real tokens only.

Wang et al., AAAI 2020, arXiv:1912.10729; "upstream" is the example in Microsoft NNI, which pads every text to full
length. The results are the same, batch-norm statistics included. The architecture search is not part of this script.

The data is a table or JSON Lines file of texts and labels, lines that start with their label, or sentiment trees.

  python train_textnas.py                            # a demo on generated reviews
  python train_textnas.py --train_data reviews.csv   # the same command resumes a stopped run
  python train_textnas.py --predict new.txt
"""

import copy
import hashlib
import json
import math
import re
import sys
import time
import unicodedata
from argparse import Namespace
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from common import checkpoint, cli, device, dialect, files, folder, log, predictions, ranks, tables, text
from common.errors import InputError
from common.ops import dropout
from common.run import Run

__all__ = ["PUBLISHED", "TextNAS", "main"]

TRAINER = "train_textnas"

# ---------------------------------------------------------------------------------------------- flags and presets

TUNED = {
    "built_in": "compact", "child_num_layers": 3, "child_out_filters": 96, "embedding_size": 128,
    "padding_in_norm": False, "lowercase": True, "subwords": True, "distinct": True, "graded": True,
    "vocabulary_from": "train", "word_dropout": 0.2, "embed_keep_prob": 0.5, "init_range": 0.03, "adam_eps": 1e-8,
    "child_lr_max": 0.003, "child_lr_min": 0.001, "child_l2_reg": 0.0, "average_epochs": 1.0, "eval_batch_size": 256,
    "log_every": 0,  # and for those below, see size_to_data
    **dict.fromkeys("max_input_length min_count batch_size num_epochs child_lr_T_0 evals_per_epoch".split(), "auto"),
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "demo": TUNED | {"num_epochs": 6},
    "tuned": TUNED,
    "upstream": {"valid_fraction": 0.0, "output_dir": "output", "seed": 1234},
    "paper": {"is_binary": True, "child_l2_reg": 1e-6, "child_lr_min": 5e-6, "seed": 1234},  # the SST-2 recipe
}
ALIASES = {"--seed": "--global_seed", "--restart": "--reset_output_dir"}
FORMATS = ["trees", "table", "jsonl", "labelled", "lines"]
MODEL_FLAGS = """child_out_filters child_out_filters_scale output_type is_binary max_input_length lowercase
    subwords""".split()
IDLE_FLAGS = ["child_lr", "checkpoint_dir"]
NO_EFFECT_ON_WEIGHTS = """data_path child_fixed_arc multi_path embedding_path format text_column label_column is_cuda
    fixed_seed load_checkpoint log_every eval_batch_size num_epochs""".split()


def build_parser() -> cli.Parser:
    parser = cli.Parser(TRAINER, __doc__, PRESETS, ALIASES)

    add = parser.group("texts")
    add("--format", choices=FORMATS, help="labelled: a label starts each line; lines: plain text (default: guessed)")
    add("--text_column", metavar="COLUMN", help="by name, by number from 1, or a JSON key (default: guessed)")
    add("--label_column", metavar="COLUMN", help="likewise")
    add("--embedding_path", metavar="FILE", help="word vectors as GloVe, word2vec or fastText text, of any width")
    add("--is_binary", **cli.OFF, help="labels 0 and 1 become 0, 3 and 4 become 1, and 2 is left out")
    add("--graded", **cli.OFF, help="with --is_binary, train on all five labels, as odds of the two classes")
    add("--max_input_length", type=cli.positive, default=64, help="tokens; a longer text is cut")
    add("--min_count", type=cli.positive, default=1, help="rarer words are unknown")
    add("--vocabulary_from", choices=["train", "all"], default="all", help="all: validation and test words too")
    add("--lowercase", **cli.OFF, help="ignore letter case")
    add("--subwords", **cli.OFF, help="a word also has the vectors of its character n-grams, even if unknown")
    add("--distinct", **cli.OFF, help="train once an epoch on a repeated text and label")
    dialect.add_flags(parser.group)

    add = parser.group("model")
    add("--child_fixed_arc", metavar="FILE", help="architecture JSON (default: see --built_in)")
    add("--built_in", choices=list(BUILT_IN), default="published", help="the architecture, unless a file gives it")
    add("--child_num_layers", type=cli.positive, default=24, help="the first N built-in layers; a file has its own")
    add("--child_out_filters", type=cli.positive, default=256, help="width of the layers, a multiple of 4")
    add("--embedding_size", type=cli.positive, default=300, help="width of the word vectors, unless a file gives it")
    add("--init_range", type=cli.nonnegative, default=0.25, help="vectors that no file gives start within this of 0")
    add("--output_type", choices=["avg", "max"], default="avg", help="pooling over the tokens")
    add("--padding_in_norm", **cli.ON, help="batch norm counts the padding up to --max_input_length, as upstream does")
    add("--word_dropout", type=cli.fraction, default=0.0, help="share of training words that are made unknown")
    for place in ("embed", "cnn", "lstm_out", "attention", "final_output"):
        add(f"--{place}_keep_prob", type=cli.share, default=1.0 if "final" in place else 0.8, help="1 - dropout rate")

    add = parser.group("training")
    add("--num_epochs", type=cli.positive, default=10, help="passes over the data")
    add("--batch_size", type=cli.positive, default=128, help="texts per step, over all devices")
    add("--eval_batch_size", type=cli.positive, default=128, help="texts per batch in evaluation")
    add("--child_lr_max", type=cli.nonnegative, default=0.002, help="Adam's rate at the start of each cosine cycle")
    add("--child_lr_min", type=cli.nonnegative, default=0.001, help="the rate towards which a cycle falls")
    add("--child_lr_T_0", type=cli.positive, default=10, help="epochs in the first cycle")
    add("--child_lr_T_mul", type=cli.positive, default=2, help="factor on the length of each further cycle")
    add("--adam_eps", type=cli.share, default=1e-3, help="Adam's epsilon")
    add("--child_l2_reg", type=cli.nonnegative, default=3e-6, help="L2 penalty")
    add("--child_grad_bound", type=cli.nonnegative, default=5.0, help="limit on the norm of each gradient; 0: none")
    add("--average_epochs", type=cli.nonnegative, default=0.0, help="score a moving average of the weights; 0: do not")
    add("--eval_every_epochs", type=cli.positive, default=1, help="epochs between validations")
    add("--evals_per_epoch", type=cli.positive, default=1, help="validations in each such epoch")
    add("--log_every", type=cli.count, default=50, help="steps between lines about one batch; 0: none")

    add = parser.group("upstream's other flags")
    add("--data_path", metavar="DIR", help="holds sst/trees/{train,dev,test}.txt and glove.840B.300d.txt")
    add("--load_checkpoint", **cli.OFF, help="go on from upstream's model.pth in the folder; our runs always go on")
    add("--class_num", type=cli.positive, help="outputs, for labels from 0 (default: as many as there are labels)")
    add("--train_ratio", type=cli.share, default=1.0, help="chance of keeping a training example")
    add("--valid_ratio", type=cli.share, default=1.0, help="chance of keeping a validation example")
    add("--child_out_filters_scale", type=cli.positive, default=1, help="factor on the width")
    add("--multi_path", **cli.GUESSED, help="a layer reads one of the last 5 (default: by the file)")
    add("--is_mask", **cli.ON, help="false leaves attention's padding unzeroed for the next batch norm")
    add("--fixed_seed", **cli.ON, help="make cuDNN deterministic")
    add("--is_cuda", **cli.ON, help="false means --forcecpu")
    add("--child_optim_algo", choices=["adam"], default="adam", help="the only optimizer")
    add("--child_lr_decay_scheme", choices=["cosine"], default="cosine", help="the only schedule")
    for name in IDLE_FLAGS:
        add(f"--{name}", help="does nothing")
    return parser


def parse_flags(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    args = parser.parse(argv)
    if args.train_data and args.data_path:
        parser.error("give only one of --train_data and --data_path")
    upstream = not args.train_data and (args.data_path or args.child_fixed_arc or args.preset in ("upstream", "paper"))
    parser.apply_preset(args, "upstream" if upstream else parser.implied_by_data(args))
    if upstream:
        use_data_path(args, Path(args.data_path or "data"))
    parser.check_data_flags(args)
    if args.child_out_filters * args.child_out_filters_scale % HEADS:
        parser.error(f"--child_out_filters must be a multiple of {HEADS}, the number of attention heads")
    if args.max_input_length != "auto" and args.max_input_length > MAX_TOKENS:
        parser.error(f"--max_input_length is limited to {MAX_TOKENS}")
    if args.child_num_layers > len(BUILT_IN[args.built_in]) and "built_in" not in args.typed:
        args.built_in = "published"
    args.forcecpu |= not (args.is_cuda or args.forcecuda)
    args.restart &= not args.load_checkpoint
    cli.warn_unused(args, " ".join(IDLE_FLAGS))
    cli.warn_unused(args, "graded", not args.is_binary, "without --is_binary")
    return args


def use_data_path(args: Namespace, path: Path) -> None:
    for part, name in (("train", "train"), ("valid", "dev"), ("test", "test")):
        setattr(args, f"{part}_data", getattr(args, f"{part}_data") or str(path / f"sst/trees/{name}.txt"))
    args.data_path, vectors = str(path), path / "glove.840B.300d.txt"
    if args.embedding_path is None and args.preset in ("upstream", "paper"):
        args.embedding_path = str(vectors) if vectors.exists() else None
        if not (args.embedding_path or args.predict):
            log.warn(f"there is no {vectors}, so all word vectors start at random")


def size_to_data(args: Namespace, train: "Texts", inherited: Mapping[str, Any]) -> None:
    """Settle the flags that a preset leaves at `auto`: about 6 million tokens of training, in 3 to 12 epochs."""
    counts = sorted(train.word_counts().values(), reverse=True)
    cli.settle(args, inherited, min_count=counts[MAX_WORDS] + 1 if len(counts) > MAX_WORDS else 1)
    lengths = train.lengths.clip(max=args.max_input_length)
    cli.settle(args, inherited, batch_size=int(np.clip(min(len(train) / 100, 2500 / lengths.mean()), 16, 256)))
    per_epoch = math.ceil(len(train) / args.batch_size)
    most = int(np.clip(600 / per_epoch, 12, 40))  # a tiny set needs its steps too
    cli.settle(args, inherited, num_epochs=int(np.clip(round(6e6 / lengths.sum()), 3, most)))
    cli.settle(args, inherited, child_lr_T_0=args.num_epochs, evals_per_epoch=int(np.clip(per_epoch // 50, 1, 3)))


# ----------------------------------------------------------------------------------------------------------- data

MAX_TOKENS, MAX_WORDS, MAX_NGRAMS, NGRAMS_PER_WORD = 4096, 50_000, 30_000, 23
PAD, UNKNOWN = 0, 1
SUFFIXES = (*tables.SUFFIXES, ".jsonl", ".ndjson", ".json")
USUAL_NAMES = {
    "text": "text sentence phrase review tweet message question comment content body utterance description".split(),
    "label": "label class category sentiment target intent topic tag y".split(),
}
USUAL_NAMES["id"] = "id idx index rowid guid uid docid".split() + [f"{name}id" for name in USUAL_NAMES["text"]]
PREFIX = "__label__"  # fastText's
BRACKETS = {"{": "-LCB-", "}": "-RCB-", "(": "-LRB-", ")": "-RRB-"}  # as the treebank writes them
BINARY = {"0": "0", "1": "0", "2": "", "3": "1", "4": "1", "": ""}
ODDS = [0.02, 0.15, 0.5, 0.85, 0.98]  # --graded: the chance of class 1 that each of the five labels stands for


class Sentence(NamedTuple):
    label: str  # "" if there is none
    text: str
    ids: Mapping[str, str] = {}
    leaves: Sequence[str] = ()  # a tree's words; other texts are still to be tokenised
    phrases: Sequence[tuple[int, int, str]] = ()  # a tree's nodes: first word, length and label


def read(path: str, args: Namespace, schema: dict[str, Any], labelled: bool = True) -> Iterator[Sentence]:
    """The first file that is read, the training data, fills in `schema`, which later files follow."""
    parts = text.parts(Path(path), SUFFIXES)
    if {"train", "test"} <= {part.name.partition(".")[0] for part in parts}:
        raise InputError(f"{path} holds both training and test files; name each with its own flag")
    form = args.format or guess_format(parts[0], args, schema, labelled)
    schema.setdefault("format", form)
    if form == "table":
        yield from read_table(path, args, schema)
        return
    log.info(f"{path}: read as {form}")
    for part in parts:
        lines = text.TextFile(part, args.encoding).lines()
        if form == "trees":
            yield from read_trees(part, lines)
        elif form == "jsonl":
            yield from read_json(part, lines, args, schema)
        elif form == "labelled":
            yield from read_labelled(part, lines)
        else:
            yield from (Sentence("", line.strip()) for _, line in lines)


def guess_format(path: Path, args: Namespace, schema: dict[str, Any], labelled: bool) -> str:
    lines = text.TextFile(path, args.encoding).lines()
    top = list(islice((line.strip(" ") for _, line in lines if line.strip()), 200))
    if not top or re.fullmatch(r'\[|\{|\[\s*[\[{"].*', top[0]):
        raise InputError(f"{path} is " + ("JSON, but not one object a line" if top else "empty"))
    if re.match(r"\([^ ()]+ +(\(|[^ ()]+\)$)|\(\d+$", top[0]):
        return "trees"
    if re.match(r'\{\s*"', top[0]):
        return "jsonl"
    if any(word.startswith(PREFIX) for word in top[0].split()):
        return "labelled"
    if args.delimiter or is_table(path, top, schema, labelled):
        return "table"
    firsts = {line.split()[0] for line in top}
    if "classes" not in schema and len(firsts) > max(10, 0.8 * len(top)):
        raise InputError(f"{path}: its lines do not seem to start with labels. If they do, set --format labelled")
    schema.setdefault("bare_labels", "classes" not in schema)
    known = BINARY if args.is_binary else schema.get("classes", ())
    return "labelled" if labelled or (schema["bare_labels"] and firsts <= set(known)) else "lines"


def is_table(path: Path, top: list[str], schema: Mapping[str, Any], labelled: bool) -> bool:
    names = {dialect.name_key(cell) for cell in re.split("[,;\t|]", top[0]) if cell}
    usual = names & {*chain(*USUAL_NAMES.values()), *map(dialect.name_key, filter(None, schema.get("names", [])))}
    if (usual and len(top[0].split()) <= len(names)) or len(usual) > 1 or all("\t" in line for line in top):
        return True
    if {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}:  # unless it is prose, with spaces after commas
        return labelled or any(re.search(r'[,;](?! )|^"', line) for line in top)
    ends = ([re.search(pattern, line) for line in top] for pattern in (r"^[^ ,;|]+[,;|](?! )", r"[,;|][^ ,;|]+$"))
    return any(all(found) and len({m[0] for m in found if m}) <= max(2, len(top) / 2) for found in ends)


def read_trees(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Sentence]:
    """Nodes such as (3 (2 It) (4 works)). Only a plain space separates: some words hold a no-break space."""
    leaves: list[str] = []
    phrases: list[tuple[int, int, str]] = []
    unclosed: list[tuple[int, str, int]] = []  # first word, label, line
    for number, line in lines:
        for token in re.findall(r"\([^ ()]*|\)|[^ ()]+", line.strip(" \t")):
            if token[0] == "(" and token[1:]:
                unclosed.append((len(leaves), token[1:], number))
            elif token == "(" or not unclosed or (token == ")" and unclosed[-1][0] == len(leaves)):
                raise InputError(f"{path}, line {number}: expected (label word) or (label (...) ...) at {token[:40]!r}")
            elif token != ")":
                leaves.append(BRACKETS.get(token, token))
            else:
                first, label, _ = unclosed.pop()
                phrases.append((first, len(leaves) - first, label))
                if not unclosed:
                    yield Sentence(label, " ".join(leaves), {}, leaves, phrases)
                    leaves, phrases = [], []
    if unclosed:
        raise InputError(f"{path}, line {unclosed[0][2]}: a bracket is never closed")


def read_labelled(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[Sentence]:
    """The first word is the label, unless the file marks its labels with fastText's prefix."""
    marks_labels = False
    for number, words in ((number, line.split()) for number, line in lines if line.strip()):
        labels = [word for word in words if word.startswith(PREFIX)]
        if len(labels) > 1:
            raise InputError(f"{path}, line {number}: {len(labels)} labels, but a text can have only one")
        marks_labels |= bool(labels)
        label = words.pop(words.index(labels[0])) if labels else "" if marks_labels else words.pop(0)
        yield Sentence(label.removeprefix(PREFIX), " ".join(words))


def read_json(
    path: Path, lines: Iterable[tuple[int, str]], args: Namespace, schema: dict[str, Any]
) -> Iterator[Sentence]:
    """The first object decides which keys are read."""
    keys: dict[str, str] = {}
    for number, line in ((number, line) for number, line in lines if line.strip()):
        try:
            record = dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{path}, line {number}: expected one JSON object a line") from None
        keys, cells = keys or choose_keys(path, list(record), args, schema), {}
        for role, key in keys.items():
            value = value[0] if isinstance(value := record.get(key), list) and len(value) == 1 else value
            if isinstance(value, list | dict):
                raise InputError(f"{path}, line {number}: the {role} must be one value")
            cells[role] = "" if value is None else str(value).strip().encode(errors="replace").decode()
        yield Sentence(cells.get("label", ""), cells["text"], {keys["id"]: cells["id"]} if "id" in keys else {})


def choose_keys(path: Path, present: list[str], args: Namespace, schema: dict[str, Any]) -> dict[str, str]:
    keys, by_name = {}, {dialect.name_key(key): key for key in present}
    for role, usual in USUAL_NAMES.items():
        typed = getattr(args, f"{role}_column", None)
        names = [typed] if typed else [schema.get("keys", {}).get(role, ""), *usual]
        if found := [by_name[name] for name in map(dialect.name_key, names) if name in by_name]:
            keys[role] = found[0]
        elif role == "text" or (role == "label" and "classes" not in schema):
            raise InputError(f"{path}: which key is the {role}? Set --{role}_column to one of {', '.join(present)}")
    schema.setdefault("keys", keys)
    return keys


def read_table(path: str, args: Namespace, schema: dict[str, Any]) -> Iterator[Sentence]:
    """By the training table's columns, unless there was none, or a header or a flag says otherwise."""
    known = [*chain(*USUAL_NAMES.values()), *schema.get("names", []), args.text_column or "", args.label_column or ""]
    table, names, columns = tables.Table(path, args, known), schema.get("names"), schema.get("columns", {})
    text_name = args.text_column or (names and names[columns["text"]])
    fits = not any(table.names) or dialect.name_key(text_name or "") in map(dialect.name_key, table.names)
    if not (names and fits) or (args.text_column or args.label_column):
        columns = choose_columns(table, args, needs_label="classes" not in schema)
        labels = [row[columns["label"]] for row in table.sample if "label" in columns]
        is_unnamed = args.header is None and not any(table.names) and len(labels) > 10 * len(set(labels))
        if is_unnamed and labels.count(labels[0]) == 1 and len(table.sample[0][columns["text"]].split()) < 3:
            table = tables.Table(path, args, table.sample[0])  # a label that never recurs is a column's name
        names = table.names
        schema |= {} if "classes" in schema else {"names": names, "columns": columns}
        log.info(f"columns: {log.fields({role: names[c] or c + 1 for role, c in columns.items()})}")
    others = [columns[role] for role in ("label", "id") if role in columns]
    synonyms = {columns["label"]: USUAL_NAMES["label"]} if "label" in columns else {}
    for chunk in table.chunks(names, [columns["text"]], others, synonyms):
        cells = {role: chunk.texts(column) for role, column in columns.items() if column in chunk.places}
        for row, cell in enumerate(cells["text"]):
            ids = {names[columns["id"]]: cells["id"][row]} if "id" in cells else {}
            yield Sentence(cells["label"][row] if "label" in cells else "", cell, ids)


def choose_columns(table: tables.Table, args: Namespace, needs_label: bool) -> dict[str, int]:
    """By flag, then by name. Failing those, the text is the longest column, and the label the only one that repeats."""
    keys, cells, columns = list(map(dialect.name_key, table.names)), list(zip(*table.sample, strict=True)), {}
    for role, usual in USUAL_NAMES.items():
        if typed := getattr(args, f"{role}_column", None):
            try:
                columns[role] = tables.find_column(table.names, typed, f"--{role}_column", table.path)
            except InputError:
                if role == "text" or needs_label:  # a file to predict need not have the label
                    raise
        elif named := [keys.index(name) for name in usual if name in keys]:
            columns[role] = named[0]
    free = [column for column in range(len(keys)) if column not in columns.values() and any(cells[column])]
    if "text" not in columns and free:
        free.remove(columns.setdefault("text", max(free, key=lambda column: len("".join(cells[column])))))
    repeating = [column for column in free if len(set(cells[column])) < len(cells[column])] or free
    if "label" not in columns and len(repeating) == 1 and needs_label:
        columns["label"] = repeating[0]
    for role in ("text", "label")[: 1 + needs_label]:
        if role not in columns or columns["text"] == columns.get("label"):
            names = ", ".join(name or str(number) for number, name in enumerate(table.names, 1))
            raise InputError(f"{table.path}: which column is the {role}? Set --{role}_column to one of {names}")
    return columns


@cache
def token_pattern() -> re.Pattern[str]:
    """Words as the treebank has them: does n't, it 's, well-made, 3.5. Scripts without spaces go by characters."""
    marks = "".join(c for c in map(chr, range(0x300, 0x10000)) if unicodedata.category(c)[0] == "M")
    unspaced = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
    letter = rf"(?:[^\W{unspaced}]|[{marks}])"
    clitics = r"n't\b|'(?:s|re|ve|ll|d|m)\b"
    words = rf"\d+(?:[.,]\d+)+|{letter}+?(?=n't\b)|{letter}+(?:-{letter}+)*"
    return re.compile(rf"{clitics}|{words}|\.\.\.|--|\S[{marks}]*", re.IGNORECASE)


def tokenise(raw: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", raw).replace("\u2019", "'")
    return [BRACKETS.get(token, token) for token in token_pattern().findall(re.sub(r"<br ?/?>", " ", plain))]


@dataclass
class Texts:
    """N examples, each a run of `tokens`, so that a tree's phrases share its words."""

    words: list[str]  # distinct, as met
    tokens: np.ndarray  # indices into words
    starts: np.ndarray  # (N,), like all below
    lengths: np.ndarray
    labels: np.ndarray  # as written
    whole: np.ndarray  # a sentence, not a phrase
    draws: np.ndarray  # from 0 to 1, by the sentence's words: the random split keeps it on one side in any file

    @staticmethod
    def of(sentences: Iterable[Sentence], args: Namespace, phrases: bool = False) -> "Texts":
        numbers: dict[str, int] = defaultdict(count().__next__)
        tokens, runs, labels, draws = array("i"), array("q"), [], array("d")
        sentence = Sentence("", "")
        for sentence in sentences:
            words = [word.lower() if args.lowercase else word for word in sentence.leaves or tokenise(sentence.text)]
            digest = hashlib.blake2b(f"{args.split_seed} {' '.join(words)}".encode(), digest_size=6).digest()
            examples = [(0, len(words), sentence.label), *(sentence.phrases if phrases else ())]
            for place, (first, length, label) in enumerate(examples):
                runs.extend((len(tokens) + first, length, place == 0))
                labels.append(sys.intern(label.removesuffix(".0") if label[:1].isdigit() else label))  # pandas' floats
                draws.append(int.from_bytes(digest) / 2**48)
            tokens.extend(map(numbers.__getitem__, words))
        if args.is_binary and not sentence.leaves and set(labels) <= {"", "0", "1"}:  # two classes already
            labels = [label.replace("1", "4") for label in labels]
        starts, lengths, whole = np.array(runs).reshape(-1, 3).T
        arrays = np.array(tokens), starts, lengths, np.array(labels, object), whole == 1, np.array(draws)
        return Texts(list(numbers), *arrays)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: np.ndarray) -> "Texts":
        names = "starts", "lengths", "labels", "whole", "draws"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def word_counts(self) -> Counter[str]:
        size = len(self.tokens) + 1
        uses = np.cumsum(np.bincount(self.starts, minlength=size) - np.bincount(self.starts + self.lengths, None, size))
        counts = np.bincount(self.tokens, uses[:-1], len(self.words)).astype(int)
        return +Counter(dict(zip(self.words, counts.tolist(), strict=True)))

    def without_repeats(self, limit: int) -> "Texts":
        starts, ends = self.starts.tolist(), (self.starts + self.lengths.clip(max=limit)).tolist()
        rows: dict[tuple[bytes, str], int] = {}
        for row, (start, end, label) in enumerate(zip(starts, ends, self.labels, strict=True)):
            rows.setdefault((self.tokens[start:end].tobytes(), label), row)  # a sentence comes before its tree's root
        return self[np.array(list(rows.values()))]

    def fingerprint(self) -> str:
        return folder.fingerprint(self.words, self.tokens, self.starts, self.lengths, self.labels.tolist())


def ngrams(word: str) -> list[str]:
    """Each starts with a space, which no word does, so that both can share one vocabulary."""
    marked = f"<{word[:30]}>"
    return [f" {marked[start : start + n]}" for n in (4, 3, 5) for start in range(len(marked) - n + 1)]


def build_vocabulary(parts: Iterable[Texts], args: Namespace) -> list[str]:
    counts = sum((part.word_counts() for part in parts), Counter[str]())
    shared = Counter(gram for word in sorted(counts) if args.subwords for gram in ngrams(word))
    words = sorted(word for word, uses in counts.items() if uses >= args.min_count)
    return ["<pad>", "<unknown>", *words, *(gram for gram, uses in shared.most_common(MAX_NGRAMS) if uses >= 3)]


class Encoded:
    """Texts as rows of the embedding table, and their labels as class numbers: -1 if unknown, -2 if there is none."""

    def __init__(self, texts: Texts, encoder: Mapping[str, Any], args: Namespace, graded: bool = False) -> None:
        self.texts, self.limit = texts, args.max_input_length
        rows = {piece: row for row, piece in enumerate(encoder["vocabulary"]) if row > UNKNOWN}
        self.pieces = np.zeros((len(texts.words) + 1, 1 + NGRAMS_PER_WORD * args.subwords), np.int32)  # last: padding
        for own, word in zip(self.pieces, texts.words, strict=False):
            grams = [rows[gram] for gram in ngrams(word) if gram in rows][:NGRAMS_PER_WORD] if args.subwords else []
            own[: 1 + len(grams)] = rows.get(word, UNKNOWN), *grams
        numbers = {name: number for number, name in enumerate("01234" if graded else encoder["classes"])} | {"": -2}
        labels = [BINARY.get(label, label) for label in texts.labels] if args.is_binary and not graded else texts.labels
        self.labels = torch.tensor([numbers.get(label, -1) for label in labels], dtype=torch.long)

    def __len__(self) -> int:
        return len(self.texts)

    def batch(self, rows: np.ndarray) -> Tensor:
        """(B, longest, G): each token's word and then its n-grams, filled up with PAD."""
        starts, lengths = self.texts.starts[rows, None], self.texts.lengths[rows, None].clip(max=self.limit)
        places = np.arange(lengths.max())
        words = np.where(places < lengths, self.texts.tokens.take(starts + places, mode="clip"), -1)
        return torch.from_numpy(self.pieces.take(words, axis=0))


@dataclass
class Data:
    encoder: dict[str, Any]  # schema, classes, vocabulary and architecture
    train: Encoded
    valid: Encoded
    test: Encoded


def usable(texts: Texts, args: Namespace, path: str, keep_neutral: bool = False) -> Texts:
    empty, unlabelled = texts.lengths == 0, texts.labels == ""
    if empty.any() or unlabelled.any():
        log.warn(f"{path}: skipped {empty.sum():,} empty texts, and {(unlabelled & ~empty).sum():,} without a label")
    if args.is_binary and (others := set(texts.labels) - BINARY.keys()):
        raise InputError(f"{path} has the label {min(others)!r}, but --is_binary is for labels 0 to 4")
    neutral = (texts.labels == "2") & (args.is_binary and not keep_neutral)
    if not len(kept := texts[~(empty | unlabelled | neutral)]):
        raise InputError(f"{path} has no text with a label")
    return kept


def choose_classes(train: Texts, args: Namespace, schema: Mapping[str, Any]) -> list[str]:
    labels = {"0", "1"} if args.is_binary else set(train.labels)
    found = sorted(labels, key=lambda name: (name.zfill(9) if name.isdigit() else name, name))
    if args.class_num or (schema["format"] == "trees" and not args.is_binary and set(found) <= BINARY.keys()):
        numbered = list(map(str, range(min(args.class_num or 5, 100_000))))
        if not set(found) <= set(numbered) and len(found) != args.class_num:
            raise InputError(f"--class_num is {args.class_num}, but the data has {len(found)} labels; drop the flag")
        found = numbered if set(found) <= set(numbered) else found
    plain = {name: unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".") for name in found}
    spellings = Counter(plain.values())
    if alike := [name for name in found if spellings[plain[name]] > 1]:
        log.warn(f"these labels look alike, but count as different classes: {', '.join(alike[:6])}")
    if len(found) < 2 or len(found) > max(20, 0.9 * len(train)):
        raise InputError(f"{args.train_data}: {len(found):,} labels on {len(train):,} texts. Check --label_column")
    return found


def held_out(texts: Texts, args: Namespace) -> np.ndarray:
    """Which examples are for validation. A tree's phrases stay with it, and at random so do repeats of a text."""
    held = texts.draws < args.valid_fraction
    if args.split == "last" and args.valid_fraction and len(firsts := texts.starts[texts.whole]):
        held = texts.starts >= firsts[-max(1, round(args.valid_fraction * len(firsts)))]
    return held & (not held.all())


def load_data(args: Namespace, inherited: Mapping[str, Any]) -> Data:
    schema: dict[str, Any] = {}
    graded, random = args.graded and args.is_binary, np.random.default_rng(args.split_seed)

    def load(path: str, phrases: bool, keep_neutral: bool = False) -> Texts:
        texts = Texts.of(read(path, args, schema), args, phrases)
        return usable(texts, args, path, keep_neutral)

    train = load(args.train_data, phrases=True, keep_neutral=graded)
    schema["classes"] = choose_classes(train, args, schema)
    if args.valid_data:
        valid = load(args.valid_data, phrases=True)
    else:
        held = held_out(train, args)
        train, valid = train[~held], train[held & ~(graded & (train.labels == "2"))]
    test = load(args.test_data, phrases=False) if args.test_data else train[np.zeros(0, int)]
    train = train[random.random(len(train)) < args.train_ratio]
    valid = valid[random.random(len(valid)) < args.valid_ratio]
    if not len(train):
        raise InputError("--train_ratio leaves no example")
    cli.settle(args, inherited, max_input_length=int(np.clip(1.5 * np.quantile(train.lengths, 0.99), 64, 400)))
    train = train.without_repeats(args.max_input_length) if args.distinct else train
    size_to_data(args, train, inherited)
    vocabulary = build_vocabulary([train, valid, test] if args.vocabulary_from == "all" else [train], args)
    encoder: dict[str, Any] = {"schema": schema, "classes": schema["classes"], "vocabulary": vocabulary}
    counts = Counter(BINARY[label] if args.is_binary else label for label in train.labels[train.whole])
    encoder["counts"] = [counts[name] for name in schema["classes"]]
    log.info(f"classes: {log.fields(dict(islice(zip(schema['classes'], encoder['counts'], strict=True), 30)))}")
    parts = {"train": train, "valid": valid[valid.whole], "test": test}
    for part, texts in parts.items():
        cut = (texts.lengths > args.max_input_length).sum()
        if not args.is_binary and (strangers := sorted(set(texts.labels) - set(schema["classes"]))):
            log.warn(f"{part}: labels that training does not have count as mistakes: {', '.join(strangers[:6])}")
        log.info(f"{part}: {len(texts):,} texts, {cut:,} of them cut to {args.max_input_length} tokens")
    return Data(encoder, *(Encoded(texts, encoder, args, graded and texts is train) for texts in parts.values()))


def read_vectors(path: Path, vocabulary: Sequence[str], lowercase: bool) -> tuple[int, dict[int, np.ndarray]]:
    """The file's width, and its vectors by row of the vocabulary. A word may hold spaces. Its last line wins; but with
    `lowercase` the first spelling does, since these files put common words first."""
    rows, width = {word: row for row, word in enumerate(vocabulary) if row > UNKNOWN and word[0] != " "}, 0
    vectors: dict[int, np.ndarray] = {}
    for number, line in text.TextFile(path, "utf-8").lines():
        line = line.rstrip(" ")
        if not line or (number == 1 and re.fullmatch(r"\d+ \d+", line)):  # word2vec's count and width
            continue
        width = width or line.count(" ")
        word = line[: line.find(" ")] if line.count(" ") == width else line.rsplit(" ", width)[0]
        row = rows.get(word.lower() if lowercase else word)
        try:
            if line.count(" ") < max(width, 1):
                raise ValueError(line)
            if row is not None and not (lowercase and row in vectors):
                vectors[row] = np.asarray_chkfinite(line[len(word) :].split(" ")[1:], np.float32)
        except ValueError:
            raise InputError(f"{path}, line {number}: expected a word and {width or 'its'} numbers, as text") from None
    if not vectors:
        raise InputError(f"{path} has no vector for any word of the data")
    share = len(vectors) / len(rows)
    log.info(f"{path}: {width}-wide vectors for {len(vectors):,} of {len(rows):,} words ({share:.1%})")
    return width, vectors


def use_demo_data(args: Namespace, place: Path) -> None:
    """Reviews whose verdict is in their last clause, and is reversed by "not": word order decides."""
    random = np.random.default_rng(0)
    things, praise = "film plot cast music ending script".split(), ["dull weak awful flat", "great fine moving clever"]
    lines = []
    for _ in range(2500):
        (mood, verdict), negated = random.integers(0, 2, 2), random.random() < 0.3
        clauses = [f"the {random.choice(things)} is {random.choice(praise[mood].split())} but"][: random.integers(2)]
        thing, word = random.choice(things), random.choice(praise[verdict ^ negated].split())
        clauses.append(f"the {thing} is {'not ' * negated}{word}")
        lines.append(f"{' '.join(clauses)},{['negative', 'positive'][verdict]}\n")
    args.train_data, args.test_data, args.distinct = str(place / "demo_train.csv"), str(place / "demo_test.csv"), False
    files.write_text(Path(args.train_data), "text,label\n" + "".join(lines[:2000]))
    files.write_text(Path(args.test_data), "text,label\n" + "".join(lines[2000:]))


# --------------------------------------------------------------------------------------------------- architecture

Choice = tuple[int, int, Sequence[int]]  # operation, the layer that it reads (-1: the stem), and the layers added to it
PUBLISHED: list[Choice] = [
    (5, -1, []), (7, 0, []), (3, 0, []), (6, 2, [1, 2]), (1, 2, [1]), (1, 4, [2, 4]), (0, 5, [2, 3, 4, 5]),
    (6, 2, [1, 2]), (5, 4, [1, 3, 4, 6, 7]), (5, 6, [5, 7, 8]), (7, 5, [0, 1, 4, 7, 8]), (4, 6, [0, 3, 4, 5, 6]),
    (1, 10, [0, 1, 3, 5, 8]), (2, 11, [0, 1, 6, 9, 10, 12]), (0, 12, [2, 6, 7, 8, 10, 11]), (3, 14, [0, 6, 10, 11, 14]),
    (2, 14, [9, 10, 12, 14]), (4, 16, [1, 2, 3, 4, 7, 9, 14]), (3, 15, [5, 13, 14, 15, 17]), (3, 16, [3, 10, 14]),
    (5, 16, [0, 1, 10, 11, 14, 15, 16, 17]), (7, 16, [1, 2, 3, 7, 9, 10, 11, 12, 14]),
    (7, 21, [2, 3, 4, 5, 7, 9, 10, 15, 21]), (3, 21, [0, 3, 7, 12, 16]),
]  # fmt: skip
BUILT_IN: dict[str, list[Choice]] = {"published": PUBLISHED, "compact": [(0, -1, []), (1, 0, [0]), (6, 1, [1])]}


def chosen(key: str, value: Any, candidates: range, single: bool) -> list[int]:
    """A value is a mask over the candidates, or indices into them, or their names; a lone item needs no list."""
    value = value.get("_idx") if isinstance(value, dict) else value
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, bool | float) for item in items):
        picked = [n for n, item in zip(candidates, items, strict=False) if item]
        valid = len(items) == len(candidates) and set(items) <= {0, 1}
    else:
        names: dict[Any, int] = dict(enumerate(candidates))
        names |= {f"layer_{n}" if key.startswith("Input") else str(n): n for n in candidates}
        picked = [names[item] for item in items if isinstance(item, int | str) and item in names]
        valid = len(picked) == len(items)
    if not valid or (single and len(picked) != 1):
        raise ValueError(f"{key} must choose {'one of' if single else 'among'} {candidates[0]} to {candidates[-1]}")
    return sorted(set(picked))


def parse_architecture(content: Mapping[str, Any], window: int) -> list[Choice]:
    """Keys count on from layer 0's, which is LayerChoice1 unless NNI had built another model before."""
    first, layers = min(int(re.sub(r"\D", "", key) or 1) for key in content), list[Choice]()
    for i in range((len(content) + 4) // 3):
        keys = [f"{kind}Choice{first + 3 * i + k}" for k, kind in ((-1, "Layer"), (-2, "Input"), (0, "Input"))]
        keys = keys if i else [f"LayerChoice{first}"]
        options = range(8), range(max(0, i - window), i), range(i)
        operation, *rest = (chosen(key, content[key], options[k], single=k < 2) for k, key in enumerate(keys))
        layers.append((operation[0], rest[0][0], rest[1]) if i else (operation[0], -1, []))
    return layers


def read_architecture(args: Namespace) -> list[Choice]:
    """A file fits a window of 1 or of 5 earlier layers. Where it fits both, --multi_path decides, as upstream."""
    if not (path := args.child_fixed_arc):
        layers = BUILT_IN[args.built_in]
        if args.child_num_layers > len(layers) or (args.multi_path is False and layers is PUBLISHED):
            raise InputError(f"the {args.built_in} network has {len(layers)} multi-path layers; see --child_fixed_arc")
        return layers[: args.child_num_layers]
    for window in {None: (1, 5), False: (1,), True: (5,)}[args.multi_path]:
        try:
            layers = parse_architecture(json.loads(Path(path).read_bytes()), window)
            break
        except KeyError as error:
            problem = f"the key {error} is missing"
        except (OSError, ValueError, TypeError, RecursionError) as error:
            problem = f"{error}" + " under this --multi_path" * (args.multi_path is not None)
    else:
        raise InputError(f"{path} is not a usable architecture: {problem}")
    if "child_num_layers" in args.typed and args.child_num_layers != len(layers):
        raise InputError(f"--child_num_layers is {args.child_num_layers}, but {path} has {len(layers)}; drop the flag")
    args.child_num_layers = len(layers)
    return layers


# ---------------------------------------------------------------------------------------------------------- model
# B texts, L the length limit, T real tokens in the batch, C channels. Every activation is (T, C), text after text.

HEADS = 4


class Layout:
    """Where a batch's tokens stand. What an operation needs is worked out once, when the first one asks."""

    def __init__(self, real: Tensor, limit: int, padded: bool) -> None:
        self.real, self.lengths, self.limit = real, real.sum(1), limit  # (B, longest), (B,)
        self.text, self.place = real.nonzero().T  # (T,) each
        self.padding = len(real) * limit - len(self.text) if padded else 0

    @cached_property
    def window(self) -> Tensor:
        """(T, 7): each token's neighbours from -3 to 3. Outside its text that is T, the index of a row of zeros."""
        size, offsets = len(self.text), torch.arange(-3, 4).to(self.text)
        places = self.place[:, None] + offsets
        inside = (places >= 0) & (places < self.lengths[self.text, None])
        return torch.where(inside, torch.arange(size).to(offsets)[:, None] + offsets, size)

    def neighbours(self, width: int) -> Tensor:
        return self.window[:, 3 - width // 2 : 4 + width // 2]

    @cached_property
    def rivals(self) -> Tensor:
        """(T, 3) for max pooling, where padding competes as 0, but nothing does beyond the ends of the L places."""
        left, own, right = self.neighbours(3).T
        return torch.stack([left.where(self.place > 0, own), own, right.where(self.place < self.limit - 1, own)], 1)

    @cached_property
    def by_time(self) -> tuple[Tensor, list[int]]:
        """(2, T) the tokens as a GRU meets them forwards and backwards, longest text first at each step; and how
        many texts are still going at each step."""
        order, sizes = self.lengths.argsort(descending=True, stable=True).argsort(), self.real.sum(0)
        steps = torch.stack([self.place, self.lengths[self.text] - 1 - self.place])
        return (steps * len(order) + order[self.text]).argsort(), sizes[sizes > 0].tolist()

    @cached_property
    def shelves(self) -> tuple[Tensor, Tensor]:
        """For attention, short texts share rows as long as the longest. Gives each token's slot in those R rows, and
        (R, 1, longest, longest) which slots belong to one text."""
        width, starts, end = int(self.lengths.max()), [], 0
        for length in self.lengths.tolist():
            starts.append(end if end % width + length <= width else end + -end % width)
            end = starts[-1] + length
        slots = self.text.new_tensor(starts)[self.text] + self.place
        owners = self.text.new_full((end + -end % width,), -1).index_copy_(0, slots, self.text).view(-1, 1, width)
        return slots, owners[..., None] == owners[..., None, :]


def gather(x: Tensor, neighbours: Tensor) -> Tensor:
    """(T, C), (T, width) -> (T, width, C)."""
    return F.pad(x, (0, 0, 0, 1)).index_select(0, neighbours.flatten()).view(*neighbours.shape, -1)


class Norm(nn.Module):
    """Batch norm as if the padding were there. It all holds one value, so its part of the statistics is known."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor, padding: int, value: Tensor | float = 0.0) -> tuple[Tensor, Tensor | float]:
        """The real tokens, and what the padding's value has become."""
        bn: Any = self.bn
        if not self.training or (not padding and len(x) > 1):
            return bn(x), 0.0
        x, positions = x.to(bn.weight.dtype), len(x) + padding
        mean = (x.sum(0) + padding * value) / positions
        x, value = x - mean, value - mean
        variance = (x.square().sum(0) + padding * value.square()) / positions
        with torch.no_grad():
            bn.running_mean.lerp_(mean, bn.momentum)
            bn.running_var.lerp_(variance * positions / max(positions - 1, 1), bn.momentum)
            bn.num_batches_tracked += 1
        scale = bn.weight * (variance + bn.eps).rsqrt()
        return torch.addcmul(bn.bias, x, scale), bn.bias + value * scale


class Convolution(nn.Module):
    def __init__(self, inputs: int, channels: int, width: int, dropout: float) -> None:
        super().__init__()
        self.conv, self.bn, self.dropout = nn.Conv1d(inputs, channels, width), Norm(channels), dropout

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        if (width := self.conv.kernel_size[0]) > 1:
            x = gather(x, layout.neighbours(width)).flatten(1)
        x = F.linear(x, self.conv.weight.mT.flatten(1), self.conv.bias)
        return dropout(self.bn(x, layout.padding)[0].relu(), self.dropout * self.training)


class AveragePool(nn.Module):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return gather(x, layout.neighbours(3)).sum(1) / 3


class MaxPool(nn.Module):
    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        # As an image of T rows of 3, channels last. On a tie its kernel gives the gradient to the leftmost.
        return F.max_pool2d(gather(x, layout.rivals)[None].permute(0, 3, 1, 2), (1, 3))[0, :, :, 0].T


class Recurrent(nn.Module):
    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.bid_rnn, self.dropout = nn.GRU(channels, channels, bidirectional=True), dropout

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        orders, sizes = layout.by_time
        if x.is_cpu:
            states = self.both_ways(x.index_select(0, orders.flatten()).view(2, *x.shape), sizes)
        else:
            self.bid_rnn.flatten_parameters()
            packed = self.bid_rnn(PackedSequence(x.index_select(0, orders[0]), torch.tensor(sizes)))[0]
            states, orders = packed.data.view(len(x), 2, -1).transpose(0, 1), orders[[0, 0]]
        summed = states.new_zeros(x.shape).index_add_(0, orders.flatten(), states.flatten(0, 1))
        return dropout(summed, self.dropout * self.training)

    def both_ways(self, x: Tensor, sizes: list[int]) -> Tensor:
        """(2, T, C) -> (2, T, C). Torch's GRU, but with both directions in one loop. Its own CPU loop also fills a
        gradient as large as the whole input at every step."""
        w_input, w_hidden, b_input, b_hidden = map(torch.stack, zip(*self.bid_rnn.all_weights, strict=True))
        parts, w_hidden, b_hidden = [2 * x.shape[2], x.shape[2]], w_hidden.mT.contiguous(), b_hidden[:, None]
        h, states = x.new_zeros(2, sizes[0], x.shape[2]), []
        for projected in torch.baddbmm(b_input[:, None], x, w_input.mT).split(sizes, 1):
            h = h if h.shape[1] == projected.shape[1] else h[:, : projected.shape[1]]
            x_gates, x_new = projected.split(parts, 2)
            h_gates, h_new = torch.baddbmm(b_hidden, h, w_hidden).split(parts, 2)
            reset, keep = (x_gates + h_gates).sigmoid().chunk(2, 2)
            states.append(h := torch.addcmul(x_new, reset, h_new).tanh().lerp(h, keep))
        return torch.cat(states, 1)


class Attention(nn.Module):
    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        self.linear_q, self.linear_k, self.linear_v = (nn.Linear(channels, channels) for _ in range(3))
        self.bn, self.dropout = Norm(channels), dropout

    def forward(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor | float]:
        slots, together = layout.shelves
        qkv = torch.cat([linear(x) for linear in (self.linear_q, self.linear_k, self.linear_v)], 1).relu_()
        shelved = qkv.new_zeros(together[..., 0].numel(), qkv.shape[1]).index_copy_(0, slots, qkv)
        q, k, v = shelved.view(len(together), -1, 3, HEADS, x.shape[1] // HEADS).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, together, self.dropout * self.training)
        return self.bn(heads.transpose(1, 2).reshape(-1, x.shape[1]).index_select(0, slots), layout.padding)


class Layer(nn.Module):
    def __init__(self, operation: int, channels: int, dropouts: Mapping[str, float], is_mask: bool) -> None:
        super().__init__()
        self.op: nn.Module
        if operation < 4:
            self.op = Convolution(channels, channels, 2 * operation + 1, dropouts.get("cnn", 0))
        elif operation < 6:
            self.op = AveragePool() if operation == 4 else MaxPool()
        elif operation == 6:
            self.op = Recurrent(channels, dropouts.get("lstm_out", 0))
        else:
            self.op = Attention(channels, dropouts.get("attention", 0))
        self.bn, self.is_mask = Norm(channels), is_mask

    def forward(self, x: Tensor, skips: Sequence[Tensor], layout: Layout) -> Tensor:
        x, padding_value = self.op(x, layout) if isinstance(self.op, Attention) else (self.op(x, layout), 0.0)
        return self.bn(sum(skips, x), layout.padding, 0.0 if self.is_mask else padding_value)[0]


class Blend(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.full((layers, 1, 1, 1), 1 / layers))

    def forward(self, outputs: list[Tensor]) -> Tensor:
        return torch.tensordot(self.w.flatten().softmax(0), torch.stack(outputs), 1)


class TextNAS(nn.Module):
    """Upstream's network, with its parameter names. `dropouts` has rates for any of word, embed, cnn, lstm_out,
    attention and final_output."""

    def __init__(
        self,
        words: int,
        classes: int,
        architecture: Sequence[Choice] = PUBLISHED,
        *,
        embedding_size: int = 300,
        channels: int = 256,
        max_input_length: int = 64,
        output_type: str = "avg",
        is_mask: bool = True,
        padding_in_norm: bool = True,
        dropouts: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.limit, self.output_type = architecture, max_input_length, output_type
        self.padding_in_norm, self.dropouts = padding_in_norm, dropouts or {}
        self.embedding = nn.Embedding(words, embedding_size, PAD)
        self.init_conv = Convolution(embedding_size, channels, 1, self.dropouts.get("cnn", 0))
        self.layers = nn.ModuleList(Layer(choice[0], channels, self.dropouts, is_mask) for choice in architecture)
        self.linear_combine, self.linear_out = Blend(len(architecture)), nn.Linear(channels, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv1d | nn.Linear):
                nn.init.xavier_uniform_(module.weight)

    def forward(self, ids: Tensor) -> Tensor:
        """(B, longest) words, or (B, longest, G) words and n-grams, filled up with 0 -> (B, classes) logits. The
        padding is dropped in here, after DataParallel has split the rows."""
        ids, rates = ids.view(*ids.shape[:2], -1), defaultdict(float, self.dropouts if self.training else {})
        layout = Layout(ids[..., 0] != PAD, self.limit, self.padding_in_norm)
        stem = self.init_conv(dropout(self.embed(ids[layout.real], rates["word"]), rates["embed"]), layout)
        outputs: list[Tensor] = []
        for layer, (_, source, skips) in zip(self.layers, self.architecture, strict=True):
            outputs.append(layer(outputs[source] if outputs else stem, [outputs[j] for j in skips], layout))
        x = self.linear_combine(outputs)
        pooled = x.new_zeros(len(ids), x.shape[1])
        if self.output_type == "avg":
            pooled = pooled.index_add_(0, layout.text, x) / layout.lengths[:, None]
        else:
            pooled = pooled.scatter_reduce(0, layout.text[:, None].expand_as(x), x, "amax", include_self=False)
        return self.linear_out(dropout(pooled, rates["final_output"]))

    def embed(self, pieces: Tensor, word_dropout: float) -> Tensor:
        """(T, G) -> (T, embedding_size): the word's vector, plus its n n-grams' over the root of n."""
        if word_dropout:  # the n-grams stay, as they do for a word that is really unknown
            pieces[:, 0].masked_fill_(torch.rand(len(pieces), device=pieces.device) < word_dropout, UNKNOWN)
        present = pieces != PAD
        sizes = present.sum(1)
        weights = (sizes - 1).clamp(min=1).rsqrt()[:, None].repeat(1, pieces.shape[1]).to(self.embedding.weight)
        weights[:, 0] = 1
        bags = pieces[present].long(), self.embedding.weight, sizes.cumsum(0) - sizes
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=weights[present])


def build_model(settings: Mapping[str, Any], encoder: Mapping[str, Any]) -> TextNAS:
    names = "embedding_size", "max_input_length", "output_type", "is_mask", "padding_in_norm"
    rates = {name.removesuffix("_keep_prob"): 1 - v for name, v in settings.items() if name.endswith("_keep_prob")}
    return TextNAS(
        len(encoder["vocabulary"]),
        len(encoder["classes"]),
        encoder["architecture"],
        channels=settings["child_out_filters"] * settings["child_out_filters_scale"],
        dropouts=rates | {"word": settings["word_dropout"]},
        **{name: settings[name] for name in names},
    )


# ----------------------------------------------------------------------------------------------------- evaluation


@torch.no_grad()
def logits_of(model: TextNAS, texts: Encoded, batch_size: int) -> Tensor:
    """(N, classes). An empty text gets NaN."""
    logits = torch.full((len(texts), model.linear_out.out_features), math.nan)
    rows = np.flatnonzero(texts.texts.lengths)
    for start in log.counted(range(0, len(rows), batch_size), "scoring"):
        batch = rows[start : start + batch_size]
        logits[batch] = model.eval()(texts.batch(batch).to(model.linear_out.weight.device)).cpu()
    return logits


def per_class(guesses: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    hits = labels[guesses == labels]
    actual, guessed, right = (x[x >= 0].bincount(minlength=classes) for x in (labels, guesses, hits))
    scores = {"precision": right / guessed, "recall": right / actual, "f1": 2 * right / (actual + guessed)}
    return {"texts": actual, "predicted": guessed} | scores


def score(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """A label that training never saw counts as a mistake, and is left out of the loss. Macro-F1 is over the classes
    that occur or are predicted."""
    logits, labels = (x[(labels >= -1) & ~logits[:, 0].isnan()] for x in (logits, labels))
    if not len(labels):
        return {}
    guesses, known = logits.argmax(1), labels >= 0
    scores = {"accuracy": (guesses == labels).double().mean()}
    scores["macro_f1"] = per_class(guesses, labels, logits.shape[1])["f1"].nanmean()
    scores |= {"loss": F.cross_entropy(logits[known].double(), labels[known])} if known.any() else {}
    return {name: float(value) for name, value in scores.items()}


def evaluate(model: TextNAS, texts: Encoded, args: Namespace) -> dict[str, float]:
    logits = logits_of(model, texts, args.eval_batch_size)
    return score(logits, texts.labels) if logits.isfinite().all() else {"accuracy": math.nan}


def baseline(labels: Tensor, encoder: Mapping[str, Any]) -> dict[str, float]:
    """Always the commonest class of the training data."""
    return score(torch.tensor(encoder["counts"]).add(0.5).log().expand(len(labels), -1), labels)


def report_classes(logits: Tensor, labels: Tensor, classes: Sequence[str], path: Path | None = None) -> None:
    scored = (labels >= -1) & ~logits[:, 0].isnan()
    columns = per_class(logits[scored].argmax(1), labels[scored], len(classes))
    cells = ([None if math.isnan(v) else round(v, 4) for v in column.tolist()] for column in columns.values())
    table = list(zip(classes, *cells, strict=True))
    for name, *row in table[:30]:
        log.info(f"  {name}: {log.fields(dict(zip(columns, row, strict=True)))}")
    if unknown := int((labels == -1).sum()):
        log.warn(f"{unknown:,} texts have a label that training never saw, and count as mistakes")
    if path:
        with predictions.writer(path, ["class", *columns]) as write:
            write(table)


# ------------------------------------------------------------------------------------------------------- training

OWN_FILES = ["model.pth", "best_model.pth", "classes.csv"]
UPSTREAM_KEY = "child_model_state_dict"


def learning_rate(args: Namespace, epoch: int) -> float:
    """Cosine cycles with restarts (Loshchilov and Hutter 2017), stepped once an epoch."""
    length = args.child_lr_T_0
    while epoch >= length:
        epoch, length = epoch - length, length * args.child_lr_T_mul
    return args.child_lr_min + (args.child_lr_max - args.child_lr_min) * (1 + math.cos(math.pi * epoch / length)) / 2


def clip_each(parameters: Iterable[Tensor], bound: float) -> float:
    """Limit the norm of each gradient by itself. Returns their joint norm from before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norms = torch.stack([gradient.flatten() @ gradient.flatten() for gradient in gradients]).sqrt().tolist()
    for gradient, norm in zip(gradients, norms, strict=True):
        if norm > bound > 0:
            gradient.mul_(bound / (norm + 1e-6))
    return math.hypot(*norms)


class Learner:
    """`scored` is the model that is validated and kept: the one in training, or a moving average of it."""

    def __init__(self, model: TextNAS, args: Namespace, per_epoch: int) -> None:
        self.model, self.net, self.args, self.per_epoch = model, device.parallel(model, args), args, per_epoch
        self.device = model.linear_out.weight.device
        self.scored = copy.deepcopy(model) if args.average_epochs else model
        options = {"eps": args.adam_eps, "weight_decay": args.child_l2_reg}
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True, **options)
        graded = args.graded and args.is_binary
        self.odds = torch.tensor([[1 - p, p] for p in ODDS], device=self.device) if graded else None

    def step(self, texts: Encoded, rows: np.ndarray, rate: float) -> tuple[float, float, int]:
        """One update. Returns the loss, the norm of the gradient and the number of right answers."""
        self.optimizer.zero_grad()
        loss, right = torch.zeros(()), 0
        if len(own := ranks.share(rows)):
            with device.autocast(self.device, self.args):
                logits = self.net.train()(texts.batch(own).to(self.device)).float()
            labels = texts.labels[own].to(self.device)
            targets = labels if self.odds is None else F.pad(self.odds[labels], (0, logits.shape[1] - 2))
            loss = F.cross_entropy(logits, targets, reduction="sum") / len(rows)
            loss.backward()
            right = int((logits.argmax(1) == (labels if self.odds is None else labels > 2)).sum())
        ranks.sum_gradients(self.model.parameters())
        ranks.copy_buffers(self.model)
        norm = clip_each(self.model.parameters(), self.args.child_grad_bound)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return ranks.total(loss.item()), norm, int(ranks.total(right))

    def average(self, step: int) -> None:
        """Every few steps is enough. Early on the span is shorter, so that the random start is soon forgotten."""
        if self.scored is not self.model and step % 4 == 0:
            share = min(1, 4 / min(self.args.average_epochs * self.per_epoch, 1 + step / 4))
            for mean, now in zip(self.scored.state_dict().values(), self.model.state_dict().values(), strict=True):
                mean.copy_(now) if share == 1 or not now.is_floating_point() else mean.lerp_(now, share)


def new_model(
    args: Namespace, encoder: Mapping[str, Any], where: torch.device, run: Run, source: Mapping[str, Any]
) -> TextNAS:
    vectors: dict[int, np.ndarray] = {}
    if args.embedding_path and (run.resuming or source):
        args.embedding_size = run.saved_settings.get("embedding_size") or source["model"]["embedding.weight"].shape[1]
    elif args.embedding_path:
        width, vectors = read_vectors(Path(args.embedding_path), encoder["vocabulary"], args.lowercase)
        if "embedding_size" in args.typed and args.embedding_size != width:
            raise InputError(f"--embedding_size is {args.embedding_size}, but the vectors' is {width}; drop the flag")
        args.embedding_size = width
    model = device.build(lambda: build_model(vars(args), encoder), where, "Lower --child_out_filters")
    with torch.no_grad():
        model.embedding.weight[UNKNOWN:].uniform_(-args.init_range, args.init_range)
        for row, vector in vectors.items():
            model.embedding.weight[row] = torch.from_numpy(vector)
    if source:
        copy_weights(model, encoder, source)
    log.info(log.fields({"layers": len(model.layers), "vocabulary": len(encoder["vocabulary"])}))
    return model


def copy_weights(model: TextNAS, encoder: Mapping[str, Any], source: Mapping[str, Any]) -> None:
    """Words and classes are matched by name. Upstream's files have neither, so their shapes must fit."""
    before, by_id = source.get("encoders"), {"embedding": "vocabulary", "linear_out": "classes"}
    kinds = {name: by_id.get(name.partition(".")[0]) for name in model.state_dict()}
    ids = {name: (encoder[kind], before[kind]) for name, kind in kinds.items() if kind and before}
    checkpoint.copy_weights(model, source["model"], ids)


def save_for_upstream(run: Run, learner: Learner, name: str, model: TextNAS) -> None:
    """Upstream's keys beside ours, so that either program can load the file."""
    content = run.latest(model) | {"epoch": run.step // learner.per_epoch}
    content |= {UPSTREAM_KEY: content["model"], "optimizer_state_dict": learner.optimizer.state_dict()}
    checkpoint.save(Path(run.args.output_dir, name), content)


def upstreams_checkpoint(run: Run) -> dict[str, Any]:
    """What --load_checkpoint goes on from, in a folder that holds no run of ours."""
    path, args = Path(run.args.output_dir, "model.pth"), run.args
    if args.load_checkpoint and not run.resuming:
        if path.exists():
            return checkpoint.load(path, TRAINER)
        log.warn(f"there is no {path} to go on from, so this is a new run")
    elif path.exists() and not path.with_name("config.json").exists():
        raise InputError(f"{path} would be lost. Go on from it with --load_checkpoint true, or change --output_dir")
    return {}


def train(args: Namespace) -> None:
    with Run(args, TRAINER, __file__, OWN_FILES) as run:
        where, architecture, earlier = device.select(args), read_architecture(args), upstreams_checkpoint(run)
        torch.backends.cudnn.deterministic = args.fixed_seed
        source = earlier or run.starting_weights()
        if not args.train_data:
            use_demo_data(args, run.workspace())
        data = load_data(args, run.saved_settings)
        data.encoder["architecture"] = architecture
        model = new_model(args, data.encoder, where, run, source)
        learner = Learner(model, args, math.ceil(len(data.train) / args.batch_size))
        if "optimizer_state_dict" in earlier:
            groups = learner.optimizer.state_dict()["param_groups"]
            learner.optimizer.load_state_dict(earlier["optimizer_state_dict"] | {"param_groups": groups})
            run.step = min(earlier["epoch"], args.num_epochs) * learner.per_epoch
        if learner.scored is not learner.model:  # these tensors are the average's own, so each checkpoint has it
            learner.scored.load_state_dict(run.state.get("average", learner.model.state_dict()))
            run.state["average"] = learner.scored.state_dict()
        parts = {"training": data.train, "validation": data.valid, "test": data.test}
        marks = {name: part.texts.fingerprint() for name, part in parts.items() if len(part)}
        run.begin(
            learner.model,
            [learner.optimizer],
            steps=args.num_epochs * learner.per_epoch,
            encoders=data.encoder,
            data=marks | {"architecture": folder.fingerprint(repr(architecture).encode())},
            columns="epoch lr train_loss valid_loss train_accuracy valid_accuracy valid_macro_f1".split(),
            may_change=NO_EFFECT_ON_WEIGHTS + IDLE_FLAGS,
        )
        if not run.finished:
            log.settings(args, "num_epochs", "batch_size", "min_count")
            train_epochs(run, learner, data)
            finish(run, learner, data)
        run.report("accuracy", "commonest class")


def train_epochs(run: Run, learner: Learner, data: Data) -> None:
    args, per_epoch, began = run.args, learner.per_epoch, time.perf_counter()
    sums = run.state.setdefault("sums", [0.0, 0, 0])  # loss, right answers and texts since a validation
    marks = {math.ceil(per_epoch * (k + 1) / args.evals_per_epoch) for k in range(min(args.evals_per_epoch, per_epoch))}
    for epoch in range(run.state.setdefault("epoch", run.step // per_epoch), args.num_epochs):
        order, rate = np.random.default_rng([args.seed, epoch]).permutation(len(data.train)), learning_rate(args, epoch)
        validating = (epoch + 1) % args.eval_every_epochs == 0 or epoch + 1 == args.num_epochs
        while True:
            done = run.step - epoch * per_epoch
            if validating and done in marks and sums[2]:
                validate(run, learner, data, {"epoch": epoch, "lr": rate})
            if done == per_epoch:
                break
            rows = order[done * args.batch_size :][: args.batch_size]
            with run.training_step(len(rows)):
                loss, norm, right = learner.step(data.train, rows, rate)
                learner.average(run.step)
                sums[:] = sums[0] + run.require_finite(loss) * len(rows), sums[1] + right, sums[2] + len(rows)
            if args.log_every and run.step % args.log_every == 0:
                line = f"epoch={epoch:<5} ch_step={run.step:<6} loss={loss:<8.6f} lr={rate:<8.4f} |g|={norm:<8.4f}"
                log.info(f"{line} tr_acc={right:<3}/{len(rows):>3} mins={(time.perf_counter() - began) / 60:.2f}")
        save_for_upstream(run, learner, "model.pth", learner.model)
        run.state["epoch"] = epoch + 1


def validate(run: Run, learner: Learner, data: Data, row: dict[str, Any]) -> None:
    args, (loss, right, texts) = run.args, run.state["sums"]
    valid = evaluate(learner.scored, data.valid, args)
    if args.preset in ("upstream", "paper") and (test := evaluate(learner.scored, data.test, args)).get("loss"):
        log.info(f"Epoch {row['epoch'] + 1}: Eval")  # upstream's lines; the test score decides nothing
        log.info(f"ch_step={run.step} test_accuracy={test['accuracy']:.4f} test_loss={test['loss']:.4f}")
    run.keep_if_best(valid, "accuracy", learner.scored)
    if run.best["step"] == run.step:
        save_for_upstream(run, learner, "best_model.pth", learner.scored)
    row |= {"train_loss": loss / texts, "train_accuracy": right / texts} | {f"valid_{k}": v for k, v in valid.items()}
    run.record(row)
    run.state["sums"][:] = 0.0, 0, 0


def finish(run: Run, learner: Learner, data: Data) -> None:
    if not run.best:  # --load_checkpoint had no epoch left to train
        run.keep_if_best(evaluate(learner.scored, data.valid, run.args), "accuracy", learner.scored)
    best, texts = run.best_model(), data.test if len(data.test) else data.valid
    logits = logits_of(best, texts, run.args.eval_batch_size)
    run.save()
    if len(texts):
        log.info(f"by class, on the {'test' if len(data.test) else 'validation'} data:")
        report_classes(logits, texts.labels, data.encoder["classes"], Path(run.args.output_dir, "classes.csv"))
    test = score(logits, texts.labels) if len(data.test) else {}
    run.finish(run.best["valid"], test, *(baseline(part.labels, data.encoder) for part in (data.valid, data.test)))


# ----------------------------------------------------------------------------------------------------- prediction


def load_model(args: Namespace) -> tuple[TextNAS, dict[str, Any], Namespace]:
    """The model, its encoder, and the flags with its own settings in them."""
    saved = checkpoint.load_trained(args, TRAINER)
    if "encoders" in saved:
        cli.refuse_other_model(args, saved["settings"], MODEL_FLAGS)
        encoder, settings = saved["encoders"], saved["settings"]
    elif args.train_data and "embedding.weight" in saved["model"]:
        encoder = load_data(args, {}).encoder | {"architecture": read_architecture(args)}
        settings = vars(args) | {"embedding_size": saved["model"]["embedding.weight"].shape[1]}
    else:
        raise InputError("upstream's checkpoints have no vocabulary: give the --data_path and flags of their run")
    model = build_model(settings, encoder)
    checkpoint.copy_weights(model, saved["model"])
    return model, encoder, Namespace(**vars(args) | {name: settings[name] for name in MODEL_FLAGS})


def predict(args: Namespace) -> None:
    where, (model, encoder, args), path = device.select(args), load_model(args), predictions.output_path(args)
    sentences, classes = read(args.predict, args, encoder["schema"], labelled=False), encoder["classes"]
    block, scored, cut, empty = list(islice(sentences, 20_000)), [], 0, 0
    if not block:
        raise InputError(f"{args.predict} has no text")
    ids, limit = list(block[0].ids), args.max_input_length

    def answer(p: np.ndarray, length: int) -> list[Any]:
        note = f"cut to {limit} tokens" if length > limit else None
        return [classes[p.argmax()], *p, note] if length else [*[None] * (1 + len(classes)), "empty text"]

    with predictions.writer(path, [*ids, "text", "prediction", *(f"p_{name}" for name in classes), "note"]) as write:
        while block:
            texts = Encoded(Texts.of(block, args), encoder, args)
            logits, lengths = logits_of(model.to(where), texts, args.eval_batch_size), texts.texts.lengths
            answers = map(answer, logits.softmax(1).numpy(), lengths)
            write([*map(s.ids.get, ids), s.text, *cells] for s, cells in zip(block, answers, strict=True))
            scored.append((logits[texts.labels >= -1], texts.labels[texts.labels >= -1]))
            cut, empty = cut + (lengths > limit).sum(), empty + (lengths == 0).sum()
            block = list(islice(sentences, 20_000))
    log.info(f"{empty:,} texts were empty, and {cut:,} were cut to {limit} tokens")
    logits, labels = (torch.cat(part) for part in zip(*scored, strict=True))
    if scores := score(logits, labels):
        report_classes(logits, labels, classes)
        log.scores(scores, "commonest class", baseline(labels, encoder))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    if not args.predict or (args.train_data and not args.checkpoint):
        train(args)
    if args.predict:
        predict(args)


if __name__ == "__main__":
    sys.exit(main())
