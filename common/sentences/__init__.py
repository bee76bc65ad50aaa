"""Labelled texts. A script needs only the names here.

`load` reads and splits them, and `encode` chooses the vocabulary. `data.train.batch(rows, device)` is then a dict of
tensors: "ids" (B, longest, G), with each token's word and then its n-grams, filled up with PAD; "targets" (B, classes),
which are probabilities; under --encoder "vectors" (B, longest, width); and "lengths" (B,), which stay on the CPU.
A model takes the ids, the vectors or None, and the lengths, and gives (B, classes) logits.
"""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from common import cli, log
from common.errors import InputError
from common.sentences import reading, scores
from common.sentences.data import Corpus, Data, Encoders, apply_rules, encode, load
from common.sentences.encoding import NO_LABEL, PAD, UNKNOWN, Encoded, vocabulary_rows
from common.sentences.pretrained import Pretrained, check_same, read_vectors, vector_width
from common.sentences.scores import close, evaluate
from common.sentences.texts import Texts
from common.tables import options
from common.tables.checks import warn_of_unknown
from common.tables.predictions import Block, beside
from common.tables.serving import Model
from common.tables.typed import Source

__all__ = [
    "PAD",
    "UNKNOWN",
    "Corpus",
    "Data",
    "Encoders",
    "add_flags",
    "close",
    "encode",
    "evaluate",
    "load",
    "predictor",
    "read_vectors",
    "vector_width",
    "vocabulary_rows",
]

NO_KNOWN_WORD = "no known word"
BLOCK_TEXTS = 20_000  # held in memory at a time


def add_flags(parser: cli.Parser) -> None:
    parser.reword(split="What is held out. `last` takes the latest texts, or else the end of the file.")
    title = "texts (a column is given by name, or by number from 1)"
    add = parser.group(title, affects="nothing")  # the files are compared by their content
    add(
        "--format",
        choices=["trees", "table", "jsonl", "labelled", "lines"],
        help="The files' format, which is guessed unless given. `labelled` lines start with a label; `lines` do not.",
    )
    add("--text_column", metavar="COLUMN", help="The column or JSON key of the text. Columns such as a,b are joined.")
    add("--label_column", metavar="COLUMN", help="The column or JSON key of the label. It is guessed unless given.")
    add("--embedding_path", metavar="FILE", help="Start from the vectors in a GloVe, word2vec or fastText text file.")
    add("--eval_batch_size", type=cli.positive, default=128, help="The number of texts that are scored at a time.")
    add = parser.group(title, affects="model")
    add("--is_binary", **cli.OFF, help="Make labels 0 and 1 one class and 3 and 4 another, and leave out 2.")
    add("--max_input_length", type=cli.positive, default=64, help="A text is cut after this many tokens.")
    add("--lowercase", **cli.OFF, help="Ignore letter case.")
    add("--subwords", **cli.OFF, help="Add the vectors of its character n-grams to a word, even to an unknown one.")
    add = parser.group(title)
    add(
        "--encoder", metavar="NAME", help="Also read each word through this pretrained encoder, a hub name or a folder."
    )
    add("--graded", **cli.OFF, help="With --is_binary, train on all five labels as probabilities of the two classes.")
    add("--min_count", type=cli.positive, default=1, help="Words that are rarer than this count as unknown.")
    add(
        "--vocabulary_from",
        choices=["train", "all"],
        default="all",
        help="The data that gives the vocabulary. `all` adds the words of the validation and test data.",
    )
    add("--distinct", **cli.OFF, help="Train only once an epoch on a text that is repeated with the same label.")
    add(
        "--blend",
        **cli.OFF,
        affects="later",
        help="Also fit a linear model on n-grams, and predict with the best blend of the two.",
    )
    add = parser.group("upstream's other flags")
    add("--class_num", type=cli.positive, help="The number of classes, for labels from 0. It is counted otherwise.")
    add("--train_ratio", type=cli.share, default=1.0, help="The chance that a training example is kept.")
    add("--valid_ratio", type=cli.share, default=1.0, help="The chance that a validation example is kept.")
    options.add_flags(parser.group)


def predictor(model: nn.Module, saved: Mapping[str, Any], args: Namespace, device: torch.device) -> Model:
    """A label and each class's probability for each text. Texts with labels are scored.

    `saved` is the model's checkpoint.
    """
    encoders = saved["encoders"]
    schema = encoders["schema"]
    classes = encoders["classes"]
    rows = vocabulary_rows(encoders["vocabulary"])
    pretrained = None
    if "pretrained" in encoders:
        is_as_trained = args.encoder == saved["settings"]["encoder"]  # else it has moved
        name = encoders["pretrained"]["name"] if is_as_trained else args.encoder
        pretrained = Pretrained(name, device)
        check_same(pretrained.record, encoders["pretrained"])

    def predict(source: Source, read_options: options.ReadOptions) -> Iterator[Block]:
        sentences = reading.read(source, args, replace(read_options, keep_empty=True), schema)
        empty = cut = unknown = done = 0
        scored: list[tuple[torch.Tensor, torch.Tensor]] = []  # each block's logits and labels
        while block := list(islice(sentences, BLOCK_TEXTS)):
            if not scored:
                id_names = list(block[0].ids)  # a later part of a folder may lack some
            texts = Texts.of(block, args.lowercase)
            apply_rules(texts, schema, args.is_binary, source)
            encoded = Encoded(texts, args, rows, classes, pretrained)
            logits = scores.logits_by_part(model, encoded, args.eval_batch_size, saved.get("partner"))["blend"]
            ids = {name: [sentence.ids.get(name) for sentence in block] for name in id_names}
            answers = _answers(encoded, logits)
            yield beside(ids, {"text": [sentence.text for sentence in block], **answers})
            unknown += sum(NO_KNOWN_WORD in (note or "") for note in answers["note"])
            done += len(block)
            is_scored = (encoded.labels != NO_LABEL) & ~logits[:, 0].isnan()
            scored.append((logits[is_scored], encoded.labels[is_scored]))
            empty += (texts.lengths == 0).sum()
            cut += (texts.lengths > encoded.lengths).sum()
        if not scored:
            raise InputError(f"{source} has no text")
        log.info(f"{empty:,} texts were empty, and {cut:,} were cut to {args.max_input_length} tokens")
        warn_of_unknown(source, {"text": unknown}, done)
        logits, labels = map(torch.cat, zip(*scored, strict=True))
        if len(labels):
            scores.report_classes(logits, labels, classes)
            log.scores(scores.score(logits, labels), "commonest class", scores.baseline(labels, encoders["counts"]))

    return Model(predict, single_name="text")


def _answers(encoded: Encoded, logits: torch.Tensor) -> Block:
    probabilities = logits.softmax(1).numpy()
    labels = []
    notes = []
    for row, length in enumerate(encoded.lengths):
        labels.append(encoded.classes[probabilities[row].argmax()] if length else None)
        own = [f"cut to {length} tokens"] if length < encoded.texts.lengths[row] else []
        if not length:
            own.append("empty text")
        elif encoded.vectors is None and not encoded.has_known_word(row):
            own.append(NO_KNOWN_WORD)
        notes.append("; ".join(own) or None)
    by_class = {f"p_{name}": probabilities[:, number] for number, name in enumerate(encoded.classes)}
    return {"prediction": labels, **by_class, "note": notes}
