"""The training, validation and test graphs, from files or generated for the demo."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import files, log
from common.errors import InputError
from common.graphs import npz
from common.graphs.arrays import Graph, Graphs, Header
from common.graphs.options import GraphOptions
from common.graphs.reading import usable
from common.graphs.splits import held_out
from common.graphs.targets import find_targets
from common.tables.checks import warn_of_overlap
from common.tables.options import Sources

DEMO_TRAINING = 800
DEMO_TEST = 200


class Eigenpairs(NamedTuple):
    values: np.ndarray  # (K,)
    vectors: np.ndarray  # (nodes, K)


class Part(NamedTuple):
    graphs: Graphs
    eigenpairs: Sequence[Eigenpairs] = ()  # of each graph, where the files hold them


def read_parts(
    read: Callable[[str, GraphOptions, Header | None, Path | None], Graphs],
    sources: Sources,
    options: GraphOptions,
    cache: Path | None = None,
    read_unnamed: Callable[[str], Part | None] | None = None,
) -> dict[str, Part]:
    """The "training" part, and any "validation" and "test" parts.

    `read` is `read_graphs` or a function like it, and `cache` a folder. `read_unnamed` is asked for each part that
    `sources` has no file for.
    """
    paths = {"training": sources.train_data, "validation": sources.valid_data, "test": sources.test_data}
    parts: dict[str, Part] = {}
    for name, path in paths.items():
        if path:
            like = parts["training"].graphs.header if parts else None
            graphs = read(path, options, like, cache and cache / f"{name}.npz")
            if name == "training" and path.endswith(".npz"):
                graphs = _with_targets(graphs, options.target, path)
            parts[name] = Part(usable(graphs, path, like))
            if like:
                keys = parts[name].graphs.keys
                warn_of_overlap(name, int(np.isin(keys, parts["training"].graphs.keys).sum()), len(keys), "graphs")
        elif read_unnamed:
            found = read_unnamed(name)
            if found:
                parts[name] = found
    return parts


def forget(cache: Path) -> None:
    """Have the files converted again, since the code that converted them may have been edited."""
    with files.writing(cache):
        for name in ("training", "validation", "test"):
            (cache / f"{name}.npz").unlink(missing_ok=True)


def _with_targets(graphs: Graphs, typed: str | None, path: str) -> Graphs:
    """--target also chooses among the targets of a prepared file."""
    if typed is None or typed == "all":
        return graphs
    chosen = find_targets(graphs.header["targets"], typed, path)
    header = dict(graphs.header)
    for key in ("targets", "classes"):
        header[key] = [header[key][place] for place in chosen]
    return replace(graphs, header=header, labels=graphs.labels[:, chosen])


def hold_out(parts: dict[str, Part], sources: Sources) -> dict[str, Part]:
    """The same parts, with validation data taken from the training data if there is none."""
    graphs = parts["training"].graphs
    if sources.split == "scaffold" and "features" not in graphs.header:
        raise InputError("--split scaffold is for molecules")
    if "validation" in parts or not sources.valid_fraction:
        return parts
    held = held_out(graphs, sources.split, sources.valid_fraction, sources.split_seed)
    if not held.any():
        return parts
    parts = {name: Part(part.graphs) for name, part in parts.items()}  # all then get computed eigenpairs
    return parts | {"training": Part(graphs[~held]), "validation": Part(graphs[held])}


def describe(parts: Mapping[str, Part], classes: list[list[str]] | None) -> None:
    """Say in the log how many graphs there are, and what is learnt."""
    sizes = {name: len(part.graphs) for name, part in parts.items()}
    log.info(f"graphs: {log.fields(sizes)}")
    targets = ", ".join(parts["training"].graphs.header["targets"])
    if classes:
        log.info(f"classifying {targets} into {', '.join(classes[0][:20])}")
    else:
        log.info(f"regression on {targets}")


def write_demo(place: Path) -> tuple[str, str]:
    """Write the demo's training file and test file, and return their paths."""
    random = np.random.default_rng(0)
    graphs = [_demo_graph(random, number) for number in range(DEMO_TRAINING + DEMO_TEST)]
    training = place / "demo_train.npz"
    test = place / "demo_test.npz"
    for path, chosen in ((training, graphs[:DEMO_TRAINING]), (test, graphs[DEMO_TRAINING:])):
        npz.save(path, Graphs.of(chosen, {"targets": ["contacts"], "classes": [None]}))
    return str(training), str(test)


def _demo_graph(random: np.random.Generator, number: int) -> Graph:
    """A random tree with a few more edges. The label counts the edges between N and O, which takes messages to see."""
    size = int(random.integers(5, 14))
    nodes = random.choice(["C", "N", "O"], size).tolist()
    later_ends = [*range(1, size), size - 1, size - 2]
    pairs = {(int(random.integers(j)), j) for j in later_ends}
    contacts = sum({nodes[i], nodes[j]} == {"N", "O"} for i, j in pairs)
    label = 10 * contacts / size + random.normal(0, 0.1)
    edges = [(i, j, "edge") for i, j in pairs]
    return Graph({"id": str(number)}, [label], nodes, edges)
