"""The file of predictions: a row for each new text, with its label and the probability of each class."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import log
from common.errors import InputError
from common.sentences import scores
from common.sentences.closing import logits_by_part
from common.sentences.encoding import NO_LABEL, Encoded, Encoding, vocabulary_rows
from common.sentences.labels import with_rules
from common.sentences.partner import Partner
from common.sentences.pretrained import Pretrained
from common.sentences.reading import Reader
from common.sentences.texts import Sentence, Texts
from common.tables import predictions
from common.tables.predictions import Target
from common.tables.typed import Source

BLOCK_TEXTS = 20_000  # held in memory at a time


@dataclass
class Classifier:
    """A trained model, and all that is needed to give it new texts."""

    model: nn.Module
    encoders: Mapping[str, Any]
    encoding: Encoding
    partner: Partner | None = None
    pretrained: Pretrained | None = None

    def __post_init__(self) -> None:
        self._rows = vocabulary_rows(self.encoders["vocabulary"])

    def encode(self, sentences: Sequence[Sentence], source: object) -> Encoded:
        texts = Texts.of(sentences, lowercase=self.encoding.lowercase)
        texts = with_rules(texts, self.encoders["schema"].get("label_rules", {}), self.encoding.is_binary, source)
        encoded = Encoded(texts, self.encoders, self.encoding, rows=self._rows)
        if self.pretrained:
            encoded.vectors = self.pretrained.vectors(texts, encoded.limit)
        return encoded

    def logits(self, texts: Encoded, batch_size: int) -> Tensor:
        return logits_by_part(scores.logits_of(self.model, texts, batch_size), self.partner, texts)["blend"]


def write_predictions(path: Target, classifier: Classifier, source: Source, reader: Reader, batch_size: int) -> None:
    """Classify the texts of the file `source`. Those that have a label are scored too."""
    sentences = reader.read(source, classifier.encoders["schema"], needs_labels=False)
    block = list(islice(sentences, BLOCK_TEXTS))
    if not block:
        raise InputError(f"{source} has no text")
    id_names = list(block[0].ids)
    probability_names = [f"p_{name}" for name in classifier.encoders["classes"]]
    header = [*id_names, "text", "prediction", *probability_names, "note"]

    limit = classifier.encoding.max_input_length
    empty = cut = 0
    labelled_logits = []
    labels = []
    with predictions.writer(path, header) as write:
        while block:
            encoded = classifier.encode(block, source)
            logits = classifier.logits(encoded, batch_size)
            write(_rows(block, id_names, encoded, logits.softmax(1).numpy()))
            has_label = encoded.labels != NO_LABEL
            labelled_logits.append(logits[has_label])
            labels.append(encoded.labels[has_label])
            empty += (encoded.texts.lengths == 0).sum()
            cut += (encoded.texts.lengths > limit).sum()
            block = list(islice(sentences, BLOCK_TEXTS))
    log.info(f"{empty:,} texts were empty, and {cut:,} were cut to {limit} tokens")
    _report_scores(torch.cat(labelled_logits), torch.cat(labels), classifier.encoders)


def _rows(
    block: Sequence[Sentence],
    id_names: Sequence[str],
    encoded: Encoded,
    probabilities: np.ndarray,
) -> Iterator[list[Any]]:
    no_answer = [None, *np.full(len(encoded.classes), np.nan, np.float32)]
    is_understood = encoded.has_known_word() | (encoded.vectors is not None)
    for row, (sentence, own) in enumerate(zip(block, probabilities, strict=True)):
        given = [*map(sentence.ids.get, id_names), sentence.text]
        length = encoded.texts.lengths[row]
        if not length:
            yield [*given, *no_answer, "empty text"]
            continue
        notes = [f"cut to {encoded.limit} tokens"] if length > encoded.limit else []
        if not is_understood[row]:
            notes.append("no known word")
        yield [*given, encoded.classes[own.argmax()], *own, "; ".join(notes) or None]


def _report_scores(logits: Tensor, labels: Tensor, encoders: Mapping[str, Any]) -> None:
    found = scores.score(logits, labels)
    if found:
        scores.report_classes(logits, labels, encoders["classes"])
        log.scores(found, scores.BASELINE_NAME, scores.baseline(labels, encoders["counts"]))
