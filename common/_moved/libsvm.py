"""Moved to common.clicks.libsvm."""

from argparse import Namespace
from pathlib import Path

from common.clicks import libsvm
from common.clicks.libsvm import LAYOUTS

__all__ = ["LAYOUTS", "Lines", "recognise"]


def recognise(path: Path, args: Namespace) -> bool:
    return libsvm.recognise(path, args.encoding)


class Lines(libsvm.Lines):
    def __init__(self, path: Path, args: Namespace, layout: str | None = None) -> None:
        super().__init__(path, args.encoding, layout)
