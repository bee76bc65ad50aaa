"""Default runs on 20 million generated clicks and 25 million generated ratings, and on a tenth of each."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.contest import contest

CLICKS = 20_000_000
RATINGS = 25_000_000
BLOCK_ROWS = 500_000
FIELD_SIZES = [5, 20, 100, 300, 1000, 10_000, 100_000, 1_000_000]
RATINGS_PER_USER = 150
TEST_USERS = 3000
TASTES = 16


def append_rows(path: Path, columns: dict[str, np.ndarray]) -> None:
    import polars

    is_new = not path.exists()
    with path.open("ab") as file:
        polars.DataFrame(columns).write_csv(file, include_header=is_new)


def write_clicks(train: Path, test: Path, rows: int) -> None:
    """Categories with long tails and two numbers. Clicks follow from each of them, and from two pairs."""
    random = np.random.default_rng(0)
    effects = [random.normal(0, 0.35, size) for size in FIELD_SIZES]
    vectors = [random.normal(0, 0.55, (size, 4)) for size in FIELD_SIZES[:5]]
    for path in [test, *[train] * (rows // BLOCK_ROWS)]:
        ids = [(size ** random.random(BLOCK_ROWS)).astype(int) - 1 for size in FIELD_SIZES]
        numbers = random.lognormal(size=(2, BLOCK_ROWS)).round(2)
        logits = sum(effect[own] for effect, own in zip(effects, ids, strict=True)) - 2
        logits += np.sin(numbers[0]) / 2 - np.log1p(numbers[1]) / 2
        for a, b in ((1, 3), (2, 4)):
            logits += (vectors[a][ids[a]] * vectors[b][ids[b]]).sum(1)
        columns = {"label": (random.logistic(size=BLOCK_ROWS) < logits).astype(int)}
        columns |= {f"C{field}": own for field, own in enumerate(ids)}
        append_rows(path, columns | {"I1": numbers[0], "I2": numbers[1]})


def write_ratings(train: Path, test: Path, rows: int) -> None:
    """Users mostly pick popular items of their own kind, and rate them by taste. Items grow as the root of the rows."""
    random = np.random.default_rng(0)
    per_kind = int(12 * rows**0.5) // TASTES
    traits = random.normal(0, 0.5, (per_kind * TASTES, 4))
    quality = random.normal(0, 0.4, len(traits))
    block_users = 1000
    first = 0
    while rows > 0:
        users = np.repeat(np.arange(block_users), random.geometric(1 / RATINGS_PER_USER, block_users))
        kinds = np.where(random.random(len(users)) < 0.6, users % TASTES, random.integers(TASTES, size=len(users)))
        items = kinds * per_kind + (per_kind * random.random(len(users)) ** 3).astype(int)
        users, items = np.divmod(np.unique(users * len(traits) + items), len(traits))
        liking = (random.normal(0, 0.7, (block_users, 4))[users] * traits[items]).sum(1)
        ratings = (3.4 + quality[items] + liking + random.normal(0, 0.6, len(users))).round().clip(1, 5).astype(int)
        is_test = (first + users < TEST_USERS) & (random.random(len(users)) < 0.2)
        for path, kept in ((test, is_test), (train, ~is_test)):
            append_rows(path, {"user": first + users[kept], "item": items[kept], "rating": ratings[kept]})
        first += block_users
        rows -= int((~is_test).sum())


def light_gbm(train: Path, test: Path, seed: int) -> dict[str, float]:
    import lightgbm
    import pandas as pd
    from sklearn.metrics import roc_auc_score

    x, test_x = (pd.read_csv(path, dtype=np.float32) for path in (train, test))
    categories = [name for name in x if name.startswith("C")]
    rows = lightgbm.Dataset(x, x.pop("label"), categorical_feature=categories)
    trees = lightgbm.train({"objective": "binary", "num_leaves": 127, "verbose": -1, "seed": seed}, rows, 100)
    return {"auc": roc_auc_score(test_x.pop("label"), trees.predict(test_x))}


def als(train: Path, test: Path, seed: int) -> dict[str, float]:
    """On the ratings that are at least the mean, which are also what counts as a hit."""
    import pandas as pd
    from implicit.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    from benchmarks.peers_ratings import ranking

    frames = [pd.read_csv(path, dtype=np.int32) for path in (train, test)]
    shape = [max(frame[name].max() for frame in frames) + 1 for name in ("user", "item")]
    known, held = (csr_matrix((frame.rating, (frame.user, frame.item)), shape, np.float32) for frame in frames)
    mean = known.data.mean()
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(32, 10, alpha=10, random_state=seed)
        model.fit((known >= mean).astype(np.float32), show_progress=False)
    return ranking(lambda users: model.user_factors[users] @ model.item_factors.T, known, held >= mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["clicks", "ratings"])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 1], help="Of the whole size.")
    args = parser.parse_args()
    kinds = {
        "clicks": (write_clicks, CLICKS, "auc", ["train_ads_mlp", "train_autofis", "scale.light_gbm"]),
        "ratings": (write_ratings, RATINGS, "ndcg", ["train_autoencoder", "scale.als"]),
    }
    for kind in [args.only] if args.only else kinds:
        write, size, metric, entrants = kinds[kind]
        for share in args.shares:
            with tempfile.TemporaryDirectory() as folder:
                train, test = Path(folder, "train.csv"), Path(folder, "test.csv")
                rows = round(share * size)
                write(train, test, rows)
                contest(f"{rows:,} {kind}", metric, entrants, train, test, seeds=1, also=["rmse"])


if __name__ == "__main__":
    main()
