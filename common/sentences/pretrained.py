"""Pretrained vectors for words: those of a frozen encoder from the transformers library, or those of a text file."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.errors import InputError, require
from common.folder import fingerprint
from common.hardware import CPU
from common.sentences.texts import BRACKETS, Texts
from common.tables.text import TextFile
from common.tables.values import is_number

BATCH_TEXTS = 64
MAX_PIECES = 512
VECTOR_SCALE = 0.25  # about the size that trained word vectors reach, so that neither kind drowns the other
UNBRACKETED = {name: bracket for bracket, upper in BRACKETS.items() for name in (upper, upper.lower())}
CLITICS = {"n't", "'s", "'re", "'ve", "'ll", "'d", "'m"}
COUNT_AND_WIDTH = re.compile(r"\d+ \d+")  # word2vec's first line


class Pretrained:
    """Gives each word a vector in its context.

    `name` is a folder, or a model on the Hugging Face hub, which is downloaded only if it is not in the cache.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        place = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.tokenizer, model, missing = _load(place)
        if not self.tokenizer.is_fast or self.tokenizer.pad_token is None or model.config.is_encoder_decoder:
            raise InputError(f"--encoder {name} is not an encoder like BERT, with a fast tokenizer that can pad")
        pieces = self.tokenizer.get_vocab()
        if len(pieces.keys() - self.tokenizer.all_special_tokens) <= 1:  # which is what transformers makes up
            raise InputError(f"--encoder {name} has no tokenizer files. Add them with tokenizer.save_pretrained")
        unloaded = [key for key in missing if "pooler" not in key]  # that part is not used
        if unloaded:
            raise InputError(f"--encoder {name} lacks {len(unloaded)} of its model's weights, such as {min(unloaded)}")
        digest = hashlib.sha256()
        for key, weight in sorted(model.named_parameters()):
            if key not in missing:
                digest.update(weight.detach().contiguous().numpy())
        self.width: int = model.config.hidden_size
        self.record = {"name": place, "fingerprint": digest.hexdigest()[:16], "width": self.width}  # for checkpoints
        self.record["vocabulary"] = fingerprint(repr(sorted(pieces.items())).encode())

        # XLNet has no limit, and gives -1. RoBERTa numbers its positions on from that of the padding.
        positions = getattr(model.config, "max_position_embeddings", -1)
        padding = getattr(getattr(model, "embeddings", None), "padding_idx", None)
        positions -= 0 if padding is None else padding + 1
        self.most_pieces = min(MAX_PIECES, self.tokenizer.model_max_length, positions if positions > 0 else MAX_PIECES)
        self.tokenizer.padding_side = "right"
        self.model = model.to(device).eval()

    @torch.no_grad()
    def vectors(self, texts: Texts, lengths: np.ndarray) -> Tensor:
        """(tokens, width) in float16: those of the first `lengths` words of each example, one after another."""
        tokens = int(lengths.sum())
        CPU.require_memory(4 * tokens * self.width, "keeping the vectors of --encoder", "Give fewer texts")
        found = torch.zeros(tokens, self.width, dtype=torch.float16)
        ends = lengths.cumsum()
        order = np.argsort(lengths, kind="stable")  # so that a batch has little padding
        order = order[lengths[order] > 0]
        for first in log.counted(range(0, len(order), BATCH_TEXTS), "encoding"):
            rows = order[first : first + BATCH_TEXTS]
            words = [[texts.words[token] for token in texts.tokens_of(row)[: lengths[row]]] for row in rows]
            batch, starts = zip(*map(_joined, words), strict=True)
            pieces = self.tokenizer(list(batch), padding=True, truncation=True, max_length=self.most_pieces)
            states = self._states(pieces)  # (B, pieces, width)
            states = VECTOR_SCALE * F.layer_norm(states, [self.width]).cpu()
            for index, row in enumerate(rows):
                # A word gets the vector of its first piece. One that is cut off gets that of the text's start.
                places = [pieces.char_to_token(index, start) or 0 for start in starts[index]]
                found[ends[row] - lengths[row] : ends[row]] = states[index, places]
        return found

    def _states(self, pieces: Mapping[str, Any]) -> Tensor:
        inputs = {name: torch.tensor(values, device=self.model.device) for name, values in pieces.items()}
        try:
            outputs = self.model(**inputs, output_hidden_states=True, return_dict=True)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"--encoder {self.record['name']} cannot read its tokenizer's pieces: {error}") from error
        return outputs.get("last_hidden_state", outputs.hidden_states[-1])  # DPR has only the second


def check_same(record: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Both are a Pretrained's `record`."""
    if any(record[key] != stored[key] for key in stored.keys() - {"name"}):
        raise InputError(f"{record['name']} has other weights or another vocabulary than this run's; see --encoder")


def _load(name: str) -> tuple[Any, Any, set[str]]:
    """The tokenizer, the model, and the names of the weights that its files lack. No code of theirs is run."""
    transformers = require("transformers", "--encoder")
    logging = transformers.logging
    with ExitStack() as undo, torch.random.fork_rng([]):  # parts that the files lack start at random
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        for offline in (True, False):
            options = {"local_files_only": offline, "trust_remote_code": False}
            try:
                from_files = transformers.AutoModel.from_pretrained
                model, report = from_files(name, dtype=torch.float32, output_loading_info=True, **options)
                return transformers.AutoTokenizer.from_pretrained(name, **options), model, report["missing_keys"]
            except Exception as error:  # the hub, the tokenizers and the weights' readers each have types of their own
                cause = str(error).strip().partition("\n")[0]
    raise InputError(f"cannot load --encoder {name}: {cause}")


def _joined(words: Sequence[str]) -> tuple[str, list[int]]:
    """The text as people write it, and where each word starts."""
    text = ""
    starts = []
    for word in words:
        if text and word.lower() not in CLITICS:
            text += " "
        starts.append(len(text))
        text += UNBRACKETED.get(word, word)
    return text, starts


def vector_width(path: Path) -> int:
    """That of a GloVe, word2vec or fastText text file."""
    first = next((line.rstrip(" ") for _, line in TextFile(path, errors="replace").lines() if line.strip(" ")), "")
    if COUNT_AND_WIDTH.fullmatch(first):
        return int(first.split()[1])
    width = len(list(takewhile(is_number, reversed(first.split(" ")[1:]))))  # the first word is never a number
    if not width:
        raise InputError(f"{path}, line 1: expected a word and its numbers, as text")
    return width


def read_vectors(path: Path, rows: Mapping[str, int], lowercase: bool) -> dict[int, Tensor]:
    """Such a file's vectors, by the words' rows. It is streamed.

    A repeated word's last line wins. With `lowercase` the first spelling does, since these files put common ones first.
    """
    width = vector_width(path)
    skipped = 0
    vectors: dict[int, Tensor] = {}
    try:
        for number, line in TextFile(path, errors="replace").lines():  # since word2vec cuts words inside a letter
            line = line.rstrip(" ")
            if not line or (number == 1 and COUNT_AND_WIDTH.fullmatch(line)):
                continue
            spaces = line.count(" ")  # most lines are never split, which saves most of the time
            if not 0 < width <= spaces:
                raise ValueError
            word = line[: line.find(" ")]
            if spaces > width or "\N{REPLACEMENT CHARACTER}" in word:
                skipped += 1
                continue
            row = rows.get(word.lower() if lowercase else word)
            if row is None or (lowercase and row in vectors):
                continue
            vectors[row] = torch.from_numpy(np.asarray_chkfinite(line.split(" ")[1:], np.float32))
    except ValueError:
        raise InputError(f"{path}, line {number}: expected a word and {width} numbers, as text") from None
    if skipped:
        log.info(f"{path}: skipped {skipped:,} entries that are phrases or are not UTF-8")
    if not vectors:
        raise InputError(f"{path} has no vector for any word of the data")
    words = sum(not piece.startswith(" ") for piece in rows)  # as n-grams do
    log.info(f"{path}: {width}-wide vectors for {len(vectors):,} of {words:,} words ({len(vectors) / words:.1%})")
    return vectors
