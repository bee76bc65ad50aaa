"""train_textnas.py beside logistic regression on TF-IDF and on MiniLM's vectors."""

import argparse
from pathlib import Path

from benchmarks.contest import contest, ready_split
from benchmarks.peers_texts import MINILM
from benchmarks.splits import sst_trees

ENTRANTS = ["train_textnas", "peers_texts.tf_idf", f"train_textnas --encoder {MINILM}", "peers_texts.mini_lm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds splits/ and sst/.")
    parser.add_argument("--only", choices=["cr", "banking77", "sst"])
    args = parser.parse_args()
    for name in ("cr", "banking77"):
        if args.only in (None, name):
            contest(name, "accuracy", ENTRANTS, *ready_split(args.data, name))
    if args.only in (None, "sst"):
        trees = sst_trees(args.data)
        entrants = [f"train_textnas --is_binary --valid_data {trees['valid']}", "peers_texts.tf_idf_of_phrases"]
        contest("SST-2", "accuracy", entrants, trees["train"], trees["test"], seeds=1)


if __name__ == "__main__":
    main()
