"""A molecule as a graph, through RDKit. `chem` is RDKit's AllChem module, which is imported only on use."""

import math
from collections.abc import Mapping
from typing import Any

from common.errors import require
from common.graphs.arrays import BONDS, ELEMENTS, MAX_NODES, Graph, Header

MAX_SMILES_LENGTH = 20_000
MAX_DEGREE = 5
MAX_HYDROGENS = 4
HYBRIDISATIONS = ["SP", "SP2", "SP3"]
RING_SIZES = range(3, 9)
MAX_CHARGE = 10  # Gasteiger's method gives NaN or infinity for metals


def chemistry() -> Any:
    require("rdkit.RDLogger", "reading molecules", "rdkit").DisableLog("rdApp.*")  # failures are counted instead
    return require("rdkit.Chem.AllChem", "reading molecules", "rdkit")


def parse_smiles(chem: Any, smiles: str) -> Any:
    """The molecule, or None."""
    if len(smiles) > MAX_SMILES_LENGTH or not smiles.isascii():
        return None
    return chem.MolFromSmiles(smiles)


def molecule_graph(chem: Any, molecule: Any, ids: Mapping[str, str], header: Header) -> Graph:
    """`elements` are upstream's inputs: hydrogens are nodes. Under `rich` they are counted in their atom's features."""
    if molecule is None or not molecule.GetNumAtoms():
        return Graph(ids, note="not a valid molecule")
    if molecule.GetNumAtoms() > MAX_NODES:  # it will be left out, so the work is spared
        return Graph(ids, nodes=["other"] * molecule.GetNumAtoms())
    if molecule.GetNumHeavyAtoms() < molecule.GetNumAtoms():
        molecule = _without_hydrogens(chem, molecule)
    features = header["features"]
    key = chem.MolToSmiles(molecule)
    scaffold = "no ring"
    if molecule.GetRingInfo().NumRings():
        scaffold = chem.MolToSmiles(chem.MurckoDecompose(molecule), isomericSmiles=False)
    if features == "elements":
        molecule = chem.AddHs(molecule)

    edges = []
    for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
        for kind in _bond_kinds(bond):
            edges.append((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), kind))
    symbols = [molecule.GetAtomWithIdx(index).GetSymbol() for index in range(molecule.GetNumAtoms())]
    nodes = [symbol if symbol in ELEMENTS else "other" for symbol in symbols]
    rows = _rich_features(chem, molecule) if features == "rich" else None
    return Graph(ids, nodes=nodes, edges=edges, features=rows, key=key, scaffold=scaffold)


def _without_hydrogens(chem: Any, molecule: Any) -> Any:
    """RDKit's parser keeps the [H] that shows a double bond's shape. Isotopes and lone hydrogens stay."""
    removal = chem.RemoveHsParameters()
    removal.removeDefiningBondStereo = True
    removal.removeNontetrahedralNeighbors = True
    return chem.RemoveHs(molecule, removal)


def _bond_kinds(bond: Any) -> list[str]:
    """A bond is an edge of each kind that applies."""
    order = bond.GetBondType().name.lower()
    kinds = [order if order in BONDS else "single"]
    if bond.GetIsConjugated():
        kinds.append("conjugated")
    if bond.IsInRing():
        kinds.append("ring")
    return kinds


def _rich_features(chem: Any, molecule: Any) -> list[list[float]]:
    """For each heavy atom, what RDKit knows of it, and then a few properties of the whole molecule."""
    chem.ComputeGasteigerCharges(molecule)
    size = molecule.GetNumAtoms()
    rings = molecule.GetRingInfo()
    of_molecule = [
        math.log(size),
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
    rows = []
    for index in range(size):
        of_atom = _atom_features(molecule.GetAtomWithIdx(index), rings.AtomRingSizes(index))
        rows.append(of_atom + of_molecule)
    return rows


def _atom_features(atom: Any, ring_sizes: tuple[int, ...]) -> list[float]:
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
