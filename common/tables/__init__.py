"""From files to columns.

`text` gives lines, and `dialect` guesses their layout. `typed` reads the formats that need no guess. `table` reads
either as `cells`, whose spellings `values` understands. `columns` gives them roles, and `checks` doubts the guesses.
"""
