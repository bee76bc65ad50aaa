"""The lines above a table that are not part of it: comments, Excel's sep= line, and ARFF's declarations."""

import re
from dataclasses import dataclass, field
from itertools import islice

from common.tables.text import TextFile

EXCEL_HINT = re.compile(r'"?sep=([\t -~])"?')
COMMENT = re.compile(r"[#%]+( |$)")  # with the space, since #1 and #tag can be data
DECLARATION = re.compile(r"""@(relation|attribute|data)\b\s*('[^']*'|"[^"]*"|[^\s{]*)""", re.IGNORECASE)


@dataclass
class Preamble:
    lines: int
    delimiter: str | None = None
    arff_names: list[str] = field(default_factory=list)
    last_comment: str = ""  # if it is the last of the lines. It may be a header, as numpy writes them


def read_preamble(file: TextFile, skip_rows: int | None) -> Preamble:
    """A given number of rows to skip is believed, so comments below them are not looked for."""
    found = Preamble(skip_rows or 0)
    in_arff = False
    every_line = (line for block in file.blocks(1 << 16) for line in block.decode().split("\n")[:-1])
    for number, line in islice(enumerate(every_line, 1), found.lines, None):
        hint = EXCEL_HINT.fullmatch(line)
        if hint:
            return Preamble(number, delimiter=hint[1])
        if skip_rows is not None:
            break
        line = line.strip(" ")
        declared = DECLARATION.match(line.strip())
        keyword = declared[1].lower() if declared else ""
        in_arff = in_arff or keyword == "relation"
        if in_arff and keyword == "data":
            return Preamble(number, ",", found.arff_names)
        if in_arff and declared and keyword == "attribute":
            found.arff_names.append(declared[2].strip("'\""))
        elif COMMENT.match(line):
            found.lines = number
            found.last_comment = line
        elif line.strip() and not (in_arff or line.startswith("%")):
            break
    return Preamble(found.lines, last_comment=found.last_comment)
