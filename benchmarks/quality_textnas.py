"""train_textnas.py beside TF-IDF with logistic regression, on the Stanford Sentiment Treebank."""

import argparse
import tempfile
import time
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import train_textnas as trainer
from benchmarks.runs import ours
from benchmarks.splits import sst_trees
from common.text import TextFile

__all__ = ["main"]


def examples(path: Path, binary: bool, phrases: bool) -> tuple[list[str], list[str]]:
    trees = trainer.read_trees(path, TextFile(path).lines())
    found = [
        (" ".join(tree.leaves[first : first + length]), trainer.BINARY[label] if binary else label)
        for tree in trees
        for first, length, label in (tree.phrases if phrases else tree.phrases[-1:])
    ]
    kept = [pair for pair in (dict.fromkeys(found) if phrases else found) if pair[1]]
    return [text for text, _ in kept], [label for _, label in kept]


def peer(paths: dict[str, Path], binary: bool) -> None:
    """Words and word pairs of the distinct training phrases, with C chosen on the validation sentences."""
    started, words = time.perf_counter(), TfidfVectorizer(token_pattern=r"\S+", ngram_range=(1, 2), sublinear_tf=True)
    train, valid, test = (examples(path, binary, part == "train") for part, path in paths.items())
    x = words.fit_transform(train[0])
    models = [LogisticRegression(C=c, solver="saga", tol=1e-3, random_state=0).fit(x, train[1]) for c in (1, 3, 10)]
    best = max(models, key=lambda model: model.score(words.transform(valid[0]), valid[1]))
    accuracy = best.score(words.transform(test[0]), test[1])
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
