"""Writing predictions: CSV that is safe to open in a spreadsheet, or verbatim tab-separated text."""

import csv
import gzip
import io
import re
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import files, log
from common.errors import InputError

__all__ = ["output_path", "writer"]

FORMULA = re.compile(r"[=@\t\r]|[+-](?!\d*\.?\d+([eE][+-]?\d+)?$)")  # a signed number is no formula
Rows = Iterable[Sequence[object]]


def output_path(args: Namespace, name: str = "predictions.csv") -> Path:
    """--predictions_path, else beside the model. Nothing that the command reads, or a run needs, may be lost to it."""
    model = Path(args.checkpoint or args.output_dir)
    folder = model.parent if model.is_file() else model
    path = Path(args.predictions_path or (Path(args.output_dir) if "output_dir" in args.typed else folder) / name)
    if path.is_dir():
        raise InputError(f"--predictions_path {path} is a folder; name a file")
    inputs = [args.predict, args.train_data, args.valid_data, args.test_data, model.is_file() and model]
    inputs += [folder / name for name in ("config.json", "summary.json", "metrics.csv", "log.txt", "model.onnx")]
    inputs.append(path.is_file() and zipfile.is_zipfile(path) and path)  # weights
    for source in (Path(name) for name in inputs if isinstance(name, str | Path) and Path(name).exists()):
        if (target := path.parent if source.is_dir() else path).exists() and target.samefile(source):
            raise InputError(f"{path} would overwrite or join {source}; choose another --predictions_path")
    return path


@contextmanager
def writer(path: Path, header: Sequence[str] | None) -> Iterator[Callable[[Rows], None]]:
    """Yield a function that appends rows. None becomes an empty cell. Without a header the file is tab-separated."""
    tabs = header is None or ".tsv" in [suffix.lower() for suffix in path.suffixes]

    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value

    def write(rows: Rows) -> None:
        text = io.StringIO()
        table = csv.writer(text, delimiter="\t" if tabs else ",", lineterminator="\n")
        table.writerows(rows if tabs else (map(cell, row) for row in rows))
        encoded = text.getvalue().encode()
        file.write(gzip.compress(encoded, 3, mtime=0) if path.suffix.lower() == ".gz" else encoded)

    with files.atomic(path) as file:
        write([header] if header else [])
        yield write
    log.info(f"wrote {path}")
