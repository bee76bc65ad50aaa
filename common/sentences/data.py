"""Training, validation and test texts: their labels and classes, the split, and the vocabulary."""

from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from common import cli, log
from common.errors import InputError
from common.folder import fingerprint
from common.hardware import CPU
from common.run import Run
from common.sentences import reading
from common.sentences.demo import write_demo
from common.sentences.encoding import GRADES, Encoded, build_vocabulary, vocabulary_rows
from common.sentences.pretrained import Pretrained, check_same
from common.sentences.texts import BINARY, Texts
from common.tables.checks import (
    as_seen,
    check_classes,
    missing_labels,
    new_share,
    only_new,
    refuse_changed_file,
    warn_of_overlap,
)
from common.tables.options import ReadOptions, Sources, pick
from common.tables.values import category_key, is_missing

NEUTRAL = "2"
MAX_NUMBERED_CLASSES = 100_000
CLASSES_SHOWN = 30


class Encoders(TypedDict):
    schema: reading.Schema
    classes: list[str]
    counts: list[int]  # of each class's training texts
    vocabulary: list[str]
    seen_rows: Tensor  # a hash of each text that the network learns from
    pretrained: NotRequired[dict[str, Any]]  # the `record` of --encoder
    architecture: NotRequired[Any]  # which the script adds


@dataclass
class Corpus:
    """The texts as they were read and split. A part that the user does not have is empty."""

    schema: reading.Schema
    train: Texts
    valid: Texts
    test: Texts
    seen_rows: Tensor | None  # the keys of the texts that the starting weights have learnt from
    known_pieces: list[str]  # their vocabulary, which a warm start keeps
    new_share: float  # of the training texts, those that are new to a warm start on the same task

    def training_texts(self, args: Namespace) -> Texts:
        """Those of an epoch, given --distinct and --max_input_length."""
        return self.train.without_repeats(args.max_input_length) if args.distinct else self.train


@dataclass
class Data:
    encoders: Encoders
    fingerprints: dict[str, str]
    train: Encoded
    valid: Encoded
    test: Encoded


def load(args: Namespace, run: Run | None = None) -> Corpus:
    """The files that the flags name, or else the demo's. Call it after `run.starting_weights`."""
    cli.warn_unused(args, "graded", not args.is_binary, "without --is_binary")
    sources = pick(Sources, args)
    if not sources.train_data:
        demo_train, demo_test = write_demo(Path(args.output_dir))
        sources = replace(sources, train_data=demo_train, test_data=demo_test)
    seen_rows = None
    earlier: dict[str, Any] = {}
    if run:
        refuse_changed_file(run, "embedding_path")
        seen_rows = run.state.get("seen_rows")
        earlier = run.memory.get("encoders", earlier)
    schema: reading.Schema = {}
    earlier_classes = earlier.get("classes", [])
    train, valid, test = _read_parts(args, sources, schema, seen_rows, earlier_classes)
    share = new_share(train.keys, seen_rows) if _is_same_task(earlier_classes, schema) else 1.0
    return Corpus(schema, train, valid, test, seen_rows, earlier.get("vocabulary", []), share)


def _is_same_task(earlier_classes: list[str], schema: reading.Schema) -> bool:
    """One class in common is enough, since a day may lack some."""
    return not set(earlier_classes).isdisjoint(schema["classes"])


def encode(corpus: Corpus, args: Namespace, device: torch.device = CPU.device, earlier: Encoders | None = None) -> Data:
    """Choose the vocabulary, and encode each part. The `earlier` encoders are those of a run that is resumed."""
    train = corpus.training_texts(args)
    valid = corpus.valid
    test = corpus.test
    words = train.word_counts()
    if args.vocabulary_from == "all":
        words += valid.word_counts() + test.word_counts()
    vocabulary = build_vocabulary(words, args.min_count, args.subwords)
    vocabulary = list(dict.fromkeys(corpus.known_pieces + vocabulary))
    log.info(f"vocabulary={len(vocabulary)}")

    classes = corpus.schema["classes"]
    labels = train.labels[train.whole]
    found = Counter(map(BINARY.get, labels) if args.is_binary else labels)
    log.info(f"classes: {log.fields({name: found[name] for name in classes[:CLASSES_SHOWN]})}")
    encoders = Encoders(
        schema=corpus.schema,
        classes=classes,
        counts=[found[name] for name in classes],
        vocabulary=vocabulary,
        seen_rows=as_seen(np.unique(train.keys), corpus.seen_rows),
    )
    fingerprints = {}
    pretrained = args.encoder and Pretrained(args.encoder, device)
    if pretrained:
        log.info(f"encoder: {pretrained.record['name']}")
        encoders["pretrained"] = pretrained.record
        fingerprints["encoder's"] = pretrained.record["fingerprint"]
        if earlier and "pretrained" in earlier:
            check_same(pretrained.record, earlier["pretrained"])

    rows = vocabulary_rows(vocabulary)
    parts = []
    for name, texts in (("training", train), ("validation", valid[valid.whole]), ("test", test)):
        unseen = sorted(set(texts.labels) - set(classes))
        if unseen and not args.is_binary:
            log.warn(f"{name}: labels that training does not have count as mistakes: {', '.join(unseen[:6])}")
        cut = (texts.lengths > args.max_input_length).sum()
        log.info(f"{name}: {len(texts):,} texts, {cut:,} of them cut to {args.max_input_length} tokens")
        if len(texts):
            fingerprints[name] = fingerprint(texts.words, texts.tokens, texts.starts, texts.lengths, list(texts.labels))
        graded = texts is train and args.graded and args.is_binary
        parts.append(Encoded(texts, args, rows, classes, pretrained, graded))
    return Data(encoders, fingerprints, *parts)


def _read_parts(
    args: Namespace, sources: Sources, schema: reading.Schema, seen_rows: Tensor | None, earlier_classes: list[str]
) -> tuple[Texts, Texts, Texts]:
    def read_part(path: str, phrases: bool = True, keep_neutral: bool = False) -> Texts:
        sentences = reading.read(path, args, pick(ReadOptions, args), schema)
        texts = Texts.of(sentences, args.lowercase, args.split_seed, phrases)
        if reading.is_training(schema):
            found = set(texts.labels)
            real = found - missing_labels(found)
            schema["label_rules"] = {  # how the labels of every file are understood
                "not_missing": sorted(filter(is_missing, real)),  # such as NA beside EU
                "two_labels": not texts.from_trees and real <= {"0", "1"},  # which --is_binary must not take for grades
            }
        apply_rules(texts, schema, args.is_binary, path)
        return _usable(texts, path, args.is_binary, keep_neutral)

    train = read_part(sources.train_data, keep_neutral=args.graded)
    schema["classes"] = _choose_classes(train, args)
    if _is_same_task(earlier_classes, schema):
        schema["classes"] = list(dict.fromkeys(earlier_classes + schema["classes"]))
    if args.valid_data:
        valid = read_part(args.valid_data)
        _check_overlap("validation", valid, train)
    else:
        held = only_new(_held_out(train, args.split, args.valid_fraction), train.keys, seen_rows)
        valid = train[held]
        train = train[~held]
        if args.is_binary:  # scores are on the two classes, even under --graded
            valid = valid[valid.labels != NEUTRAL]
    test = train[:0]
    if sources.test_data:
        test = read_part(sources.test_data, phrases=False)
        if args.train_data:  # the demo's few words make many texts alike
            _check_overlap("test", test, train)

    random = np.random.default_rng(args.split_seed)
    train = train[random.random(len(train)) < args.train_ratio]
    valid = valid[random.random(len(valid)) < args.valid_ratio]
    if not len(train):
        raise InputError("--train_ratio leaves no example")
    return train, valid, test


def _usable(texts: Texts, path: str, is_binary: bool, keep_neutral: bool) -> Texts:
    """The examples that have words and a label."""
    empty = texts.lengths == 0
    unlabelled = (texts.labels == "") & ~empty
    skipped = empty | unlabelled
    if skipped.any():
        log.warn(f"{path}: skipped {empty.sum():,} empty texts, and {unlabelled.sum():,} without a label")
    if is_binary:
        others = set(texts.labels) - BINARY.keys()
        if others:
            raise InputError(f"{path} has the label {min(others)!r}, but --is_binary is for labels 0 to 4")
        if not keep_neutral:
            skipped |= texts.labels == NEUTRAL
    if skipped.all():
        raise InputError(f"{path} has no text with a label")
    return texts[~skipped]


def _check_overlap(part: str, texts: Texts, train: Texts) -> None:
    draws = texts.draws[texts.whole]  # which are hashes of the words
    warn_of_overlap(part, int(np.isin(draws, train.draws).sum()), len(draws), "texts")


def _held_out(texts: Texts, split: str, fraction: float) -> np.ndarray:
    """Which examples are for validation. A tree's phrases stay with it, and at random so do repeats of a text."""
    held = texts.draws < fraction
    sentence_starts = texts.starts[texts.whole]
    if split == "last" and fraction and len(sentence_starts):
        count = max(1, round(fraction * len(sentence_starts)))
        held = texts.starts >= sentence_starts[-count]
    if held.all():  # nothing would be left to train on
        return np.zeros_like(held)
    return held


def apply_rules(texts: Texts, schema: reading.Schema, is_binary: bool, source: object) -> None:
    """Spell the labels as the classes are, make a missing one "", and under --is_binary make them grades."""
    rules = schema["label_rules"]
    classes = schema.get("classes", [])
    found = [label for label, _ in Counter(texts.labels).most_common()]
    spellings = {category_key(label): label for label in reversed([*classes, *found])}
    renamed = {label: label if label in classes else spellings[category_key(label)] for label in found}
    renamed |= {label: "" for label in found if is_missing(label) and label not in rules["not_missing"]}
    real = set(renamed.values()) - {""}
    if is_binary and rules["two_labels"]:
        if real & {"2", "3", "4"}:
            raise InputError(f"{source} has labels up to 4, but the training data's were 0 and 1. Give it those two")
        renamed["1"] = "4"
    elif is_binary and real == {"0", "1"} and not texts.from_trees:
        log.warn(f"{source}: both 0 and 1 count as negative, as in the training data. Write a positive label as 4")
    texts.labels[:] = list(map(renamed.get, texts.labels))


def _choose_classes(train: Texts, args: Namespace) -> list[str]:
    """The classes, in the order of the model's outputs."""
    found = {"0", "1"} if args.is_binary else set(train.labels)
    has_five_grades = train.from_trees and not args.is_binary and found <= set(GRADES)  # a small file may lack one
    if args.class_num or has_five_grades:
        count = min(args.class_num or len(GRADES), MAX_NUMBERED_CLASSES)
        numbered = set(map(str, range(count)))
        if found <= numbered:
            found = numbered
        elif len(found) != args.class_num:
            raise InputError(f"--class_num is {args.class_num}, but the data has {len(found)} labels; drop the flag")
    classes = sorted(found, key=lambda name: (name.zfill(9) if name.isdigit() else name, name))  # 9 comes before 10
    check_classes(args.train_data, classes, len(train), "--label_column")
    return classes
