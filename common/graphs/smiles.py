"""Tables of SMILES and measurements.

A .smi file has on each line a SMILES, and then a name, which is the rest of the line and may have spaces.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from common import log
from common.graphs.arrays import Graph, Graphs, Header
from common.graphs.molecules import chemistry, molecule_graph, parse_smiles
from common.graphs.options import SUFFIXES, GraphOptions
from common.graphs.targets import ID_NAMES, choose_targets, read_labels
from common.tables.cells import Chunk
from common.tables.columns import ID_NAME, Roles, name_key
from common.tables.table import Table
from common.tables.text import TextFile
from common.tables.typed import Frame

ROWS_FOR_HEADER = 20  # how many are parsed to tell a header from data
ROWS_FOR_COLUMN = 50  # and to find the column of SMILES
SPACE_INSIDE = re.compile(r"\S+\s+[^|\s]")  # but CXSMILES has its |notes| after one
WORDS = re.compile("[a-zA-Z_ ]{4,}")

# A dict, since it is stored in the header. "names" holds the file's columns, "smiles" an index into them, "ids" a list
# of indices, and "targets" an index for each target's name.
Columns = dict[str, Any]

SMILES_AND_NAME = re.compile(rb"^ *([^#\s]\S*(?: \|[^|\n]*\|)?) *(.*)$", re.MULTILINE)  # CXSMILES has |notes|
HAS_DELIMITER = re.compile(rb"\t|^\S*[,;]", re.MULTILINE)


def read_smiles(path: Path | Frame, options: GraphOptions, header: Header) -> Graphs:
    chem = chemistry()
    table = _open(chem, path, options, header)
    if not _follows_training_file(table, header):
        header["columns"] = _choose_columns(chem, table, options, header)
    columns = header["columns"]
    smiles = columns["smiles"]
    optional = [*columns["targets"].values(), *columns["ids"]]
    chunks = list(table.chunks(columns["names"], [smiles], optional, synonyms={smiles: ["smiles"]}))
    targets = {name: (chunks, column) for name, column in columns["targets"].items()}
    labels = read_labels(targets, sum(map(len, chunks)), header)  # first, since it is quick and may fail
    graphs = Graphs.of(_molecules(chem, chunks, columns, header), header)
    graphs.labels = labels
    return graphs


def _count_molecules(chem: Any, cells: Iterable[str]) -> int:
    return sum(parse_smiles(chem, cell) is not None for cell in cells if cell)


def _open(chem: Any, path: Path | Frame, options: GraphOptions, header: Header) -> Table:
    known = ["smiles", *ID_NAMES, *header.get("targets", ()), options.smiles_column, options.target]
    open_file = TextFile if options.delimiter else _open_smi
    table = Table(path, options, known, SUFFIXES, open_file=open_file)
    if options.header is not None or any(table.names):
        return table
    first, *rest = table.sample[:ROWS_FOR_HEADER]
    if WORDS.fullmatch("".join(first)) and not _count_molecules(chem, first) and _count_molecules(chem, chain(*rest)):
        return Table(path, options, first, SUFFIXES, open_file=open_file)  # words above molecules are a header
    return table


def _follows_training_file(table: Table, header: Header) -> bool:
    """A file without names that is as wide as the training file has the same columns, unless it is a .smi file."""
    if not header.get("columns") or any(table.names) or ".smi" in table.path.suffixes:
        return False
    return len(table.names) == len(header["columns"]["names"])


def _distinct_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets _2, _3 and so on, and a column without one its number."""
    filled = [name or str(number) for number, name in enumerate(names, 1)]
    distinct = []
    for place, name in enumerate(filled):
        earlier = filled[:place].count(name)
        distinct.append(f"{name}_{earlier + 1}" if earlier else name)
    return distinct


def _choose_columns(chem: Any, table: Table, options: GraphOptions, header: Header) -> Columns:
    def holds_smiles(cells: Sequence[str]) -> bool:
        first = cells[:ROWS_FOR_COLUMN]
        return _count_molecules(chem, first) > len(first) / 2

    names = _distinct_names(table.names)
    has_header = any(table.names)
    roles = Roles(names, table.path, table.cells)
    roles.by_flag("SMILES", options.smiles_column, "--smiles_column")
    roles.by_name("SMILES", ["smiles"])
    if "SMILES" not in roles:
        named = [c for c in roles.free() if "smiles" in roles.keys[c]]
        roles.by_content("SMILES", named or roles.free(holds_smiles), "--smiles_column")

    others = {names[c]: table.cells[c] for c in roles.free() if table.names[c] or not has_header}
    targets = {name: names.index(name) for name in choose_targets(others, options.target, header, table.path)}
    roles.give("target", targets.values())
    if has_header:
        ids = [c for c in roles.free() if name_key(table.names[c]) in ID_NAMES or ID_NAME.search(table.names[c])]
    else:  # in a .smi file the second column is a name
        ids = [c for c in roles.free() if c == 1]
    log.info(f"SMILES: {roles.shown(roles.columns['SMILES'])}; targets: {', '.join(targets) or 'none'}")
    return {"names": table.names, "smiles": roles.columns["SMILES"][0], "targets": targets, "ids": ids}


def _molecules(chem: Any, chunks: Sequence[Chunk], columns: Columns, header: Header) -> Iterator[Graph]:
    smiles = columns["smiles"]
    for chunk in chunks:
        shown = {}  # the columns that a file of predictions repeats
        for column in sorted([smiles, *columns["ids"]]):
            if column in chunk.places:
                usual_name = "smiles" if column == smiles else "name"
                shown[columns["names"][column] or usual_name] = chunk.texts(column)
        shown |= chunk.carried()
        for row, cell in enumerate(log.counted(chunk.texts(smiles), "converting", "molecules")):
            ids = {name: cells[row] for name, cells in shown.items()}
            if SPACE_INSIDE.match(cell):  # RDKit would read only what is before it
                yield Graph(ids, note="the SMILES has a space in it")
            else:
                yield molecule_graph(chem, parse_smiles(chem, cell), ids, header)


class _TwoColumns(TextFile):
    def blocks(self, size: int) -> Iterator[bytes]:
        for block in super().blocks(size):
            yield SMILES_AND_NAME.sub(rb"\1\t\2", block)


def _open_smi(path: Path, encoding: str | None) -> TextFile:
    """A .smi file as a table. Many are one already, with measurements in further columns."""
    file = TextFile(path, encoding)
    if ".smi" not in map(str.lower, path.suffixes):
        return file
    sample = file.start()
    widths = {len(line.split()) for line in sample.splitlines() if line.strip() and not line.startswith(b"#")}
    has_columns = len(widths) == 1 and widths != {2} and b" |" not in sample
    return file if has_columns or HAS_DELIMITER.search(sample) else _TwoColumns(path, encoding)
