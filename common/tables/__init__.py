"""From files to columns: `text` gives lines, `dialect` guesses their layout, and `table` reads them as `cells`."""

from common._moved import released_names

__all__ = ["SUFFIXES", "Table", "find_column"]
__getattr__ = released_names("tables", __all__)
