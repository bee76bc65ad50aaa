"""Text files with any line end, plain or gzipped, as blocks of whole UTF-8 lines."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from common import log
from common.errors import InputError, require

MAX_LINE_BYTES = 1 << 24
START_SIZE = 1 << 16
MAX_BLANK_LINES = 2_000_000  # in a row. A spreadsheet may end in a million, and a small gzip file in billions
BLANK = " \t\n,;|"  # what a row of empty cells consists of
NOT_TEXT = {
    b"PK\3\4": "a zip archive, or a workbook that is not named .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or locked workbook",
    b"PAR1": "a Parquet file",
    b"BZh9": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}
VERSIONED_TABLES = {"a Delta": "_delta_log", "a Hudi": ".hoodie", "an Iceberg": "metadata/snap-*.avro"}
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
UNNAMED_PART = re.compile(r"part-.*|\d+_\d+(_copy_\d+)?")  # as Spark and Hive name them
SET_ENCODING = (
    "Set --encoding to the file's own, such as utf-8, cp1252 (Western Europe), cp1251 (Russian), gbk (Chinese), "
    "shift_jis (Japanese) or cp949 (Korean)"
)
GZIP_START = b"\x1f\x8b"


def parts(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or a folder's data files by name.

    Those are its files with one of the endings, or its Parquet files if they are the larger or stand in partitions
    such as day=3. Failing both, they are its JSON Lines or its workbooks.
    """
    try:
        if path.is_file():
            return [path]
        if not path.is_dir():
            problem = "a pipe cannot be read; save it first" if path.exists() else "no such file"
            raise InputError(f"{path}: {problem}")
        for kind, record in VERSIONED_TABLES.items():
            if any(any(folder.glob(record)) for folder in (path, *path.absolute().parents)):
                raise InputError(f"{path} is in {kind} table, whose old versions would be read too. Export it first")
        entries = sorted(entry for entry in path.iterdir() if entry.is_file() and entry.name[0] not in "._")
        is_partitioned = any(entry.is_file() and is_parquet(entry) for entry in path.glob("*=*/**/*"))
        entries = _dataset_files(path) if is_partitioned else entries
        parquet = [entry for entry in entries if entry.suffix == ".parquet" or is_parquet(entry)]
        texts = [] if is_partitioned else [entry for entry in entries if _is_data(entry, suffixes)]
        chosen = max(texts, parquet, key=lambda files: sum(file.stat().st_size for file in files))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    for others_suffixes in ((".jsonl", ".ndjson"), WORKBOOK_SUFFIXES):
        chosen = chosen or [entry for entry in entries if _is_data(entry, others_suffixes)]
    if not chosen:
        raise InputError(f"{path} has no file ending in {' or '.join(suffixes)}; name the file itself")
    others = [entry.name for entry in sorted(set(entries) - set(chosen))]
    if others:
        log.info(f"{path}: passed over {len(others)} other files ({', '.join(others[:3])})")
    return chosen


def _dataset_files(folder: Path) -> list[Path]:
    """Arrow leaves out what writers keep beside the data, such as _temporary. Folders of other things go here."""
    no_columns = require("pyarrow", "reading partitions").schema([])  # or it would open the first file, whatever it is
    dataset = require("pyarrow.dataset", "reading partitions", "pyarrow").dataset(folder, no_columns)
    files = [folder / os.path.relpath(name, folder) for name in sorted(dataset.files)]
    return [file for file in files if file.parent == folder or "=" in file.relative_to(folder).parts[0]]


def partitions(files: list[Path], root: Path) -> dict[Path, dict[str, str]]:
    """For each file, the values that folders such as day=3 between `root` and it give. One that it lacks is empty."""
    found = {}
    for file in files:
        pairs = [folder.split("=", 1) for folder in file.relative_to(root).parts[:-1] if "=" in folder]
        found[file] = {name: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}
    empty = {name: "" for values in found.values() for name in values}
    return {file: empty | values for file, values in found.items()}


def stamps(sources: Iterable[str]) -> list[tuple[str, int, int, int]]:
    """What tells a cache whether these files, or those in these folders, are still the same."""
    found = {}
    for source in map(Path, sources):
        for path in sorted([*source.glob("*"), *source.glob("*=*/**/*")]) or [source]:
            if os.path.isfile(path) and not path.name.startswith("."):
                found[str(path.resolve())] = path.stat()
    return [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in found.items()]


def _is_data(path: Path, suffixes: Collection[str]) -> bool:
    name = path.name.lower().removesuffix(".gz")
    if name.startswith(("readme", "license", "~$")):
        return False
    return name.endswith(tuple(suffixes)) or bool(UNNAMED_PART.fullmatch(name))


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


class TextFile:
    """Text is Unicode, unless `encoding` names a code page and the file has no byte-order mark.

    `errors` is as for `open`. By default, bytes that do not decode are escaped, so that their line can be named.
    """

    def __init__(self, path: Path, encoding: str | None = None, errors: str = "surrogateescape") -> None:
        self.path = path
        self.encoding = encoding
        self.errors = errors
        self.position = 0  # bytes of the file on disk that have been read
        self._line = 1  # the number of the next block's first line

    def blocks(self, size: int) -> Iterator[bytes]:
        """About `size` characters at a time. Every line ends in one line feed."""
        self._line = 1
        last_filled = 0  # the number of the latest line that is not blank
        with self._open() as (raw, text):
            while block := text.read(size):
                rest = "" if block.endswith("\n") else text.readline(MAX_LINE_BYTES)
                block += rest
                if not block.endswith("\n"):
                    block += "\n"
                last_line = block.rfind("\n", 0, -1) + 1
                if len(block) - last_line > MAX_LINE_BYTES:
                    raise self._error(block, last_line, f"longer than the limit of {MAX_LINE_BYTES >> 20} MB")
                next_line = self._line + block.count("\n")
                filled = len(block.rstrip(BLANK))
                if filled:
                    last_filled = next_line - block.count("\n", filled)
                if next_line - 1 - last_filled > MAX_BLANK_LINES:
                    problem = f"more than the limit of {MAX_BLANK_LINES:,} blank lines start here; remove them"
                    raise InputError(f"{self.path}, line {last_filled + 1}: {problem}")
                self.position = raw.tell()
                yield self._as_utf8(block)
                self._line = next_line

    def start(self) -> bytes:
        """The first lines, by which a format is recognised."""
        return next(self.blocks(START_SIZE), b"")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without their ends. Shows progress."""
        progress = log.Progress(f"reading {self.path.name}", self.path.stat().st_size >> 20, "MB")
        for block in self.blocks(1 << 20):
            progress.update(self.position / 2**20)
            yield from enumerate(block.decode().split("\n")[:-1], self._line)

    @contextmanager
    def _open(self) -> Iterator[tuple[io.BufferedReader, io.TextIOWrapper]]:
        """The file on disk, and its text."""
        try:
            with self.path.open("rb") as raw:
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(GZIP_START) else raw
                start = stream.peek(8)
                for magic, kind in NOT_TEXT.items():
                    if start.startswith(magic):
                        raise InputError(f"{self.path} is {kind}; unpack it or save it as CSV (gzip is read as it is)")
                unicode = json.detect_encoding(start)  # which of UTF-8, UTF-16 and UTF-32
                self.encoding = self.encoding if self.encoding and unicode == "utf-8" else unicode
                with io.TextIOWrapper(stream, self.encoding, self.errors) as text:
                    yield raw, text
        except (UnicodeError, LookupError) as error:
            raise InputError(f"{self.path}, from line {self._line}: not {self.encoding}. {SET_ENCODING}") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.path}: the gzip data is cut short or damaged; copy the file again") from error
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error

    def _as_utf8(self, block: str) -> bytes:
        if "\0" in block:
            raise self._error(block, block.index("\0"), "a zero byte, so this is not text or is damaged")
        block = block.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # joined files have several byte-order marks
        try:
            return block.encode()
        except UnicodeEncodeError as error:
            raise self._error(block, error.start, f"not {self.encoding} text. {SET_ENCODING}") from error

    def _error(self, block: str, offset: int, problem: str) -> InputError:
        line = self._line + block.count("\n", 0, offset)
        return InputError(f"{self.path}, line {line}: {problem}")
