"""The array operations that cut libsvm lines apart accept just what the format's pattern does."""

from itertools import product
from pathlib import Path

import pytest

from common.clicks.libsvm import ENTRY, Entries
from common.errors import InputError


def is_accepted(entry):
    try:
        Entries.of(Path("a.ffm"), [(1, f"1 0:1:0.5 {entry} 2:3:-1")]).values()
    except InputError:
        return False
    return True


@pytest.mark.parametrize("length", range(6))
def test_every_short_value(length):
    for characters in product("1-.ex", repeat=length):
        entry = f"7:{''.join(characters)}"
        assert is_accepted(entry) == bool(ENTRY.fullmatch(entry)), entry


@pytest.mark.parametrize(
    "entry", ["a_1:2:3", "a-b:2:3", ":2:3", "1:a:3", "1::3", "1:2:3:4", "7", "1:+1.5E+3", "1:1e1e1"]
)
def test_fields_and_indices(entry):
    assert is_accepted(entry) == bool(ENTRY.fullmatch(entry))
