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
RUN_RECORDS = ["config.json", "summary.json", "metrics.csv", "log.txt", "model.onnx"]
Rows = Iterable[Sequence[object]]


def output_path(args: Namespace, name: str = "predictions.csv") -> Path:
    """--predictions_path, else beside the model. Nothing that the command reads, or a run needs, may be lost to it."""
    model = Path(args.checkpoint or args.output_dir)
    folder = model.parent if model.is_file() else model
    default_folder = Path(args.output_dir) if "output_dir" in args.typed else folder
    path = Path(args.predictions_path or default_folder / name)
    if path.is_dir():
        raise InputError(f"--predictions_path {path} is a folder; name a file")
    protected = [args.predict, args.train_data, args.valid_data, args.test_data]
    protected += [folder / name for name in RUN_RECORDS]
    if model.is_file():
        protected.append(model)
    if path.is_file() and zipfile.is_zipfile(path):  # any other file of weights
        protected.append(path)
    for source in protected:
        if isinstance(source, str | Path) and _would_overwrite(path, Path(source)):
            raise InputError(f"{path} would overwrite or join {source}; choose another --predictions_path")
    return path


def _would_overwrite(path: Path, source: Path) -> bool:
    """A new file in a folder of parts would be read as one of them."""
    target = path.parent if source.is_dir() else path
    return source.exists() and target.exists() and target.samefile(source)


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _verbatim(cell: object) -> str:
    """Only a cell that would break its row is quoted."""
    text = "" if cell is None else str(cell)
    return '"' + text.replace('"', '""') + '"' if re.search("[\t\r\n]", text) else text


@contextmanager
def writer(path: Path, header: Sequence[str] | None) -> Iterator[Callable[[Rows], None]]:
    """Yield a function that appends rows. None becomes an empty cell. Without a header the file is tab-separated."""
    tabs = header is None or ".tsv" in map(str.lower, path.suffixes)

    def write(rows: Rows) -> None:
        text = io.StringIO()
        if tabs:
            text.writelines("\t".join(map(_verbatim, row)) + "\n" for row in rows)
        else:
            csv.writer(text, lineterminator="\n").writerows(map(_defused, row) for row in rows)
        content = text.getvalue().encode()
        if path.suffix.lower() == ".gz":
            content = gzip.compress(content, 3, mtime=0)
        file.write(content)

    with files.atomic(path) as file:
        write([header] if header else [])
        yield write
    log.info(f"wrote {path}")
