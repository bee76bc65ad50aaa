"""Labels and classes: the treebank's five grades, their reduction to two, and the classes that a model gets."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log
from common.errors import InputError
from common.sentences.texts import Texts
from common.tables.checks import check_classes, missing_labels
from common.tables.values import is_missing

GRADES = ["0", "1", "2", "3", "4"]  # from very negative to very positive
POSITIVE_CHANCES = [0.02, 0.15, 0.5, 0.85, 0.98]  # what each grade stands for under --graded
NEUTRAL = "2"
BINARY = {"0": "0", "1": "0", "2": "", "3": "1", "4": "1", "": ""}  # "" is no label
MAX_NUMBERED_CLASSES = 100_000


def grade_targets(classes: int) -> Tensor:
    """(grades, classes): the probabilities that each grade stands for. --class_num may ask for more than two."""
    return torch.tensor([[1 - chance, chance] + [0] * (classes - 2) for chance in POSITIVE_CHANCES])


def to_binary(labels: Iterable[str]) -> list[str]:
    """The class of each grade. A label that is no grade stays as it is."""
    return [BINARY.get(label, label) for label in labels]


def label_rules(train: Texts) -> dict[str, Any]:
    """How the labels of every file are understood. A dict, since it is stored with the schema."""
    found = set(train.labels)
    real = found - missing_labels(found)
    return {
        "not_missing": sorted(filter(is_missing, real)),  # such as NA beside EU
        "two_labels": not train.from_trees and real <= {"0", "1"},  # which --is_binary must not take for grades
    }


def with_rules(texts: Texts, rules: dict[str, Any], is_binary: bool, source: object) -> Texts:
    """The texts with "" for a missing label, and under --is_binary with grades for labels."""
    found = set(texts.labels)
    renamed = {label: "" for label in found if is_missing(label) and label not in rules.get("not_missing", ())}
    real = found - {"", *renamed}
    if is_binary and rules.get("two_labels"):
        if real & {"2", "3", "4"}:
            raise InputError(f"{source} has labels up to 4, but the training data's were 0 and 1. Give it those two")
        renamed["1"] = "4"
    elif is_binary and real == {"0", "1"} and not texts.from_trees:
        log.warn(f"{source}: both 0 and 1 count as negative, as in the training data. Write a positive label as 4")
    labels = [renamed.get(label, label) for label in texts.labels]
    return replace(texts, labels=np.array(labels, object))


def choose_classes(
    labels: Collection[str],
    source: object,
    *,
    is_binary: bool,
    from_trees: bool,
    class_num: int | None,
) -> list[str]:
    """The classes, in the order of the model's outputs. `labels` has one for each training example."""
    found = {"0", "1"} if is_binary else set(labels)
    has_five_grades = from_trees and not is_binary and found <= set(GRADES)  # though a small file may lack one
    if class_num or has_five_grades:
        count = min(class_num or len(GRADES), MAX_NUMBERED_CLASSES)
        numbered = set(map(str, range(count)))
        if found <= numbered:
            found = numbered
        elif len(found) != class_num:
            raise InputError(f"--class_num is {class_num}, but the data has {len(found)} labels; drop the flag")
    classes = sorted(found, key=_numbers_in_order)
    _warn_if_alike(classes)
    check_classes(source, classes, len(labels), "--label_column")
    return classes


def _numbers_in_order(name: str) -> tuple[str, str]:
    """A sort key under which 9 comes before 10."""
    padded = name.zfill(9) if name.isdigit() else name
    return padded, name


def _warn_if_alike(classes: list[str]) -> None:
    spellings = Counter(map(_plain, classes))
    alike = [name for name in classes if spellings[_plain(name)] > 1]
    if alike:
        log.warn(f"these labels look alike, but count as different classes: {', '.join(alike[:6])}")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".")
