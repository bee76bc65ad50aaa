"""The rows that a trained model is asked about, and the file with a prediction for each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from common import log
from common.ratings.predictor import Predicted, Predictor, in_batches
from common.ratings.reading import Lines, Reader
from common.ratings.scores import rating_scores, rmse
from common.tables import predictions
from common.tables.cells import Vocabulary
from common.tables.predictions import Target
from common.tables.table import Table
from common.tables.typed import Source
from common.tables.values import respellings


class KnownIds:
    """The users or the items of training."""

    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = ids
        self._numbers = {name: number for number, name in enumerate(ids)}
        self._respellings = respellings(ids)

    @cached_property
    def have_spaces(self) -> bool:
        return any(" " in name for name in self.ids)

    def numbers(self, distinct: Iterable[str], are_typed: bool) -> np.ndarray:
        """New ids are numbered on from the known ones."""
        respelled = self._respellings if are_typed else {}
        numbers = np.array([self._numbers.get(respelled.get(name, name), -1) for name in distinct], np.int32)
        is_new = numbers < 0
        numbers[is_new] = len(self.ids) + np.arange(is_new.sum())
        return numbers


@dataclass
class Asked:
    """A file's rows, with training's numbers for their ids, and the text of each number. The empty id is -1."""

    lines: Lines
    user_ids: dict[int, str]  # in order of first appearance, and then the empty id
    item_ids: dict[int, str]
    carried: dict[str, list[str]]  # the file's other id columns

    def ids_of(self, lines: Lines) -> tuple[list[str], list[str]]:
        users = [self.user_ids[number] for number in lines.users.tolist()]
        items = [self.item_ids[number] for number in lines.items.tolist()]
        return users, items


class Catalogue:
    """What a model knows of its training data's ids and columns. No call changes it."""

    def __init__(self, encoders: Mapping[str, Any]) -> None:
        self.schema = encoders["schema"]
        self.users = KnownIds(encoders["users"])
        self.items = KnownIds(encoders["items"])

    def header(self, role: str) -> str:
        return self.schema["names"][self.schema[role]] or role

    def read_pairs(self, source: Source, reader: Reader) -> Asked:
        reader = replace(reader, options=replace(reader.options, keep_empty=True))
        return self._read(reader.open(source, self.schema), reader, needs_items=True)

    def read_users(self, source: Source, reader: Reader) -> Asked:
        """They may bring items, with or without ratings."""
        table = reader.open(source, self.schema)
        guessed_spaces = table.delimiter == " " and not reader.options.delimiter
        if guessed_spaces and self.users.have_spaces:  # then it is a list of names
            by_tabs = replace(reader, options=replace(reader.options, delimiter="\t"))
            table = by_tabs.open(source, self.schema)
        return self._read(table, reader, needs_items=False)

    def _read(self, table: Table, reader: Reader, needs_items: bool) -> Asked:
        users = Vocabulary()
        items = Vocabulary()
        carried: dict[str, list[str]] = {}
        lines = reader.read(table, self.schema, users, items, needs_items=needs_items, carried=carried)
        user_numbers = np.append(self.users.numbers(users.ids(), table.is_typed), np.int32(-1))
        item_numbers = np.append(self.items.numbers(items.ids(), table.is_typed), np.int32(-1))
        return Asked(
            lines=lines._replace(users=user_numbers[lines.users], items=item_numbers[lines.items]),
            user_ids=dict(zip(user_numbers.tolist(), [*users.ids(), ""], strict=True)),
            item_ids=dict(zip(item_numbers.tolist(), [*items.ids(), ""], strict=True)),
            carried={name: cells for name, cells in carried.items() if len(cells) == len(lines.users)},
        )


def predict_pairs(predictor: Predictor, lines: Lines, rounded: bool) -> Predicted:
    """A prediction for each row. Rows with a rating are scored too, `rounded` to whole numbers if asked."""
    whole = lines.have_ids()
    values, seen = predictor.predict(lines.users.clip(0), lines.items.clip(0))
    values = predictor.clip(values)
    seen &= whole
    log.info(f"{len(seen):,} rows: {(whole & ~seen).sum():,} with an unseen id, {(~whole).sum():,} with an empty one")
    if not seen.any():
        log.warn("no row has a known user and item. Are the columns swapped, or the ids spelled another way?")
    if lines.ratings is not None and not predictor.model.implicit:
        scored = whole & ~np.isnan(lines.ratings)
        truth = lines.ratings[scored]
        guesses = np.rint(values[scored]) if rounded else values[scored]
        if scored.any():
            baseline = {"rmse": rmse(predictor.biases.mean, truth)}
            log.scores(rating_scores(guesses, seen[scored], truth), "mean rating", baseline)
    return Predicted(values, seen)


def write_predictions(path: Target, asked: Asked, predicted: Predicted, catalogue: Catalogue) -> None:
    header = [catalogue.header("user"), catalogue.header("item"), "prediction", "note", *asked.carried]
    with predictions.writer(path, header) as write:
        for rows in in_batches(np.arange(len(predicted.values)), 1, "writing"):
            lines = asked.lines.take(rows)
            whole = lines.have_ids()
            values = np.where(whole, predicted.values[rows], np.nan).astype(np.float32)
            notes = np.where(whole, "unseen user or item: fallback", "empty id")
            notes[predicted.seen[rows]] = ""
            carried = [cells[rows[0] : rows[-1] + 1] for cells in asked.carried.values()]
            write(zip(*asked.ids_of(lines), values, notes, *carried, strict=True))
