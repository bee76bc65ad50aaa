"""train_autoencoder.py beside EASE and implicit's ALS on interactions, and beside Surprise on ratings."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.contest import contest, ready_split
from benchmarks.splits import write_movielens

OURS = "train_autoencoder"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/ and ml-latest-small/.")
    data = parser.parse_args().data
    for name in ("lastfm", "citeulike"):
        contest(name, "ndcg", [OURS, "peers_ratings.ease", "peers_ratings.als"], *ready_split(data, name))
    entrants = [f"{OURS} --cutoff 20", "peers_ratings.als_at_20"]
    contest("Gowalla", "ndcg", entrants, *ready_split(data, "gowalla"), seeds=1, also=["recall"])
    with tempfile.TemporaryDirectory() as folder:
        entrants = [OURS, "peers_ratings.neighbours", "peers_ratings.svd"]
        contest("MovieLens", "rmse", entrants, *write_movielens(data, Path(folder)))


if __name__ == "__main__":
    main()
