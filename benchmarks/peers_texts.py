"""What users would pick for labelled texts: logistic regression, whose penalty is chosen on a random tenth."""

import csv
import gzip
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Examples(NamedTuple):
    texts: list[str]
    labels: np.ndarray


def read(path: Path) -> Examples:
    with gzip.open(path, "rt", newline="") as file:
        rows = list(csv.DictReader(file))
    return Examples([row["text"] for row in rows], np.array([row["label"] for row in rows]))


def accuracy(x: Any, y: np.ndarray, test_x: Any, test_y: np.ndarray, seed: int) -> dict[str, float]:
    from sklearn.linear_model import LogisticRegression

    held = np.random.default_rng(seed).random(len(y)) < 0.1
    models = [LogisticRegression(C=c, max_iter=300).fit(x[~held], y[~held]) for c in (1, 10, 100)]
    best = max(models, key=lambda model: model.score(x[held], y[held]))
    return {"accuracy": best.fit(x, y).score(test_x, test_y)}


def tf_idf(train: Path, test: Path, seed: int) -> dict[str, float]:
    """Of words, pairs of words and character n-grams."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    fitted, tested = read(train), read(test)
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2, sublinear_tf=True)
    both = make_union(words, grams)
    return accuracy(both.fit_transform(fitted.texts), fitted.labels, both.transform(tested.texts), tested.labels, seed)


def mini_lm(train: Path, test: Path, seed: int) -> dict[str, float]:
    """On the normalised mean of a text's vectors, as sentence-transformers gives it."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = AutoModel.from_pretrained(MINILM).eval()

    @torch.no_grad()
    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort(list(map(len, texts)))
        sums = []
        for rows in np.array_split(order, len(order) // 64 + 1):
            pieces = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
            sums.append((model(**pieces).last_hidden_state * pieces["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()[np.argsort(order)]

    fitted, tested = read(train), read(test)
    return accuracy(embed(fitted.texts), fitted.labels, embed(tested.texts), tested.labels, seed)


def read_binary_trees(path: Path, phrases: bool) -> Examples:
    """The whole sentences, or else the distinct phrases, without the neutral ones."""
    from common.sentences.reading import read_trees
    from common.sentences.texts import BINARY
    from common.tables.text import TextFile

    pairs = []
    for tree in read_trees(TextFile(path)):
        for first_word, length, label in tree.phrases if phrases else tree.phrases[-1:]:
            if BINARY[label]:
                pairs.append((" ".join(tree.leaves[first_word:][:length]), BINARY[label]))
    if phrases:
        pairs = list(dict.fromkeys(pairs))
    return Examples([text for text, _ in pairs], np.array([label for _, label in pairs]))


def tf_idf_of_phrases(train: Path, test: Path, seed: int) -> dict[str, float]:
    """Of words and pairs of words. The penalty is chosen on the dev trees, since phrases overlap."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    fitted = read_binary_trees(train, phrases=True)
    valid = read_binary_trees(next(train.parent.glob("dev.txt*")), phrases=False)
    tested = read_binary_trees(test, phrases=False)
    words = TfidfVectorizer(token_pattern=r"\S+", ngram_range=(1, 2), sublinear_tf=True)
    x = words.fit_transform(fitted.texts)
    models = [LogisticRegression(C=c, solver="saga", tol=1e-3, random_state=seed) for c in (1, 3, 10)]
    best = max(models, key=lambda model: model.fit(x, fitted.labels).score(words.transform(valid.texts), valid.labels))
    return {"accuracy": best.score(words.transform(tested.texts), tested.labels)}
