"""The labels of a click log: the usual spellings of yes and no, or any two values of which one is the positive."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from common import log
from common.errors import InputError
from common.tables.cells import Chunk
from common.tables.checks import missing_labels
from common.tables.numbers import MISSING

LABEL_NUMBER = re.compile(r"([+-]?[01])([.,]0*)?([eE]\+?0+)?")
LABELS = dict.fromkeys(["1", "+1", "true", "t", "yes", "y"], 1.0)
LABELS |= dict.fromkeys(["0", "-1", "false", "f", "no", "n"], 0.0)
NEAR_TIE = 0.9  # above this ratio of the two counts, which label is rarer could change from one day's log to the next


def usual_label(text: str) -> float | None:
    """1, 0, NaN where missing, or None for anything else."""
    if text.lower() in MISSING:
        return np.nan
    number = LABEL_NUMBER.fullmatch(text)
    return LABELS.get(number[1] if number else text.lower())


def _key(text: str) -> str:
    """Equal for two spellings of one label: Good and good, 2 and 2.0, >50K and >50K., yes and 1."""
    usual = usual_label(text)
    if usual in (0, 1):
        return f"{usual:g}"
    return re.sub(r"(?<=.)\.0*$", "", text.casefold())


def labels(chunk: Chunk, column: int, outcomes: Sequence[str] | None = None) -> np.ndarray:
    """1, 0, or NaN where missing. `outcomes` are the negative and the positive label, unless they are usual ones."""
    spellings, index = chunk.distinct(column)
    if outcomes:
        known = dict.fromkeys(MISSING, np.nan) | {_key(outcomes[0]): 0.0, _key(outcomes[1]): 1.0}
        values = [known.get(_key(text)) for text in spellings]
        expected = f"{outcomes[0]} or {outcomes[1]}"
    else:
        values = [usual_label(text) for text in spellings]
        expected = "0/1, -1/1, true/false or yes/no"
    if None in values:
        problem = f"is not {expected}, and there can be only two labels. Mend it, or set --label_column"
        raise chunk.spelling_error(column, spellings, index, values.index(None), problem)
    minus_ones = [which for which, text in enumerate(spellings) if text.startswith("-1") and values[which] == 0]
    if 0 < len(minus_ones) < values.count(0):
        problem = "stands beside 0. Leave an unknown label empty"
        raise chunk.spelling_error(column, spellings, index, minus_ones[0], problem)
    return np.array(values, np.float32).take(index)


def choose_outcomes(chunks: Iterable[Chunk], column: int, positive: str | None) -> list[str] | None:
    """The two commonest labels as `labels` takes them. Unless it is given, the positive one is the rarer."""
    spelled: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for chunk in chunks:
        spellings, index = chunk.distinct(column)
        for text, count in zip(spellings, np.bincount(index).tolist(), strict=True):
            counts[spelled.setdefault(_key(text), text)] += count
        common = [text for text, _ in counts.most_common(10)]
        missing = missing_labels(common)
        pair = [text for text in common if text not in missing][:2]
        are_usual = set(map(_key, pair)) == {"0", "1"}
        if are_usual or len(counts) > 1000:  # reading on would change nothing
            break
    if len(pair) < 2 or (are_usual and _key(positive or "1") == "1"):
        log.info("positive label: 1, true or yes")
        return None
    if positive:
        if _key(positive) not in map(_key, pair):
            raise InputError(f"--positive_label is {positive}, but the labels are {pair[0]} and {pair[1]}")
        pair.sort(key=lambda text: _key(text) == _key(positive))
    elif counts[pair[1]] > NEAR_TIE * counts[pair[0]]:
        pair.sort(key=_key)
    log.info(f"positive label: {pair[1]}, against {pair[0]} (see --positive_label)")
    return pair
