"""From files to columns.

`text` gives lines, and `dialect` guesses their layout. `workbook` makes a sheet into such lines. `typed` reads the
formats that need no guess. `table` reads any of them as `cells`, whose spellings `values` understands. `columns` gives
them roles, and `checks` doubts the guesses.
"""
