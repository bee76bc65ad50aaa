"""The trained network that comes with the package. It is the best.pt of `--preset tuned`; see `make network`."""

from pathlib import Path
from typing import Any

from common import checkpoint, log

PATH = Path(__file__).with_name("network.pt")


def load(trainer: str) -> dict[str, Any]:
    log.info("model: the network that comes with flat-trainers. One that you train with --preset tuned takes its place")
    return checkpoint.load(PATH, trainer)
