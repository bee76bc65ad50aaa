"""Finding the training data's columns in another file: by name, else by width."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from common import log
from common.errors import InputError
from common.tables.columns import name_key
from common.tables.dialect import Dialect

ROW_ID_NAMES = ["id", "index", "idx", "rowid"]
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|guid|uuid|key)$)|[a-z](Id|ID)$")


def match(
    path: Path,
    form: Dialect,
    schema: Sequence[str],
    required: Sequence[int],
    optional: Sequence[int],
    synonyms: Mapping[int, Collection[str]],
) -> dict[int, int]:
    """The place in this file of each wanted column that it has. `schema` holds the training data's names."""
    wanted = [*required, *optional]
    width = len(form.sample[0])
    if (form.names or [""] * width) == list(schema):
        return {column: column for column in wanted}
    by_name = _match_by_name(form.names or [], schema, wanted, synonyms)
    has_required = all(column in by_name for column in required)
    if has_required and (len(by_name) == len(wanted) or any(schema)):
        return by_name

    for by_width in _matches_by_width(form, len(schema), required, optional):
        if by_name.items() <= by_width.items():
            unnamed = [column for column in by_width if column in required and column not in by_name]
            _report_match_by_width(path, form.names, schema, by_width, unnamed)
            return {column: place for column, place in by_width.items() if column in wanted}
    if has_required:
        return by_name
    missing = [schema[column] for column in required if schema[column] and column not in by_name]
    raise InputError(
        f"{path}: cannot find the training data's {', '.join(missing[:8]) or 'columns'} among its {width} columns. "
        f"Give it the same header, or the same {len(schema)} columns"
    )


def unmatched_ids(names: Sequence[str], schema: Sequence[str], places: Collection[int]) -> dict[str, int]:
    """The places, by name, of a file's columns that identify its rows but were not asked for."""
    trained_on = set(map(name_key, schema))
    found = {}
    for place, name in enumerate(names):
        is_new_id = ID_NAME.search(name) and name_key(name) not in trained_on
        if place not in places and (is_new_id or name_key(name) in ROW_ID_NAMES):
            found[name] = place
    return found


def _match_by_name(
    names: Sequence[str],
    schema: Sequence[str],
    wanted: Sequence[int],
    synonyms: Mapping[int, Collection[str]],
) -> dict[int, int]:
    in_both = (set(names) & set(schema)) - {""}

    def key_of(name: str) -> str:
        """A name that both files have matches only itself, which keeps `d` and `D` apart."""
        return f"exactly {name}" if name in in_both else name_key(name)

    keys = [key_of(name) for name in names]
    schema_keys = [key_of(name) for name in schema]
    found = {}
    for column in wanted:
        spellings = [schema[column], *synonyms.get(column, ())]
        for key in filter(None, map(key_of, spellings)):
            places = [place for place, other in enumerate(keys) if other == key]
            repeat = schema_keys[:column].count(key)  # the n-th column of a name takes the n-th
            if repeat < len(places):
                found[column] = places[repeat]
                break
    return found


def _matches_by_width(
    form: Dialect,
    schema_width: int,
    required: Sequence[int],
    optional: Sequence[int],
) -> Iterator[dict[int, int]]:
    """The ways to lay the schema over the file's columns in order, the likeliest first."""
    places = [place for place in range(len(form.sample[0])) if not form.names or form.names[place]]
    ends_in_delimiter = not any(row[-1] for row in form.sample)
    # The file may lack optional columns, the last ones first, and may also lack all those that were never used.
    counts = range(len(optional), -1, -1)
    layouts = [sorted(set(range(schema_width)) - set(optional[kept:])) for kept in counts]
    layouts += [sorted([*required, *optional[:kept]]) for kept in counts]
    for used in [places, places[:-1]] if ends_in_delimiter else [places]:
        for layout in layouts:
            if len(layout) == len(used):
                yield dict(zip(layout, used, strict=True))


def _report_match_by_width(
    path: Path,
    names: Sequence[str] | None,
    schema: Sequence[str],
    places: Mapping[int, int],
    unnamed: Sequence[int],
) -> None:
    """`unnamed` are the required columns that were not found by name."""
    if names:
        renamed = [f"{names[places[column]]} as {schema[column]}" for column in unnamed if schema[column]]
        if renamed:
            pairs = ", ".join(renamed[:8])
            log.warn(f"{path} has other column names than the training data, and is read by position: {pairs}")
        return
    absent = [name or str(column + 1) for column, name in enumerate(schema) if column not in places]
    if absent:
        log.info(f"{path} has no header, and by its width is taken to lack column {', '.join(absent[:8])}")
