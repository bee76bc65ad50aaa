"""A frozen pretrained encoder from the transformers library, which gives each word a vector in its context."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.errors import InputError, require
from common.hardware import CPU, Hardware
from common.sentences.texts import Texts
from common.sentences.tokens import BRACKETS

BATCH_TEXTS = 64
MAX_PIECES = 512
VECTOR_SCALE = 0.25  # about the size that trained word vectors reach, so that neither kind drowns the other
UNBRACKETED = {name: bracket for bracket, upper in BRACKETS.items() for name in (upper, upper.lower())}
CLITICS = {"n't", "'s", "'re", "'ve", "'ll", "'d", "'m"}


class Pretrained:
    """`name` is a folder, or a model on the Hugging Face hub, which is downloaded only if it is not in the cache."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.hardware = hardware
        with torch.random.fork_rng(devices=[]):  # parts that the files lack start at random
            self.tokenizer, model, missing = _load(self.name)
        if not self.tokenizer.is_fast or self.tokenizer.pad_token is None or model.config.is_encoder_decoder:
            raise InputError(f"--encoder {name} is not an encoder like BERT, with a fast tokenizer that can pad")
        digest = hashlib.sha256()
        for key, weight in sorted(model.named_parameters()):
            if key not in missing:
                digest.update(weight.detach().contiguous().numpy())
        self.fingerprint = digest.hexdigest()[:16]
        self.width: int = model.config.hidden_size
        self.model = model.to(hardware.device).eval()

    def record(self) -> dict[str, Any]:
        """What a checkpoint stores."""
        return {"name": self.name, "fingerprint": self.fingerprint, "width": self.width}

    @torch.no_grad()
    def vectors(self, texts: Texts, limit: int) -> Tensor:
        """(tokens, width) in float16: those of the first `limit` words of each example, one example after another."""
        lengths = texts.lengths.clip(max=limit)
        ends = lengths.cumsum()
        size = 2 * self.width * int(lengths.sum())
        CPU.require_memory(2 * size, "keeping the vectors of --encoder", "Give fewer texts")
        found = torch.zeros(int(lengths.sum()), self.width, dtype=torch.float16)
        order = np.argsort(lengths, kind="stable")  # so that a batch has little padding
        order = order[lengths[order] > 0]
        for first in log.counted(range(0, len(order), BATCH_TEXTS), "encoding"):
            rows = order[first : first + BATCH_TEXTS]
            tokens = [texts.tokens[texts.starts[row] :][: lengths[row]] for row in rows]
            batch = [[texts.words[token] for token in own] for own in tokens]
            for row, own in zip(rows, self._encode(batch), strict=True):
                found[ends[row] - lengths[row] : ends[row]] = own
        return found

    def _encode(self, batch: Sequence[Sequence[str]]) -> list[Tensor]:
        """A word gets the vector of its first piece. One that is cut off gets that of the text's start."""
        texts, starts = zip(*map(_joined, batch), strict=True)
        most = min(MAX_PIECES, self.tokenizer.model_max_length, self.model.config.max_position_embeddings)
        pieces = self.tokenizer(list(texts), padding=True, truncation=True, max_length=most, return_tensors="pt")
        inputs = {name: tensor.to(self.hardware.device) for name, tensor in pieces.items()}
        states = self.model(**inputs).last_hidden_state  # (B, pieces, width)
        states = VECTOR_SCALE * F.layer_norm(states, [self.width]).cpu()
        places = [[pieces.char_to_token(row, start) or 0 for start in own] for row, own in enumerate(starts)]
        return [states[row, own] for row, own in enumerate(places)]


def _load(name: str) -> tuple[Any, Any, set[str]]:
    """The tokenizer, the model, and the names of the weights that its files lack. No code of theirs is run."""
    transformers = require("transformers", "--encoder")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def attempt(offline: bool) -> tuple[Any, Any, set[str]]:
        options = {"local_files_only": offline, "trust_remote_code": False}
        from_files = transformers.AutoModel.from_pretrained
        model, report = from_files(name, dtype=torch.float32, output_loading_info=True, **options)
        return transformers.AutoTokenizer.from_pretrained(name, **options), model, set(report["missing_keys"])

    with suppress(Exception):
        return attempt(offline=True)
    try:
        return attempt(offline=False)
    except Exception as error:  # the hub, the tokenizers and the weights' readers each have types of their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load --encoder {name}: {cause}") from error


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
