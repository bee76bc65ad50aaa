"""train_ads_mlp.py and train_autofis.py beside CatBoost, LightGBM and logistic regression."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.contest import contest, ready_split
from benchmarks.splits import write_criteo

ENTRANTS = [
    "train_ads_mlp",
    "train_autofis",
    "peers_clicks.cat_boost",
    "peers_clicks.light_gbm",
    "peers_clicks.logistic_regression",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/, criteo/ and criteo-samples/.")
    data = parser.parse_args().data
    for name in ("amazon", "bank", "telco"):
        contest(name, "auc", ENTRANTS, *ready_split(data, name))
    with tempfile.TemporaryDirectory() as folder:
        contest("Criteo", "auc", ENTRANTS, *write_criteo(data, Path(folder)))


if __name__ == "__main__":
    main()
