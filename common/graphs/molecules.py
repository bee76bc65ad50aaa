"""Molecules as graphs, through RDKit: one at a time, or a table of SMILES and measurements.

A .smi file has on each line a SMILES, and then a name, which is the rest of the line and may have spaces.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from common import log
from common.errors import require
from common.graphs.arrays import BONDS, ELEMENTS, MAX_NODES, Graph, Graphs, Header
from common.graphs.targets import ID_NAMES, GraphOptions, choose_targets, read_labels
from common.shielded import shielded
from common.tables.cells import Chunk
from common.tables.columns import ID_NAME, Roles, name_key
from common.tables.table import SUFFIXES as TABLE_SUFFIXES
from common.tables.table import Table
from common.tables.text import TextFile
from common.tables.times import order_by_time
from common.tables.typed import Frame

SUFFIXES = (*TABLE_SUFFIXES, ".smi", ".sdf", ".jsonl", ".json")  # of the files that are read from a folder
MAX_SMILES_LENGTH = 20_000
MAX_DEGREE = 5
MAX_HYDROGENS = 4
HYBRIDISATIONS = ["SP", "SP2", "SP3"]
RING_SIZES = range(3, 9)
CIP_SIGNS = {"R": 1, "S": -1, "E": 1, "Z": -1}  # the descriptors of Cahn, Ingold and Prelog
MAX_CIP_STEPS = 100_000
MAX_CHARGE = 10  # Gasteiger's method gives NaN or infinity for metals
ROWS_FOR_HEADER = 20  # how many are parsed to tell a header from data
ROWS_FOR_COLUMN = 50  # and to find the column of SMILES
SPACE_INSIDE = re.compile(r"\S+\s+[^|\s]")  # but CXSMILES has its |notes| after one
WORDS = re.compile("[a-zA-Z_ ]{4,}")

# A dict, since it is stored in the header. "names" holds the file's columns, "smiles" an index into them, "ids" a list
# of indices, and "targets" an index for each target's name.
Columns = dict[str, Any]

SMILES_AND_NAME = re.compile(rb"^ *([^#\s]\S*(?: \|[^|\n]*\|)?) *(.*)$", re.MULTILINE)  # CXSMILES has |notes|
HAS_DELIMITER = re.compile(rb"\t|^\S*[,;]", re.MULTILINE)


def chemistry() -> Any:
    """RDKit's AllChem module, which is called `chem` below. It is imported only on use."""
    return require("rdkit.Chem.AllChem", "reading molecules", "rdkit")


@contextmanager
def without_rdkits_log() -> Iterator[None]:
    """Failures are counted instead."""
    with require("rdkit.rdBase", "reading molecules", "rdkit").BlockLogs():
        yield


@without_rdkits_log()
def _parse(smiles: str) -> Any:
    """The molecule, or None."""
    if len(smiles) > MAX_SMILES_LENGTH or not smiles.isascii():
        return None
    return chemistry().MolFromSmiles(smiles)


@without_rdkits_log()
def molecule_graph(molecule: Any, ids: Mapping[str, str], header: Header) -> Graph:
    """`elements` are upstream's inputs: hydrogens are nodes. Otherwise they are counted in their atom's features."""
    if molecule is None or not molecule.GetNumAtoms():
        return Graph(ids, note="not a valid molecule")
    if molecule.GetNumAtoms() > MAX_NODES:  # it will be left out, so the work is spared
        return Graph(ids, nodes=["other"] * molecule.GetNumAtoms())
    chem = chemistry()
    if molecule.GetNumHeavyAtoms() < molecule.GetNumAtoms():
        # RDKit's parser keeps the [H] that shows a double bond's shape. Isotopes and lone hydrogens stay.
        removal = chem.RemoveHsParameters()
        removal.removeDefiningBondStereo = True
        removal.removeNontetrahedralNeighbors = True
        molecule = chem.RemoveHs(molecule, removal)
    for group in molecule.GetStereoGroups():  # a racemate, or an isomer that is not known, is no pure isomer
        if group.GetGroupType().name == "STEREO_ABSOLUTE":
            continue
        for atom in group.GetAtoms():
            atom.SetChiralTag(chem.ChiralType.CHI_UNSPECIFIED)
            atom.ClearProp("_CIPCode")
    features = header["features"]
    key = chem.MolToSmiles(molecule)
    scaffold = "no ring"
    if molecule.GetRingInfo().NumRings():
        scaffold = chem.MolToSmiles(chem.MurckoDecompose(molecule), isomericSmiles=False)
    if features == "elements":
        molecule = chem.AddHs(molecule)

    # RDKit's own iterators over atoms and bonds are several times slower.
    atoms = list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))
    bonds = list(map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())))
    edges = []
    for bond in bonds:
        for kind in _bond_kinds(bond):
            edges.append((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), kind))
    symbols = [atom.GetSymbol() for atom in atoms]
    nodes = [symbol if symbol in ELEMENTS else "other" for symbol in symbols]
    rows = None if features == "elements" else _rich_features(chem, molecule, atoms)
    if rows and features == "stereo":
        rows = [row + marks for row, marks in zip(rows, _stereo_features(chem, molecule, atoms, bonds), strict=True)]
    return Graph(ids, nodes=nodes, edges=edges, features=rows, key=key, scaffold=scaffold)


def _bond_kinds(bond: Any) -> list[str]:
    """A bond is an edge of each kind that applies."""
    order = bond.GetBondType().name.lower()
    kinds = [order if order in BONDS else "single"]
    if bond.GetIsConjugated():
        kinds.append("conjugated")
    if bond.IsInRing():
        kinds.append("ring")
    return kinds


def _rich_features(chem: Any, molecule: Any, atoms: list[Any]) -> list[list[float]]:
    """For each heavy atom, what RDKit knows of it, and then a few properties of the whole molecule."""
    chem.ComputeGasteigerCharges(molecule)
    rings = molecule.GetRingInfo()
    of_molecule = [
        math.log(molecule.GetNumAtoms()),
        *chem.CalcCrippenDescriptors(molecule),  # logP and molar refractivity
        chem.CalcTPSA(molecule),
        rings.NumRings(),
        chem.CalcExactMolWt(molecule),
        chem.CalcNumRotatableBonds(molecule),
        chem.CalcFractionCSP3(molecule),
        chem.CalcNumHBD(molecule),
        chem.CalcNumHBA(molecule),
        chem.CalcNumAromaticRings(molecule),
    ]
    return [_atom_features(atom, rings) + of_molecule for atom in atoms]


def _stereo_features(chem: Any, molecule: Any, atoms: list[Any], bonds: list[Any]) -> list[list[int]]:
    """For each atom, the sign of its own descriptor and of its double bond's. No order of atoms changes these."""
    of_atoms = list(map(_descriptor, atoms))  # the parser's rougher ones, which stay for a cage that takes too long
    of_bonds = [bond.GetStereo().name.removeprefix("STEREO") for bond in bonds]
    with suppress(RuntimeError):
        chem.AssignCIPLabels(molecule, maxRecursiveIterations=MAX_CIP_STEPS)
        of_atoms = list(map(_descriptor, atoms))
        of_bonds = list(map(_descriptor, bonds))

    marks = [[CIP_SIGNS.get(descriptor, 0), 0] for descriptor in of_atoms]
    for bond, descriptor in zip(bonds, of_bonds, strict=True):
        if descriptor in CIP_SIGNS:
            marks[bond.GetBeginAtomIdx()][1] = marks[bond.GetEndAtomIdx()][1] = CIP_SIGNS[descriptor]
    return marks


def _descriptor(part: Any) -> str:
    return part.GetProp("_CIPCode").upper() if part.HasProp("_CIPCode") else ""


def _atom_features(atom: Any, rings: Any) -> list[float]:
    ring_sizes = rings.AtomRingSizes(atom.GetIdx())
    degree = min(atom.GetDegree(), MAX_DEGREE)
    hydrogens = min(atom.GetTotalNumHs(), MAX_HYDROGENS)
    hybridisation = atom.GetHybridization().name
    charge = atom.GetDoubleProp("_GasteigerCharge")
    return [
        *[degree == k for k in range(MAX_DEGREE + 1)],
        *[hydrogens == k for k in range(MAX_HYDROGENS + 1)],
        *[hybridisation == name for name in HYBRIDISATIONS],
        *[size in ring_sizes for size in RING_SIZES],
        len(ring_sizes),
        atom.GetIsAromatic(),
        atom.GetFormalCharge(),
        math.log1p(atom.GetMass()),
        charge if abs(charge) < MAX_CHARGE else 0,
    ]


def read_smiles(path: Path | Frame, options: GraphOptions, header: Header) -> Graphs:
    table = _open(path, options, header)
    by_time = options.by_time and "targets" not in header
    # A file without names that is as wide as the training file has the same columns, unless it is a .smi file.
    is_as_wide = "columns" in header and len(table.names) == len(header["columns"]["names"])
    if not is_as_wide or any(table.names) or ".smi" in table.path.suffixes:
        header["columns"] = _choose_columns(table, options, header)
    columns = header["columns"]
    smiles = columns["smiles"]
    optional = [*columns["targets"].values(), *columns["ids"]]
    chunks = list(table.chunks(columns["names"], [smiles], optional, synonyms={smiles: ["smiles"]}))
    targets = {name: (chunks, column) for name, column in columns["targets"].items()}
    labels = read_labels(targets, sum(map(len, chunks)), header)  # first, since it is quick and may fail
    converted = shielded(_molecules(chunks, columns, header))
    counting = log.counted(range(len(labels)), "converting", "molecules")
    graphs = Graphs.of((graph for _, graph in zip(counting, converted, strict=True)), header)
    graphs.labels = labels
    return graphs[order_by_time(table)] if by_time else graphs


def _count_molecules(cells: Iterable[str]) -> int:
    return sum(_parse(cell) is not None for cell in cells if cell)


def _open(path: Path | Frame, options: GraphOptions, header: Header) -> Table:
    known = ["smiles", *ID_NAMES, *header.get("targets", ()), options.smiles_column, options.target]
    open_file = TextFile if options.delimiter else _open_smi
    table = Table(path, options, known, SUFFIXES, open_file=open_file)
    if options.header is not None or any(table.names):
        return table
    first, *rest = table.sample[:ROWS_FOR_HEADER]
    if WORDS.fullmatch("".join(first)) and not _count_molecules(first) and _count_molecules(chain(*rest)):
        return Table(path, options, first, SUFFIXES, open_file=open_file)  # words above molecules are a header
    return table


def _distinct_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets _2, _3 and so on, and a column without one its number."""
    filled = [name or str(number) for number, name in enumerate(names, 1)]
    distinct = []
    for place, name in enumerate(filled):
        earlier = filled[:place].count(name)
        distinct.append(f"{name}_{earlier + 1}" if earlier else name)
    return distinct


def _choose_columns(table: Table, options: GraphOptions, header: Header) -> Columns:
    def holds_smiles(cells: Sequence[str]) -> bool:
        first = cells[:ROWS_FOR_COLUMN]
        return _count_molecules(first) > len(first) / 2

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


def _molecules(chunks: Sequence[Chunk], columns: Columns, header: Header) -> Iterator[Graph]:
    smiles = columns["smiles"]
    for chunk in chunks:
        shown = {}  # the columns that a file of predictions repeats
        for column in sorted([smiles, *columns["ids"]]):
            if column in chunk.places:
                usual_name = "smiles" if column == smiles else "name"
                shown[columns["names"][column] or usual_name] = chunk.texts(column)
        shown |= chunk.carried()
        for row, cell in enumerate(chunk.texts(smiles)):
            ids = {name: cells[row] for name, cells in shown.items()}
            if SPACE_INSIDE.match(cell):  # RDKit would read only what is before it
                yield Graph(ids, note="the SMILES has a space in it")
            elif len(cell) > MAX_SMILES_LENGTH:
                yield Graph(ids, note=f"too large: a SMILES of more than {MAX_SMILES_LENGTH:,} characters")
            else:
                yield molecule_graph(_parse(cell), ids, header)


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
