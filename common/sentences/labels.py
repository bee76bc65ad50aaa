"""Labels and classes: the treebank's five grades, their reduction to two, and the classes that a model gets."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

from common import log
from common.errors import InputError

__all__ = ["BINARY", "GRADES", "NEUTRAL", "choose_classes", "to_binary"]

GRADES = ["0", "1", "2", "3", "4"]  # from very negative to very positive
NEUTRAL = "2"
BINARY = {"0": "0", "1": "0", "2": "", "3": "1", "4": "1", "": ""}  # "" is no label
MAX_NUMBERED_CLASSES = 100_000


def to_binary(labels: Iterable[str]) -> list[str]:
    """The class of each grade. A label that is no grade stays as it is."""
    return [BINARY.get(label, label) for label in labels]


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
    if len(classes) < 2 or len(classes) > max(20, 0.9 * len(labels)):
        raise InputError(f"{source}: {len(classes):,} labels on {len(labels):,} texts. Check --label_column")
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
