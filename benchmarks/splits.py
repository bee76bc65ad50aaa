"""The fixed splits of public data that the quality figures refer to. docs/benchmarks.md says where the data is from."""

import gzip
from pathlib import Path

__all__ = ["write_criteo", "write_movielens"]


def _lines(path: Path) -> list[str]:
    """Of the file, or of the same name with .gz added."""
    raw = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
    return [line for line in raw.decode().splitlines() if line]


def _deal(header: list[str], rows: list[str], period: int, train: Path, test: Path) -> tuple[Path, Path]:
    """Every `period`-th row is a test row."""
    for path, is_test in ((train, False), (test, True)):
        chosen = [row for number, row in enumerate(rows, 1) if (number % period == 0) == is_test]
        path.write_text("".join(f"{line}\n" for line in header + chosen))
    return train, test


def write_movielens(data: Path, folder: Path) -> tuple[Path, Path]:
    header, *rows = _lines(data / "ml-latest-small/ratings.csv")
    return _deal([header], rows, 10, folder / "train.csv", folder / "test.csv")


def write_criteo(data: Path, folder: Path) -> tuple[Path, Path]:
    rows = _lines(data / "criteo/train.txt")
    rows += [row.replace(",", "\t") for row in _lines(data / "criteo-samples/train.small.csv")[1:]]
    rows += ["\t".join(row.split(",")[1:]) for row in _lines(data / "criteo-samples/train_sample_4K.csv")[1:]]
    return _deal([], rows, 5, folder / "train.tsv", folder / "test.tsv")
