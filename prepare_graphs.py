"""Turn molecules or graphs into one .npz file, from which train_graph.py trains with only torch and numpy.

It reads tables of SMILES and SDF files (both through RDKit), folders of the TU collection, and JSON Lines.

  python prepare_graphs.py molecules.csv molecules.npz
  python prepare_graphs.py qm8.csv qm8.npz --target all --test_fraction 0.1 --split scaffold   # also qm8.test.npz
"""

import argparse
import json
import math
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from common import cli, dialect, graphs, log, stop, tables, text
from common.cells import Chunk, numeric_share
from common.errors import InputError, require
from common.graphs import BONDS, ELEMENTS, Graph, Graphs

__all__ = ["convert", "main"]

ID_NAMES = "id name title molid moleculeid compoundid cid index".split()
SUFFIXES = (*tables.SUFFIXES, ".smi", ".sdf", ".jsonl", ".json")
MAX_SMILES_LENGTH = 20_000

# ------------------------------------------------------------------------------------------------------ molecules


def chemistry() -> Any:
    require("rdkit.RDLogger", "reading molecules", "rdkit").DisableLog("rdApp.*")  # failures are counted instead
    return require("rdkit.Chem.AllChem", "reading molecules", "rdkit")


def rich_features(chem: Any, molecule: Any) -> list[list[float]]:
    """What RDKit knows of each heavy atom, and then a few properties of the whole molecule."""
    chem.ComputeGasteigerCharges(molecule)
    size, rings = molecule.GetNumAtoms(), molecule.GetRingInfo()
    whole = [math.log(size), *chem.CalcCrippenDescriptors(molecule), chem.CalcTPSA(molecule), rings.NumRings()]
    whole += [chem.CalcExactMolWt(molecule), chem.CalcNumRotatableBonds(molecule), chem.CalcFractionCSP3(molecule)]
    whole += [chem.CalcNumHBD(molecule), chem.CalcNumHBA(molecule), chem.CalcNumAromaticRings(molecule)]
    rows = []
    for index, atom in enumerate(map(molecule.GetAtomWithIdx, range(size))):
        degree, hydrogens, hybrid = atom.GetDegree(), atom.GetTotalNumHs(), atom.GetHybridization().name
        charge, ring_sizes = atom.GetDoubleProp("_GasteigerCharge"), rings.AtomRingSizes(index)
        row = [min(degree, 5) == k for k in range(6)] + [min(hydrogens, 4) == k for k in range(5)]
        row += [hybrid == name for name in ("SP", "SP2", "SP3")] + [k in ring_sizes for k in range(3, 9)]
        row += [len(ring_sizes), atom.GetIsAromatic(), atom.GetFormalCharge(), math.log1p(atom.GetMass())]
        rows.append([*row, charge if abs(charge) < 10 else 0, *whole])  # Gasteiger has no values for metals
    return rows


def molecule_graph(chem: Any, molecule: Any, ids: Mapping[str, str], features: str) -> Graph:
    """`elements` are upstream's inputs: hydrogens are nodes. Under `rich` they are counted in their atom's features."""
    if molecule is None or not molecule.GetNumAtoms():
        return Graph(ids, note="not a valid molecule")
    if molecule.GetNumAtoms() > graphs.MAX_NODES:
        return Graph(ids, nodes=["other"] * molecule.GetNumAtoms())
    key, scaffold = chem.MolToSmiles(molecule), "no ring"
    if molecule.GetRingInfo().NumRings():
        scaffold = chem.MolToSmiles(chem.MurckoDecompose(molecule), isomericSmiles=False)
    molecule, edges = chem.AddHs(molecule) if features == "elements" else molecule, []
    for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
        order = bond.GetBondType().name.lower()
        kinds = [order if order in BONDS else "single"] + ["conjugated"] * bond.GetIsConjugated()
        edges += [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), kind) for kind in kinds + ["ring"] * bond.IsInRing()]
    symbols = (molecule.GetAtomWithIdx(index).GetSymbol() for index in range(molecule.GetNumAtoms()))
    nodes = [symbol if symbol in ELEMENTS else "other" for symbol in symbols]
    return Graph(ids, (), nodes, edges, rich_features(chem, molecule) if features == "rich" else None, key, scaffold)


def parse_smiles(chem: Any, smiles: str) -> Any:
    return chem.MolFromSmiles(smiles) if len(smiles) <= MAX_SMILES_LENGTH and smiles.isascii() else None


# --------------------------------------------------------------------------------------------------------- labels


def distinct_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets _2, _3 and so on, and a column without one its number."""
    filled = [name or str(number) for number, name in enumerate(names, 1)]
    return [name + (f"_{n + 1}" if (n := filled[:place].count(name)) else "") for place, name in enumerate(filled)]


def is_text(cells: Sequence[str]) -> bool:
    """Assays often have cells such as >100 among their numbers."""
    return numeric_share(cells) < 0.5


def choose_targets(
    columns: Mapping[str, Sequence[str]], args: Namespace, header: Mapping[str, Any], path: Path
) -> list[str]:
    """Those of the training data, those of --target, or the only candidate: numbers, or text with a few values."""
    names = list(columns)
    if "targets" in header:
        return [name for name in names if dialect.name_key(name) in map(dialect.name_key, header["targets"])]
    if args.target not in (None, "all"):
        return [names[p] for p in graphs.find_targets(names, args.target, path)]
    free = {name: cells for name, cells in columns.items() if dialect.name_key(name) not in ID_NAMES}
    candidates = [name for name, cells in free.items() if not is_text(cells) or len(set(cells) - {""}) == 2]
    candidates = [name for name in candidates if any(free[name]) or args.target]
    candidates = candidates or [name for name, cells in free.items() if 1 < len(set(cells)) <= len(cells) / 2]
    if len(candidates) > 1 and not args.target:
        raise InputError(f"{path} has several possible targets. Set --target all, or some of: {', '.join(candidates)}")
    return candidates


def read_labels(chunks: Sequence[Chunk], columns: Mapping[str, int], header: dict[str, Any]) -> np.ndarray:
    """(rows, targets). A column of text becomes classes, as does one that the training data had as classes."""
    before = dict(zip(map(dialect.name_key, header.get("targets", ())), header.get("classes", ()), strict=True))
    before |= {"class": True} if header.get("source") == "TU" else {}
    labels = np.full((sum(map(len, chunks)), len(columns)), np.nan)
    header |= {"targets": list(columns), "classes": []}
    for values, (name, column) in zip(labels.T, columns.items(), strict=True):
        cells = [*chain(*(chunk.texts(column) if column in chunk.places else [""] * len(chunk) for chunk in chunks))]
        classes = sorted(set(cells) - {""}) if before.get(dialect.name_key(name), is_text(cells)) else None
        if classes is None:
            values[:] = np.concatenate([c.numbers(column) if column in c.places else [np.nan] * len(c) for c in chunks])
        else:
            values[:] = list(map(({name: k for k, name in enumerate(classes)} | {"": np.nan}).get, cells))
        header["classes"].append(classes)
    return labels


def with_properties(
    path: Path, records: Iterable[tuple[int, Graph, dict[str, str]]], args: Namespace, header: dict[str, Any]
) -> Graphs:
    """For formats that give each graph named values: `records` are line number, graph and values."""
    lines, properties = [], []

    def noting() -> Iterator[Graph]:
        for line, graph, values in records:
            lines.append(line)
            properties.append(values)
            ids = {name: value for name, value in values.items() if dialect.name_key(name) in ID_NAMES}
            yield graph._replace(ids={**ids, **graph.ids})

    result = Graphs.of(noting(), header)
    names = dict.fromkeys(name for values in properties for name in values)
    sample = {name: [values.get(name, "") for values in properties[:2000]] for name in names}
    targets = choose_targets(sample, args, header, path)
    cells = [values.get(name, "").replace("\0", "") for values in properties for name in [*targets, ""]]
    chunk = Chunk.of_cells(path, cells, lines, {k: k for k in range(len(targets))}, {})
    result.labels = read_labels([chunk], {name: k for k, name in enumerate(targets)}, header)
    return result


# -------------------------------------------------------------------------------------------------------- formats


def holds_smiles(chem: Any, cells: Sequence[str]) -> bool:
    return sum(bool(cell) and parse_smiles(chem, cell) is not None for cell in cells) > len(cells) / 2


def choose_columns(table: tables.Table, args: Namespace, header: Mapping[str, Any], chem: Any) -> dict[str, Any]:
    names, cells = distinct_names(table.names), list(zip(*table.sample, strict=True))
    keys = [dialect.name_key(name) for name in table.names]
    if args.smiles_column:
        smiles = tables.find_column(names, args.smiles_column, "--smiles_column", table.path)
    else:
        found = [keys.index("smiles")] if "smiles" in keys else [c for c, key in enumerate(keys) if "smiles" in key]
        found = found or [c for c, column in enumerate(cells) if holds_smiles(chem, column[:50])]
        if len(found) != 1:
            listed = ", ".join(names)
            raise InputError(f"{table.path}: which column has the SMILES? Set --smiles_column to one of {listed}")
        smiles = found[0]
    others = {name: cells[c] for c, name in enumerate(names) if c != smiles and (keys[c] or not any(keys))}
    targets = {name: names.index(name) for name in choose_targets(others, args, header, table.path)}
    ids = [c for c, key in enumerate(keys) if key in ID_NAMES or (c == 1 and not any(keys))]  # as in .smi files
    ids = [c for c in ids if c not in (smiles, *targets.values())]
    log.info(f"SMILES: {names[smiles]}; targets: {', '.join(targets) or 'none'}")
    return {"names": table.names, "smiles": smiles, "targets": targets, "ids": ids}


def read_smiles(path: Path, args: Namespace, header: dict[str, Any]) -> Graphs:
    chem, known = chemistry(), ["smiles", *ID_NAMES, *header.get("targets", ()), args.smiles_column or ""]
    table = tables.Table(path, args, [*known, *(args.target or "").split(",")], SUFFIXES)
    first, *rest = [any(parse_smiles(chem, cell) for cell in row if cell) for row in table.sample[:20]]
    words_on_top = not first and re.fullmatch("[a-zA-Z_ ]{4,}", "".join(table.sample[0]))
    if args.header is None and not any(table.names) and words_on_top and any(rest):
        table = tables.Table(path, args, table.sample[0], SUFFIXES)  # words above molecules are a header
    columns = header.get("columns")
    if not columns or any(table.names) or len(table.names) != len(columns["names"]) or ".smi" in path.suffixes:
        columns = header["columns"] = choose_columns(table, args, header, chem)
    names, smiles = columns["names"], columns["smiles"]
    chunks = list(table.chunks(names, [smiles], [*columns["targets"].values(), *columns["ids"]], {smiles: ["smiles"]}))

    def molecules() -> Iterator[Graph]:
        for chunk in chunks:
            shown = [c for c in sorted([smiles, *columns["ids"]]) if c in chunk.places]
            ids = {names[c] or ("smiles" if c == smiles else "name"): chunk.texts(c) for c in shown}
            for row, cell in enumerate(log.counted(chunk.texts(smiles), "converting", "molecules")):
                own = {name: cells[row] for name, cells in ids.items()}
                yield molecule_graph(chem, parse_smiles(chem, cell), own, header["features"])

    labels = read_labels(chunks, columns["targets"], header)  # first, since it is quick and may fail
    result = Graphs.of(molecules(), header)
    result.labels = labels
    return result


def sdf_records(path: Path, args: Namespace, features: str) -> Iterator[tuple[int, Graph, dict[str, str]]]:
    """The properties are read here, so that a record which RDKit rejects keeps its name and place."""
    chem, block = chemistry(), list[str]()
    for number, line in chain(text.TextFile(path, args.encoding).lines(), [(0, "$$$$")]):
        if line.strip() != "$$$$":
            block.append(line)
        elif "".join(block).strip():
            record = "\n".join(block) + "\n"
            molecule = chem.MolFromMolBlock(record)
            values = {name: value.strip() for name, value in re.findall(r"^>[^<\n]*<([^>\n]+)>.*\n(.*)", record, re.M)}
            graph = molecule_graph(chem, molecule, {"title": block[0].strip()}, features)
            yield max(1, number - len(block)), graph._replace(ids={**graph.ids, "smiles": graph.key}), values
            block = []


def json_graph(record: Mapping[str, Any]) -> Graph:
    features = np.asarray_chkfinite(record["features"], np.float32) if record.get("features") else None
    nodes = [str(kind) for kind in record["nodes"]] if "nodes" in record else [""] * len(record["features"])
    edges = [(i, j, str(kind[0]) if kind else "edge") for i, j, *kind in record.get("edges", ())]
    if "edge_index" in record or any(len(edge) > 3 for edge in record.get("edges", ())):
        raise ValueError("edges must be a list of [node, node] or [node, node, kind]")
    if features is not None and (features.ndim != 2 or len(features) != len(nodes)):
        raise ValueError("features need a row of numbers for each node")
    if not all(type(end) is int and 0 <= end < len(nodes) for edge in edges for end in edge[:2]):
        raise ValueError(f"an edge must join two nodes, numbered from 0 to {len(nodes) - 1}")
    return Graph({}, (), nodes, edges, features)


def json_values(record: Mapping[str, Any]) -> dict[str, str]:
    values = {k: str(v) for k, v in record.items() if isinstance(v, str | int | float)}
    lists = {k: v for k, v in record.items() if isinstance(v, list) and k not in ("nodes", "features", "edges")}
    values |= {f"{k}_{n}": str(x) for k, v in lists.items() for n, x in enumerate(v, 1) if x is not None}
    "".join([*values, *values.values()]).encode()  # raises for half a surrogate pair, which could not be written
    return values


def json_records(path: Path, args: Namespace) -> Iterator[tuple[int, Graph, dict[str, str]]]:
    widths = set()
    for number, line in text.TextFile(path, args.encoding).lines():
        if line.strip():
            try:
                graph = json_graph(record := json.loads(line))
                widths |= {0 if graph.features is None else graph.features.shape[1]} if graph.nodes else set()
                if len(widths) > 1:
                    raise ValueError("all graphs need the same number of features")
                values = json_values(record)
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
                problem = f"not a graph of nodes or features, and edges: {error}"
                raise InputError(f"{path}, line {number}: {problem}") from None
            yield number, graph, values


def tu_records(index: Path) -> Iterator[tuple[int, Graph, dict[str, str]]]:
    """The files beside NAME_graph_indicator.txt. Nodes without a label get their degree as one."""

    def numbers(part: str, rows: int | None = None) -> Any:
        if not (path := index.with_name(index.name.replace("graph_indicator", part))).exists():
            return None
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # that the file is empty
            table = np.loadtxt((line.replace(",", " ") for _, line in text.TextFile(path).lines()), ndmin=2)
            if table.size and np.isfinite(table).all() and rows in (None, len(table)):
                return table
        raise InputError(f"{path}: expected {rows or 'equal'} rows of numbers")

    owners, pairs = numbers("graph_indicator")[:, 0].astype(int) - 1, numbers("A")
    if pairs is None or pairs.shape[1] != 2 or pairs.min() < 1 or pairs.max() > len(owners):
        raise InputError(f"{index.parent}: the _A.txt file must list pairs of nodes from 1 to {len(owners)}")
    pairs = pairs.astype(int) - 1
    if owners[0] or not np.isin(np.diff(owners), (0, 1)).all() or (owners[pairs[:, 0]] != owners[pairs[:, 1]]).any():
        raise InputError(f"{index}: graphs must be numbered 1, 2, ... in order, and no edge may join two of them")
    node_kinds, edge_kinds = numbers("node_labels", len(owners)), numbers("edge_labels", len(pairs))
    degrees = np.bincount(pairs[:, 0], minlength=len(owners)).clip(max=50)
    node_kinds = degrees if node_kinds is None else node_kinds[:, 0]
    features, starts = numbers("node_attributes", len(owners)), np.searchsorted(owners, np.arange(owners[-1] + 2))
    classes, values = numbers("graph_labels", owners[-1] + 1), numbers("graph_attributes", owners[-1] + 1)
    counts = np.bincount(owners[pairs[:, 0]], minlength=owners[-1] + 1)
    edges_of = np.split(np.argsort(owners[pairs[:, 0]], kind="stable"), counts.cumsum()[:-1])
    for g, own in enumerate(log.counted(edges_of, "converting", "graphs")):
        nodes, labels = slice(*starts[g : g + 2]), {} if classes is None else {"class": f"{classes[g, 0]:g}"}
        labels |= {f"attribute_{k}": str(v) for k, v in enumerate(() if values is None else values[g], 1)}
        kinds = ["edge"] * len(own) if edge_kinds is None else [f"{kind:g}" for kind in edge_kinds[own, 0]]
        edges = list(zip(*(pairs[own] - starts[g]).T.tolist(), kinds, strict=True))
        graph = Graph({"graph": str(g + 1)}, (), [f"{kind:g}" for kind in node_kinds[nodes]], edges)
        yield g + 1, graph if features is None else graph._replace(features=features[nodes]), labels


def convert(path: Path, args: Namespace, like: Mapping[str, Any] | None = None) -> Graphs:
    """Any supported file. `like` is the header of the training data, whose columns and features it then follows."""
    header = {key: like[key] for key in ("features", "columns", "targets", "classes") if like and key in like}
    molecules: dict[str, Any] = {"features": args.features} | header | {"node_kinds": ELEMENTS, "edge_kinds": BONDS}
    if indices := sorted(path.glob("*_graph_indicator.txt")):
        header["source"] = "TU"  # whose class labels are numbers
        return with_properties(indices[0], tu_records(indices[0]), args, header)
    parts = text.parts(path, SUFFIXES)
    start = next(text.TextFile(parts[0], args.encoding).blocks(1 << 16), b"")
    if re.match(rb'\s*\{\s*"', start):
        return with_properties(path, (record for part in parts for record in json_records(part, args)), args, header)
    if re.search(rb" V[23]000 *\n", start):
        records = (record for part in parts for record in sdf_records(part, args, molecules["features"]))
        return with_properties(path, records, args, molecules)
    return read_smiles(path, args, molecules)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("source", type=Path, help="a table of SMILES, an SDF or JSON Lines file, or a TU folder")
    parser.add_argument("output", type=Path, help="the .npz file to write")
    graphs.add_flags(parser.add_argument)
    parser.add_argument("--valid_fraction", type=cli.fraction, default=0, help="share that goes to NAME.valid.npz")
    parser.add_argument("--test_fraction", type=cli.fraction, default=0, help="share that goes to NAME.test.npz")
    parser.add_argument("--split", choices=graphs.SPLITS, default="random", help="how to choose those (default random)")
    parser.add_argument("--split_seed", type=cli.count, default=0, help="seed of the split (default 0)")
    dialect.add_flags(lambda title: parser.add_argument_group(title).add_argument)
    args = parser.parse_args(argv)
    if args.output.suffix != ".npz" or args.valid_fraction + args.test_fraction >= 1:
        raise InputError("the output must end in .npz, and the two fractions must leave something to train on")
    rest = convert(args.source, args)
    graphs.report_unusable(rest, args.source, "kept as empty rows")
    parts = {}
    for part, share in (("test", args.test_fraction), ("valid", args.valid_fraction / (1 - args.test_fraction))):
        if (held := graphs.held_out(rest, args.split, share, (args.split_seed, part))).any():
            parts[args.output.with_suffix(f".{part}.npz")], rest = rest[held], rest[~held]
        elif share:
            raise InputError(f"--{part}_fraction is too small to hold a graph or scaffold of {args.source}")
    for path, chosen in (parts | {args.output: rest}).items():
        stop.check()
        graphs.save(path, chosen)
        log.info(f"wrote {path}: {len(chosen):,} graphs, {len(chosen.nodes):,} nodes, {chosen.labels.shape[1]} targets")


if __name__ == "__main__":
    sys.exit(main())
