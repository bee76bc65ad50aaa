"""Text files in any usual encoding, line end or compression, as blocks of whole UTF-8 lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from common import log
from common.errors import InputError

__all__ = ["MAX_LINE_BYTES", "TextFile", "parts"]

MAX_LINE_BYTES = 1 << 24
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip
NOT_TEXT = {
    b"PK\3\4": "a zip archive or a workbook", b"\xd0\xcf\x11\xe0": "a workbook", b"PAR1": "a Parquet file",
    b"BZh9": "a bzip2 archive", b"\xfd7zXZ": "an xz archive", b"\x28\xb5\x2f\xfd": "a zstd archive",
}  # fmt: skip


def parts(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or a folder's data files by name: those with one of the endings, or named `part-*`."""
    try:
        if path.is_file():
            return [path]
        if not path.is_dir():
            problem = "a pipe cannot be read; save it first" if path.exists() else "no such file"
            raise InputError(f"{path}: {problem}")
        entries = sorted(entry for entry in path.iterdir() if entry.is_file() and entry.name[0] not in "._")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    names = {entry: entry.name.lower().removesuffix(".gz") for entry in entries}
    names = {entry: name for entry, name in names.items() if not name.startswith(("readme", "license"))}
    chosen = [entry for entry, name in names.items() if name.startswith("part-") or name.endswith(tuple(suffixes))]
    if not chosen:
        raise InputError(f"{path} has no file ending in {' or '.join(suffixes)}; name the file itself")
    if others := [entry.name for entry in entries if entry not in chosen]:
        log.info(f"{path}: passed over {len(others)} other files ({', '.join(others[:3])})")
    return chosen


class TextFile:
    """Without a byte-order mark or a given `encoding`, the first text beyond ASCII decides: UTF-8 or Windows-1252."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.encoding = path, encoding
        self.position = 0  # bytes of the file on disk that have been read
        self._line = 1

    def blocks(self, size: int) -> Iterator[bytes]:
        """About `size` bytes at a time; every line ends in one line feed."""
        rest, self._line = b"", 1
        for piece in self._pieces(size):
            data = rest + piece if piece else rest + b"\n" * (rest[-1:] not in (b"", b"\r"))
            # A carriage return at the very end may be half of a Windows line end.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if piece else len(data)
            block, rest = data[:cut], data[cut:]
            if len(rest) > MAX_LINE_BYTES:
                raise InputError(f"{self.path}, line {self._line}: longer than the limit of {MAX_LINE_BYTES >> 20} MB")
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if block:
                yield self._as_utf8(block)
                self._line += block.count(b"\n")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without their ends. Shows progress."""
        progress, number = log.Progress(f"reading {self.path.name}", self.path.stat().st_size >> 20, "MB"), 1
        for block in self.blocks(1 << 20):
            progress.update(self.position / 2**20)
            yield from enumerate(lines := block.decode().split("\n")[:-1], number)
            number += len(lines)

    def _pieces(self, size: int) -> Iterator[bytes]:
        """The uncompressed bytes, in an encoding that agrees with ASCII. The last piece is empty."""
        try:
            with self.path.open("rb") as raw:
                stream: io.BufferedIOBase = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                piece = stream.read(max(size, 4))
                self._recognise(piece)
                wide = self.encoding not in (None, "utf-8", "cp1252")
                decoder = codecs.getincrementaldecoder(self.encoding or "utf-8")()
                while piece:
                    self.position = raw.tell()
                    if converted := decoder.decode(piece).encode() if wide else piece:
                        yield converted
                    piece = stream.read(size)
                decoder.decode(b"", final=True)
                yield b""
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
        marked = [name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)]
        unmarked = {b"\1\0\1\0": "utf-16-le", b"\0\1\0\1": "utf-16-be"}  # by where the zero bytes are
        self.encoding = self.encoding or (marked[0] if marked else unmarked.get(bytes(map(bool, start[:4]))))

    def _as_utf8(self, block: bytes) -> bytes:
        if b"\0" in block:
            raise self._error(block, block.index(b"\0"), "a zero byte, so this is not text or is damaged")
        if block.isascii():
            return block
        if self.encoding is None:
            self.encoding = "cp1252" if block.decode("utf-8", "ignore").isascii() else "utf-8"
        try:
            text = block.decode("cp1252" if self.encoding == "cp1252" else "utf-8")
        except UnicodeDecodeError as error:
            raise self._error(block, error.start, f"not {self.encoding} text; mend it, or set --encoding") from error
        return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").encode()  # joined files have several marks

    def _error(self, block: bytes, offset: int, problem: str) -> InputError:
        line = self._line + block.count(b"\n", 0, offset)
        return InputError(f"{self.path}, line {line}: {problem}")
