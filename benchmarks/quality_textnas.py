"""train_textnas.py beside TF-IDF with logistic regression, on the Stanford Sentiment Treebank."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import train_textnas as trainer
from benchmarks.runs import ours
from benchmarks.splits import sst_trees
from common.sentences.labels import BINARY
from common.sentences.lines import read_trees
from common.tables.text import TextFile

__all__ = ["main"]


class Examples(NamedTuple):
    texts: list[str]
    labels: list[str]


def examples(path: Path, binary: bool, phrases: bool = False) -> Examples:
    """The whole sentences, or else the distinct phrases."""
    pairs = []
    for tree in read_trees(path, TextFile(path).lines()):
        for node in tree.phrases if phrases else tree.phrases[-1:]:
            words = tree.leaves[node.first_word : node.first_word + node.length]
            label = BINARY[node.label] if binary else node.label
            if label:
                pairs.append((" ".join(words), label))
    if phrases:
        pairs = list(dict.fromkeys(pairs))
    return Examples([text for text, _ in pairs], [label for _, label in pairs])


def peer(paths: dict[str, Path], binary: bool) -> None:
    """Words and word pairs of the distinct training phrases, with C chosen on the validation sentences."""
    started = time.perf_counter()
    train = examples(paths["train"], binary, phrases=True)
    valid = examples(paths["valid"], binary)
    test = examples(paths["test"], binary)
    words = TfidfVectorizer(token_pattern=r"\S+", ngram_range=(1, 2), sublinear_tf=True)
    x = words.fit_transform(train.texts)
    models = [LogisticRegression(C=c, solver="saga", tol=1e-3, random_state=0) for c in (1, 3, 10)]
    for model in models:
        model.fit(x, train.labels)
    best = max(models, key=lambda model: model.score(words.transform(valid.texts), valid.labels))
    accuracy = best.score(words.transform(test.texts), test.labels)
    print(f"TF-IDF, C={best.C}: accuracy={accuracy:.4f}, {time.perf_counter() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds sst/")
    paths = sst_trees(parser.parse_args().data)
    with tempfile.TemporaryDirectory() as folder:
        for binary in (True, False):
            ours(trainer.main, Path(folder), f"--is_binary {binary}", **paths)
            peer(paths, binary)


if __name__ == "__main__":
    main()
