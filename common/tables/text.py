"""Text files in any usual encoding, line end or compression, as blocks of whole UTF-8 lines."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import log
from common.errors import InputError

MAX_LINE_BYTES = 1 << 24
START_SIZE = 1 << 16
MAX_BLANK_LINES = 2_000_000  # in a row. A spreadsheet may end in a million, and a small gzip file in billions
BLANK = " \t\n,;|"  # what a row of empty cells consists of
WIDE_ENCODINGS = {  # by a pattern for the file's first bytes
    codecs.BOM_UTF32_LE + b"|" + codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE + b"|" + codecs.BOM_UTF16_BE: "utf-16",
    b"[^\0]\0[^\0]\0": "utf-16-le",
    b"\0[^\0]\0[^\0]": "utf-16-be",
}
NOT_TEXT = {
    b"PK\3\4": "a zip archive, or a workbook that is not named .xlsx",
    b"\xd0\xcf\x11\xe0": "an old or locked workbook",
    b"PAR1": "a Parquet file",
    b"BZh9": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}
TYPED_SUFFIXES = [(".parquet", ".pq"), (".jsonl", ".ndjson"), (".xlsx",)]
GZIP_START = b"\x1f\x8b"


def parts(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or a folder's data files by name: those with one of the endings, or named `part-*`.

    Failing those, they are its typed files, or the Parquet files in its partitions, such as day=3.
    """
    try:
        if path.is_file():
            return [path]
        if not path.is_dir():
            problem = "a pipe cannot be read; save it first" if path.exists() else "no such file"
            raise InputError(f"{path}: {problem}")
        entries = sorted(entry for entry in path.iterdir() if entry.is_file() and entry.name[0] not in "._")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    chosen = [entry for entry in entries if _is_data(entry, suffixes)]
    for others_suffixes in TYPED_SUFFIXES:
        chosen = chosen or [entry for entry in entries if _is_data(entry, others_suffixes)]
    chosen = chosen or sorted(entry for entry in path.glob("*=*/**/*.parquet") if entry.name[0] not in "._")
    if not chosen:
        raise InputError(f"{path} has no file ending in {' or '.join(suffixes)}; name the file itself")
    others = [entry.name for entry in sorted(set(entries) - set(chosen))]
    if others:
        log.info(f"{path}: passed over {len(others)} other files ({', '.join(others[:3])})")
    return chosen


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
    return name.startswith("part-") or name.endswith(tuple(suffixes))


def _is_mostly_utf8(block: str) -> bool:
    """Two letters of Windows-1252 can be valid UTF-8 by chance, so the majority decides."""
    decoded = block.encode(errors="ignore").decode()
    invalid = len(block) - len(decoded)
    valid = len(decoded) - len(decoded.encode("ascii", errors="ignore"))
    return valid >= invalid


class TextFile:
    """Without a byte-order mark or a given `encoding`, the first text beyond ASCII decides: UTF-8 or Windows-1252."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.encoding = encoding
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
        """The file on disk and its text. Bytes that do not decode are escaped, so that their line can be named."""
        try:
            with self.path.open("rb") as raw:
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(GZIP_START) else raw
                self._recognise(stream.peek(8))
                self._opened_as = self.encoding or "utf-8"
                with io.TextIOWrapper(stream, self._opened_as, errors="surrogateescape") as text:
                    yield raw, text
        except UnicodeError as error:
            raise InputError(f"{self.path}, from line {self._line}: not {self.encoding}; set --encoding") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.path}: the gzip data is cut short or damaged; copy the file again") from error
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error

    def _recognise(self, start: bytes) -> None:
        for magic, kind in NOT_TEXT.items():
            if start.startswith(magic):
                raise InputError(f"{self.path} is {kind}; unpack it or save it as CSV (gzip is read as it is)")
        for pattern, encoding in WIDE_ENCODINGS.items():
            if self.encoding is None and re.match(pattern, start):
                self.encoding = encoding

    def _as_utf8(self, block: str) -> bytes:
        if "\0" in block:
            raise self._error(block, block.index("\0"), "a zero byte, so this is not text or is damaged")
        if block.isascii():
            return block.encode()
        if self.encoding is None:
            self.encoding = "utf-8" if _is_mostly_utf8(block) else "cp1252"
        if self.encoding != self._opened_as:
            block = block.encode(errors="surrogateescape").decode(self.encoding, errors="surrogateescape")
        block = block.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # joined files have several byte-order marks
        try:
            return block.encode()
        except UnicodeEncodeError as error:
            raise self._error(block, error.start, f"not {self.encoding} text; mend it, or set --encoding") from error

    def _error(self, block: str, offset: int, problem: str) -> InputError:
        line = self._line + block.count("\n", 0, offset)
        return InputError(f"{self.path}, line {line}: {problem}")
