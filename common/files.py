"""Writing files so that a crash or a full disk leaves the old content or the new."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from common import ranks
from common.errors import WriteError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's refusal to write as a WriteError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides the OSError
        if not isinstance(cause, OSError):
            raise
        raise WriteError(f"could not write {path}: {cause.strerror or cause}. Mend that and run again") from error


@contextmanager
def atomic(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once it is whole and on disk. Rank 0 alone writes."""
    if ranks.rank():
        yield io.BytesIO()  # not /dev/null, in which a zip archive loses its place
        return
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout, which must not be replaced
        with writing(path), path.open("wb") as file:
            yield file
        return
    if os.path.islink(path):
        path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
