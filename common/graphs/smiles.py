"""Tables of SMILES and measurements."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common import log
from common.graphs.arrays import Graph, Graphs, Header, has_rules
from common.graphs.molecules import chemistry, molecule_graph, parse_smiles
from common.graphs.options import SUFFIXES, GraphOptions
from common.graphs.smi import open_smi
from common.graphs.targets import ID_NAMES, Column, choose_targets, read_labels
from common.tables.cells import Chunk
from common.tables.columns import Roles, name_key
from common.tables.matching import ID_NAME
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


def read_smiles(path: Path | Frame, options: GraphOptions, header: Header) -> Graphs:
    chem = chemistry()
    table = _open(chem, path, options, header)
    if not _follows_training_file(table, header):
        header["columns"] = _choose_columns(chem, table, options, header)
    columns = header["columns"]
    smiles = columns["smiles"]
    optional = [*columns["targets"].values(), *columns["ids"]]
    chunks = list(table.chunks(columns["names"], [smiles], optional, synonyms={smiles: ["smiles"]}))
    targets = {name: Column(chunks, column) for name, column in columns["targets"].items()}
    labels = read_labels(targets, sum(map(len, chunks)), header)  # first, since it is quick and may fail
    graphs = Graphs.of(_molecules(chem, chunks, columns, header), header)
    graphs.labels = labels
    return graphs


def _open(chem: Any, path: Path | Frame, options: GraphOptions, header: Header) -> Table:
    known = ["smiles", *ID_NAMES, *header.get("targets", ())]
    known.append(options.smiles_column or "")
    known += (options.target or "").split(",")
    open_file = TextFile if options.delimiter else open_smi
    table = Table(path, options, known, SUFFIXES, open_file=open_file)
    if options.header is not None or any(table.names):
        return table

    def has_molecule(row: Sequence[str]) -> bool:
        return any(parse_smiles(chem, cell) for cell in row if cell)

    first, *rest = table.sample[:ROWS_FOR_HEADER]
    if WORDS.fullmatch("".join(first)) and not has_molecule(first) and any(map(has_molecule, rest)):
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


def _holds_smiles(chem: Any, cells: Sequence[str]) -> bool:
    molecules = [cell for cell in cells if cell and parse_smiles(chem, cell) is not None]
    return len(molecules) > len(cells) / 2


def _choose_columns(chem: Any, table: Table, options: GraphOptions, header: Header) -> Columns:
    names = _distinct_names(table.names)
    cells = table.sample_columns()
    has_header = any(table.names)
    roles = Roles(names, table.path)
    roles.by_flag("SMILES", options.smiles_column, "--smiles_column")
    roles.by_name("SMILES", ["smiles"])
    if "SMILES" not in roles:
        candidates = [c for c in roles.free() if "smiles" in roles.keys[c]]
        if not candidates:
            candidates = [c for c in roles.free() if _holds_smiles(chem, cells[c][:ROWS_FOR_COLUMN])]
        roles.by_content("SMILES", candidates, "--smiles_column")

    others = {names[c]: cells[c] for c in roles.free() if table.names[c] or not has_header}
    targets = {name: names.index(name) for name in choose_targets(others, options.target, header, table.path)}
    roles.give("target", targets.values())
    if has_header:
        ids = [c for c in roles.free() if name_key(table.names[c]) in ID_NAMES or ID_NAME.search(table.names[c])]
    else:  # in a .smi file the second column is a name
        ids = [c for c in roles.free() if c == 1]
    log.info(f"SMILES: {roles.shown(roles.columns['SMILES'])}; targets: {', '.join(targets) or 'none'}")
    return {"names": table.names, "smiles": roles.column("SMILES"), "targets": targets, "ids": ids}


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
            if has_rules(header) and SPACE_INSIDE.match(cell):  # RDKit would read only what is before it
                yield Graph(ids, note="the SMILES has a space in it")
            else:
                yield molecule_graph(chem, parse_smiles(chem, cell), ids, header)
