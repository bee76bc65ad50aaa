"""Splitting a text into words, and a word into character n-grams."""

import re
import unicodedata
from functools import cache

BRACKETS = {"{": "-LCB-", "}": "-RCB-", "(": "-LRB-", ")": "-RRB-"}  # as the treebank writes them
# Thai and Lao, Burmese, Khmer, kana, and two blocks of Chinese characters.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
NGRAM_SIZES = (4, 3, 5)  # in this order, since a long word keeps only its first n-grams
MAX_WORD_LENGTH = 30


@cache
def _token_pattern() -> re.Pattern[str]:
    """Words as the treebank has them: does n't, it 's, well-made, 3.5. Scripts without spaces go by characters."""
    characters = map(chr, range(0x300, 0x10000))
    marks = "".join(c for c in characters if unicodedata.category(c).startswith("M"))  # accents and vowel signs
    letter = rf"(?:[^\W{UNSPACED_SCRIPTS}]|[{marks}])"
    clitics = r"n't\b|'(?:s|re|ve|ll|d|m)\b"
    words = rf"\d+(?:[.,]\d+)+|{letter}+?(?=n't\b)|{letter}+(?:-{letter}+)*"
    return re.compile(rf"{clitics}|{words}|\.\.\.|--|\S[{marks}]*", re.IGNORECASE)


def tokenise(raw: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", raw).replace("\u2019", "'")
    plain = re.sub(r"<br ?/?>", " ", plain)
    return [BRACKETS.get(token, token) for token in _token_pattern().findall(plain)]


def ngrams(word: str) -> list[str]:
    """Each starts with a space, which no word does, so that both can share one vocabulary."""
    marked = f"<{word[:MAX_WORD_LENGTH]}>"
    found = []
    for size in NGRAM_SIZES:
        starts = range(len(marked) - size + 1)
        found += [f" {marked[start : start + size]}" for start in starts]
    return found
