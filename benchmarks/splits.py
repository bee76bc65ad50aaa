"""The fixed splits of public data that the quality figures refer to. docs/benchmarks.md says where the data is from."""

import gzip
from pathlib import Path


def _find(path: Path) -> Path:
    """The file, or the same name with .gz added."""
    return path if path.exists() else Path(f"{path}.gz")


def _lines(path: Path) -> list[str]:
    raw = path.read_bytes() if path.exists() else gzip.decompress(_find(path).read_bytes())
    return [line for line in raw.decode().splitlines() if line]


def _deal(header: list[str], rows: list[str], cycle: list[str], pattern: Path) -> dict[str, Path]:
    """Deal the rows to the parts named in `cycle`, in turn."""
    paths = {part: pattern.with_stem(part) for part in cycle}
    for part, path in paths.items():
        chosen = [row for number, row in enumerate(rows) if cycle[number % len(cycle)] == part]
        path.write_text("".join(f"{line}\n" for line in header + chosen))
    return paths


def write_movielens(data: Path, folder: Path) -> tuple[Path, Path]:
    header, *rows = _lines(data / "ml-latest-small/ratings.csv")
    paths = _deal([header], rows, ["train"] * 9 + ["test"], folder / "part.csv")
    return paths["train"], paths["test"]


def write_criteo(data: Path, folder: Path) -> tuple[Path, Path]:
    rows = _lines(data / "criteo/train.txt")
    rows += [row.replace(",", "\t") for row in _lines(data / "criteo-samples/train.small.csv")[1:]]
    rows += ["\t".join(row.split(",")[1:]) for row in _lines(data / "criteo-samples/train_sample_4K.csv")[1:]]
    paths = _deal([], rows, ["train"] * 4 + ["test"], folder / "part.tsv")
    return paths["train"], paths["test"]


def write_molecules(source: Path, folder: Path) -> dict[str, Path]:
    header, *rows = _lines(source)
    return _deal([header], rows, ["train"] * 8 + ["valid", "test"], folder / "part.csv")


def sst_trees(data: Path) -> dict[str, Path]:
    names = {"train": "train", "valid": "dev", "test": "test"}
    return {part: _find(data / f"sst/trees/{name}.txt") for part, name in names.items()}
