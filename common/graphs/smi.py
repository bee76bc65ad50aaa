"""The .smi format: on each line a SMILES, and then a name, which is the rest of the line and may have spaces."""

import re
from collections.abc import Iterator
from pathlib import Path

from common.tables.text import TextFile

SMILES_AND_NAME = re.compile(rb"^ *([^#\s]\S*(?: \|[^|\n]*\|)?) *(.*)$", re.MULTILINE)  # CXSMILES has |notes|
HAS_DELIMITER = re.compile(rb"\t|^\S*[,;]", re.MULTILINE)
SAMPLE_BYTES = 1 << 16


class _TwoColumns(TextFile):
    def blocks(self, size: int) -> Iterator[bytes]:
        for block in super().blocks(size):
            yield SMILES_AND_NAME.sub(rb"\1\t\2", block)


def open_smi(path: Path, encoding: str | None) -> TextFile:
    """Such a file as a table. Many a .smi file is one already, with measurements in further columns."""
    file = TextFile(path, encoding)
    if ".smi" not in map(str.lower, path.suffixes):
        return file
    sample = next(file.blocks(SAMPLE_BYTES), b"")
    widths = {len(line.split()) for line in sample.splitlines() if line.strip() and not line.startswith(b"#")}
    has_columns = len(widths) == 1 and widths != {2} and b" |" not in sample
    return file if has_columns or HAS_DELIMITER.search(sample) else _TwoColumns(path, encoding)
