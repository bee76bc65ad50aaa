"""Training, validation and test texts: `read_corpus` reads and splits them, and `encode` makes them ready for a model.

These are two steps because the length limit and the vocabulary's size may depend on what was read.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import log
from common.errors import InputError
from common.sentences.columns import Schema, is_training
from common.sentences.encoding import Encoded, Encoding, build_vocabulary
from common.sentences.labels import BINARY, NEUTRAL, choose_classes, label_rules, to_binary, with_rules
from common.sentences.pretrained import Pretrained
from common.sentences.reading import Reader
from common.sentences.texts import Texts
from common.tables.checks import warn_of_overlap
from common.tables.options import Sources

CLASSES_SHOWN = 30


@dataclass(frozen=True)
class Selection:
    """The flags that decide the examples and the classes. `cli.pick` fills each field from the flag of its name."""

    lowercase: bool
    is_binary: bool
    graded: bool
    class_num: int | None
    train_ratio: float
    valid_ratio: float
    preset: str = "tuned"


@dataclass
class Corpus:
    """A part that the user does not have is empty."""

    schema: Schema
    train: Texts
    valid: Texts
    test: Texts
    graded: bool  # the classes are two, but training is on all five grades


@dataclass
class Data:
    encoders: dict[str, Any]  # all that prediction needs: schema, classes, their counts in training, and vocabulary
    train: Encoded
    valid: Encoded
    test: Encoded

    def add_vectors(self, pretrained: Pretrained) -> None:
        log.info(f"encoder: {pretrained.name}")
        self.encoders["pretrained"] = pretrained.record()
        for part in (self.train, self.valid, self.test):
            part.vectors = pretrained.vectors(part.texts, part.limit)

    def fingerprints(self) -> dict[str, str]:
        parts = {"training": self.train, "validation": self.valid, "test": self.test}
        found = {name: part.texts.fingerprint() for name, part in parts.items() if len(part)}
        if "pretrained" in self.encoders:
            found["encoder's"] = self.encoders["pretrained"]["fingerprint"]
        return found


def read_corpus(sources: Sources, reader: Reader, selection: Selection) -> Corpus:
    schema: Schema = {}
    is_binary = selection.is_binary
    graded = selection.graded and is_binary

    def read_part(path: str, phrases: bool, keep_neutral: bool = False) -> Texts:
        sentences = reader.read(path, schema)
        texts = Texts.of(sentences, lowercase=selection.lowercase, split_seed=sources.split_seed, phrases=phrases)
        if is_training(schema):
            schema["label_rules"] = label_rules(texts)
        texts = with_rules(texts, schema["label_rules"], is_binary, path)
        return _usable(texts, path, is_binary, keep_neutral)

    train = read_part(sources.train_data, phrases=True, keep_neutral=graded)
    schema["classes"] = choose_classes(
        train.labels,
        sources.train_data,
        is_binary=is_binary,
        from_trees=schema["format"] == "trees",
        class_num=selection.class_num,
    )
    if sources.valid_data:
        valid = read_part(sources.valid_data, phrases=True)
        _check_overlap("validation", valid, train)
    else:
        held = _held_out(train, sources)
        valid = train[held]
        train = train[~held]
        if graded:  # scores are on the two classes
            valid = valid[valid.labels != NEUTRAL]
    test = train[np.zeros(0, int)]
    if sources.test_data:
        test = read_part(sources.test_data, phrases=False)
        if selection.preset != "demo":  # whose few words make many texts alike
            _check_overlap("test", test, train)

    random = np.random.default_rng(sources.split_seed)
    train = train[random.random(len(train)) < selection.train_ratio]
    valid = valid[random.random(len(valid)) < selection.valid_ratio]
    if not len(train):
        raise InputError("--train_ratio leaves no example")
    return Corpus(schema, train, valid, test, graded)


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


def _held_out(texts: Texts, sources: Sources) -> np.ndarray:
    """Which examples are for validation. A tree's phrases stay with it, and at random so do repeats of a text."""
    held = texts.draws < sources.valid_fraction
    sentence_starts = texts.starts[texts.whole]
    if sources.split == "last" and sources.valid_fraction and len(sentence_starts):
        count = max(1, round(sources.valid_fraction * len(sentence_starts)))
        held = texts.starts >= sentence_starts[-count]
    if held.all():  # nothing would be left to train on
        return np.zeros_like(held)
    return held


def encode(corpus: Corpus, encoding: Encoding, min_count: int, vocabulary_from: str) -> Data:
    counted = [corpus.train]
    if vocabulary_from == "all":
        counted += [corpus.valid, corpus.test]
    vocabulary = build_vocabulary(counted, min_count, encoding.subwords)

    classes = corpus.schema["classes"]
    sentence_labels = corpus.train.labels[corpus.train.whole]
    found = Counter(to_binary(sentence_labels) if encoding.is_binary else sentence_labels)
    log.info(f"classes: {log.fields({name: found[name] for name in classes[:CLASSES_SHOWN]})}")
    encoders = {
        "schema": corpus.schema,
        "classes": classes,
        "vocabulary": vocabulary,
        "counts": [found[name] for name in classes],
    }

    def encode_part(name: str, texts: Texts, graded: bool = False) -> Encoded:
        unseen = sorted(set(texts.labels) - set(classes))
        if unseen and not encoding.is_binary:
            log.warn(f"{name}: labels that training does not have count as mistakes: {', '.join(unseen[:6])}")
        cut = (texts.lengths > encoding.max_input_length).sum()
        log.info(f"{name}: {len(texts):,} texts, {cut:,} of them cut to {encoding.max_input_length} tokens")
        return Encoded(texts, encoders, encoding, graded)

    return Data(
        encoders,
        train=encode_part("train", corpus.train, corpus.graded),
        valid=encode_part("valid", corpus.valid[corpus.valid.whole]),
        test=encode_part("test", corpus.test),
    )
