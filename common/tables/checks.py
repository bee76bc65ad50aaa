"""Checks of a file: whether what was guessed makes sense, and how it relates to what a model has seen before."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log
from common.errors import InputError
from common.folder import WAYS_OUT
from common.run import Run
from common.tables.columns import name_key
from common.tables.dialect import Dialect
from common.tables.values import is_missing

ENOUGH_ROWS = 20  # fewer can look odd by chance
MANY_CLASSES = 20
MAX_OLDER_ROWS = 20_000_000  # so that the checkpoints of a nightly job stop growing
BETWEEN_LABELS = re.compile(r"""[\s,;|+/\[\]'"]+""")


def check_header(path: object, form: Dialect, known: Collection[str]) -> None:
    """For a file in which no header was found. `known` holds the keys of the column names to expect."""
    for delimiter in ",;\t|":
        cells = form.last_title.split(delimiter)
        if len(cells) > 1 and (len(cells) == len(form.names) or all(name_key(cell) in known for cell in cells)):
            problem = f"{form.last_title[:60]!r} was dropped as a title, but looks like a header"
            log.warn(f"{path}: {problem}. If it is, give it the rows' delimiter, or set --delimiter and --header true")
            return
    counts = map(Counter, zip(*form.sample, strict=True))
    pairs = zip(form.sample[0], counts, strict=True)
    first_counts = [own[first] for first, own in pairs if len(own) <= len(form.sample) / 10]
    if set(first_counts) == {1}:  # in every column whose values recur, the first does not
        log.warn(
            f"{path}: the first row is read as data, but is unlike the others. If it is a header, set --header true"
        )


def check_ids(source: object, role: str, distinct: int, rows: int) -> None:
    """Users and items must be several, and must recur."""
    if rows >= ENOUGH_ROWS and distinct in (1, rows):
        problem = f"all {rows:,} rows have the same {role}" if distinct == 1 else f"no {role} occurs twice"
        log.warn(f"{source}: {problem}, so nothing can be learnt of them. Check --{role}_column and --delimiter")


def check_classes(source: object, classes: Collection[str], rows: int, flag: str) -> None:
    combination = _combination(classes)
    if combination:
        problem = f"cells such as {combination!r} hold several labels, which makes {len(classes):,} classes"
        remedy = f"A row can have one label: keep one, join them with _ to make a class of each set, or check {flag}"
        if len(classes) > MANY_CLASSES:
            raise InputError(f"{source}: {problem}. {remedy}")
        log.warn(f"{source}: {problem}. {remedy}")
    if len(classes) < 2 or len(classes) > max(MANY_CLASSES, 0.9 * rows):
        raise InputError(f"{source}: {len(classes):,} labels on {rows:,} rows. Check {flag}")
    if rows >= ENOUGH_ROWS and len(classes) > rows / 2:
        log.warn(f"{source}: {len(classes):,} labels on {rows:,} rows are nearly a class for each. Check {flag}")


def _combination(classes: Collection[str]) -> str | None:
    """A class that is several labels, if the classes are sets drawn from fewer labels.

    Names of several words, such as `late delivery` and `late refund`, differ in that each word keeps its place.
    """
    split = {name: list(filter(None, BETWEEN_LABELS.split(name))) for name in sorted(classes)}
    combinations = [name for name, labels in split.items() if len(labels) > 1]
    firsts = {label for labels in split.values() for label in labels[:1]}
    laters = {label for labels in split.values() for label in labels[1:]}
    labels = firsts | laters
    if len(combinations) >= 3 and len(classes) > len(labels) and len(firsts & laters) > len(labels) / 2:
        return combinations[0]
    return None


def missing_labels(labels: Collection[str]) -> set[str]:
    """Those of a column's distinct labels that mean "no label".

    NA beside EU and AS is North America, none beside mild and severe is a grade, and - beside + is a class.
    """
    missing = set(filter(is_missing, labels))
    others = set(labels) - missing
    if len(others) < 2:  # nothing would be left to tell apart
        return missing & {""}
    if all(re.fullmatch("[A-Z]{2,5}", label) for label in others) and any(len(label) == 2 for label in others):
        missing.discard("NA")
    if any(re.search(r"[^\W\d]", label) for label in others):
        missing = {label for label in missing if label.lower() not in ("none", "nil")}
    if not all(re.search(r"\w", label) for label in others):
        missing -= {"-", ".", "?"}
    return missing


def missing_marker(values: np.ndarray) -> float | None:
    """A repeated value that lies far outside all the others, such as -99.99 near 400, or 99 on a scale of 1 to 5."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) <= 2:
        return None
    for end in (0, -1):
        others = np.delete(distinct, end)
        far = np.ptp(others) * max(1, 10 / len(others))  # the span of a few values says little
        if 1 < counts[end] < counts.sum() / 2 and abs(others - distinct[end]).min() > far:
            return float(distinct[end])
    return None


def warn_of_markers(source: object, column: str, *parts: np.ndarray) -> None:
    """For a target, whose values may come in parts that have their own scales."""
    for marker in sorted({marker for marker in map(missing_marker, parts) if marker is not None}):
        count = sum(np.sum(values == marker) for values in parts)
        problem = f"{column} is {marker:g} in {count:,} rows, far outside its other values"
        log.warn(f"{source}: {problem}. If that stands for a missing value, leave those cells empty")


def warn_of_unused(source: object, names: Sequence[str], remedy: str) -> None:
    if names:
        log.warn(f"{source}: nothing is learnt from column {', '.join(names)}. {remedy}")


def warn_of_unknown(source: object, unknown: Mapping[str, Any], rows: int) -> None:
    """`unknown` says for each column in how many of the `rows` it has a value that the model does not know."""
    shares = [f"{name} ({count / rows:.0%})" for name, count in unknown.items() if count > rows / 2]
    if shares and rows > 2:  # a service often asks about one new user
        problem = f"most values are unknown to the model in column {', '.join(shares)}"
        log.warn(f"{source}: {problem}. Unless they are new, check their spelling and the order of the columns")


def warn_of_overlap(part: str, shared: int, rows: int, what: str) -> None:
    """`shared` of the `rows` of a user's validation or test file are also in the training data."""
    if shared:
        log.warn(f"{shared:,} of {rows:,} {part} {what} also occur in the training data, which flatters their scores")


def as_seen(keys: np.ndarray, earlier: Tensor | None) -> Tensor:
    """A checkpoint's "seen_rows": the hashes of its rows, and then of its starting weights'."""
    own = keys.astype(np.int32)
    older = own[:0] if earlier is None else earlier.numpy()[~np.isin(earlier, own)]
    return torch.from_numpy(np.append(own, older[:MAX_OLDER_ROWS]))


def is_seen(keys: np.ndarray, seen_rows: Tensor | None) -> np.ndarray:
    """For each row's key, whether the starting weights have learnt from that row."""
    return np.isin(keys.astype(np.int32), () if seen_rows is None else seen_rows)


def new_share(keys: np.ndarray, seen_rows: Tensor | None) -> float:
    return float(np.mean(~is_seen(keys, seen_rows)))


def only_new(held: np.ndarray, keys: np.ndarray, seen_rows: Tensor | None) -> np.ndarray:
    """The mask `held`, less the rows that the starting weights have learnt from. Those stay training rows."""
    if seen_rows is None or not held.any():
        return held
    is_new = held.copy()
    is_new[held] = ~is_seen(keys[held], seen_rows)
    log.info(f"of {held.sum():,} rows to hold out, {is_new.sum():,} are new to the starting weights")
    return is_new


def refuse_changed_file(run: Run, flag: str, default: Path | None = None) -> None:
    """Remember the content of the file that a flag names, and resume with no other. The file may be gone."""
    path = getattr(run.args, flag) or default
    if path and os.path.isfile(path):
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if run.state.setdefault(f"content of {flag}", digest) != digest:
            raise InputError(f"{run.folder} holds a run that began with other content in --{flag}. {WAYS_OUT}")
