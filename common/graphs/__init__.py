"""Molecules and other graphs: reading and splitting them, padded batches, their operators, scores and output files."""

from common._moved import released_names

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
__getattr__ = released_names("graphs", __all__)
