"""Moved to the modules of common.graphs."""

from common.graphs.arrays import BONDS, ELEMENTS, MAX_NODES, Graph, Graphs, report_unusable
from common.graphs.npz import FORMAT_VERSION, load, save
from common.graphs.options import FLAGS, SPLITS, add_flags
from common.graphs.splits import held_out
from common.graphs.targets import find_targets

__all__ = [
    "BONDS",
    "ELEMENTS",
    "FLAGS",
    "FORMAT_VERSION",
    "MAX_NODES",
    "SPLITS",
    "Graph",
    "Graphs",
    "add_flags",
    "find_targets",
    "held_out",
    "load",
    "report_unusable",
    "save",
]
