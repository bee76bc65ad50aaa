"""Which graphs are held out, and the order in which an epoch takes the others."""

import numpy as np

from common.graphs.arrays import HASH_BITS, Graphs, stable_hash

POOL = 32  # batches whose graphs are sorted by size together: enough to spare the padding, few enough to mix anew


def has_many_scaffolds(graphs: Graphs) -> bool:
    """Whether these are molecules, of which the rare scaffolds are a fair sample."""
    return "features" in graphs.header and len(np.unique(graphs.scaffolds)) >= max(100, len(graphs) / 5)


def held_out(graphs: Graphs, split: str, fraction: float, seed: object) -> np.ndarray:
    """A mask over the graphs. Copies of a molecule stay together, and something is always left to train on.

    At `random`, a molecule keeps its side in any file. By `scaffold`, the rarest scaffolds are held out, as in
    MoleculeNet. `last` goes by first appearance.
    """
    marks = graphs.scaffolds if split == "scaffold" else graphs.keys
    groups, firsts, group_of, sizes = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
    draws = np.array([stable_hash((seed, mark)) / 2**HASH_BITS for mark in groups.tolist()])
    if split == "random":
        held = draws < fraction
    else:
        order = np.lexsort((draws, sizes)) if split == "scaffold" else np.argsort(-firsts)
        fits = sizes[order].cumsum() <= round(fraction * len(graphs))
        held = np.zeros(len(groups), bool)
        held[order[fits]] = True
    if held.all():
        return np.zeros(len(graphs), bool)
    return held[group_of]


def epoch_batches(sizes: np.ndarray, batch_size: int, seed: list[int], shuffle: bool, bucket: bool) -> list[np.ndarray]:
    """The graphs' numbers in each batch. With `bucket`, a shuffled batch has graphs of similar `sizes`."""
    in_order = np.arange(len(sizes))
    cuts = range(batch_size, len(sizes), batch_size)
    if not shuffle:
        return np.split(in_order, cuts)
    random = np.random.default_rng(seed)
    order = random.permutation(len(sizes))
    if bucket:
        pools = in_order // (POOL * batch_size)
        order = order[np.lexsort((sizes[order], pools))]
    batches = np.split(order, cuts)
    return [batches[k] for k in random.permutation(len(batches))]
