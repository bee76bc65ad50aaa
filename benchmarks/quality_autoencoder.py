"""train_autoencoder.py beside Surprise and implicit, on MovieLens latest-small."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import surprise
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import train_autoencoder as trainer
from benchmarks.runs import ours
from benchmarks.splits import write_movielens
from benchmarks.timing import seconds

__all__ = ["main"]


def rating_peers(train: Path, test: Path) -> None:
    reader = surprise.Reader(None, "user item rating timestamp", ",", rating_scale=(0.5, 5), skip_lines=1)
    ((training, testing),) = surprise.model_selection.PredefinedKFold().split(
        surprise.Dataset.load_from_folds([(train, test)], reader)
    )
    neighbours = {"name": "pearson_baseline", "user_based": False}
    for peer in (
        surprise.SVD(random_state=0),
        surprise.SVDpp(random_state=0, cache_ratings=True),
        surprise.KNNBaseline(sim_options=neighbours, verbose=False),
    ):
        taken = seconds(partial(peer.fit, training))
        rmse = surprise.accuracy.rmse(peer.test(testing), verbose=False)
        print(f"Surprise {type(peer).__name__}: rmse={rmse:.4f}, {taken:.0f} s")


def ranking_peer(train: Path, test: Path) -> None:
    known, held = (np.loadtxt(path, int, delimiter=",", skiprows=1, usecols=(0, 1)) for path in (train, test))
    items, columns = np.unique(known[:, 1], return_inverse=True)
    matrix = csr_matrix((np.ones(len(known)), (known[:, 0], columns)))
    users = np.unique(held[:, 0])
    discounts = 1 / np.log2(np.arange(10) + 2)
    for factors in (100, 16):  # its default, and a size that suits so few users
        with threadpool_limits(1, "blas"):
            peer = AlternatingLeastSquares(factors, random_state=0)
            taken = seconds(partial(peer.fit, matrix, show_progress=False))
        scores = []
        for user, best in zip(users, peer.recommend(users, matrix[users], 10)[0], strict=True):
            wanted = held[held[:, 0] == user, 1]
            hits = np.isin(items[best], wanted)
            ideal = discounts[: len(wanted)].sum()
            scores.append([hits.sum() / len(wanted), hits @ discounts / ideal])
        recall, ndcg = np.mean(scores, 0)
        print(f"implicit ALS, {factors} factors: recall={recall:.4f} ndcg={ndcg:.4f}, {taken:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds ml-latest-small/")
    with tempfile.TemporaryDirectory() as folder:
        train, test = write_movielens(parser.parse_args().data, Path(folder))
        for flags in ("", "--seed 1", "--seed 2", "--major user", "--rating_column none"):
            ours(trainer.main, Path(folder), flags, train=train, test=test)
        rating_peers(train, test)
        ranking_peer(train, test)


if __name__ == "__main__":
    main()
