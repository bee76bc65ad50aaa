"""Moved to common.clicks.demo and common.clicks.answers."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from common import cli
from common.clicks import answers
from common.clicks.answers import Block, block_logits
from common.clicks.demo import DEMO_PAIRS, write_demo
from common.clicks.encoder import Encoder
from common.clicks.scores import Logits
from common.folder import output_path
from common.tables.options import ReadOptions

__all__ = ["DEMO_PAIRS", "Block", "block_logits", "predict", "read_blocks", "use_demo_data"]


def use_demo_data(args: Namespace, folder: Path) -> None:
    args.train_data, args.test_data = write_demo(folder)


def read_blocks(path: str, encoder: Encoder, args: Namespace) -> Iterator[Block]:
    return answers.read_blocks(path, encoder, cli.pick(ReadOptions, args))


def predict(args: Namespace, encoder: Encoder, blocks: Iterator[Block], logits_of: Logits, rate: float = 1.0) -> None:
    answers.write_predictions(output_path(args), encoder, blocks, logits_of, rate)
