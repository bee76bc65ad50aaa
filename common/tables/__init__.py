"""From files to columns: `text` gives lines, `dialect` guesses their layout, and `table` reads them as `cells`."""
