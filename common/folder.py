"""A run's folder: who holds it, which files in it are the run's, and whether a command may continue that run."""

import fcntl
import hashlib
import itertools
import json
import os
import platform
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, cli, files, log, migration
from common.errors import FolderInUse, InputError

# In the order in which --restart moves them: once the checkpoints have gone, nothing can resume from a part.
RUN_FILES = [
    "checkpoint.previous.pt",
    "checkpoint.pt",
    "checkpoint.damaged.pt",
    "best.pt",
    "summary.json",
    "metrics.csv",
    "log.txt",
    "curves.png",
    "trace.json",
    "tensorboard",
    "predictions.csv",
    "config.json",
]
RESTART_PENDING = ".restart"  # until the old run has moved, even a requeued job must restart
WAYS_OUT = "Add --restart to start over (the old run moves to a subfolder), or choose another --output_dir"


def restarts(folder: Path, is_asked: bool) -> bool:
    """Whether to follow --restart. A job that SLURM has requeued after it did so must not start over again."""
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
    if is_asked and is_requeued and not (folder / RESTART_PENDING).exists():
        log.info("SLURM has requeued this job, so --restart is ignored")
        return False
    if is_asked:
        files.write_text(folder / RESTART_PENDING, "")
    return is_asked


@contextmanager
def lock(folder: Path, args: Namespace) -> Iterator[None]:
    """Hold the folder until the block ends or the process dies. The file is never removed or renamed."""
    for source in (args.train_data, args.valid_data, args.test_data):
        if source and Path(source).resolve() == folder.resolve():
            raise InputError(f"{source} holds the data; choose another --output_dir for the run's files")
    with files.writing(folder):
        _refuse_foreign_files(folder)
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise FolderInUse(f"{folder} is in use by another run. Wait for it, or choose another --output_dir") from None
    except OSError:
        log.warn(f"{folder} cannot be locked on this file system, so see to it that only one run uses it")
    try:
        yield
    finally:
        with file, suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked worker has the file too


def _refuse_foreign_files(folder: Path) -> None:
    present = {name for name in (".lock", *RUN_FILES) if (folder / name).exists()}
    is_ours = present & {".lock", "checkpoint.pt"} or "trainer" in read_json(folder / "config.json")
    at_risk = present - {"log.txt", "tensorboard", "predictions.csv"}
    if at_risk and not is_ours:
        raise InputError(f"{folder / min(at_risk)} is not a run's and would be lost; choose another --output_dir")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def last_checkpoint(folder: Path, trainer: str) -> dict[str, Any] | None:
    """The newest whole checkpoint, or None in a folder that has none."""
    newest = folder / "checkpoint.pt"
    previous = folder / "checkpoint.previous.pt"
    problem: InputError | None = None
    for path in filter(Path.exists, (newest, previous)):
        try:
            saved = checkpoint.load(path, trainer)
            if "optimizers" not in saved:
                raise checkpoint.Damaged(f"{path} holds weights only, and cannot be resumed")
        except checkpoint.Damaged as damage:
            problem = problem or damage
            continue
        except InputError as error:
            raise InputError(f"{error}. {WAYS_OUT}") from error
        if path == previous:
            log.warn(f"{problem or f'{newest} is missing'}; going back to {previous.name}")
            with files.writing(folder):
                if problem:
                    newest.replace(folder / "checkpoint.damaged.pt")
                previous.replace(newest)
        return saved
    if problem:
        raise InputError(f"{problem}, and there is no earlier one. {WAYS_OUT}")
    return None


def archive(folder: Path, own_files: Sequence[str]) -> None:
    """Move the old run aside. `own_files` are the patterns of what the script writes besides RUN_FILES."""
    if not any((folder / name).exists() for name in ("config.json", "checkpoint.pt")):
        return
    candidates = (folder / f"old-{number}" for number in itertools.count(1))
    target = next(path for path in candidates if not path.exists())
    with files.writing(target):
        target.mkdir()
        for pattern in (*RUN_FILES, *own_files):
            for path in list(folder.glob(pattern)):
                path.replace(target / path.name)
    log.info(f"moved the old run to {target}")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}


def fingerprint(*parts: np.ndarray | Sequence[str] | bytes) -> str:
    """A digest of data as it was understood, so that a moved or re-saved file still counts as the same."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hashed.update(np.ascontiguousarray(part).data)
        elif isinstance(part, bytes):
            hashed.update(part)
        else:
            hashed.update("\0".join(part).encode())
        hashed.update(b"\1")
    return hashed.hexdigest()[:16]


def code_of(script: str) -> str:
    """The release, and a fingerprint of the script and of common/. An editor's backups cannot be imported, or count."""
    common = Path(__file__).parent
    modules = [path.relative_to(common) for path in sorted(common.rglob("*.py"))]
    sources = [common / path for path in modules if all(map(str.isidentifier, path.with_suffix("").parts))]
    return f"{migration.RELEASE} {fingerprint(*map(Path.read_bytes, [Path(script), *sources]))}"


def is_edit(code: str, earlier_code: str) -> bool:
    """Other code under the same release is an edit, and under another an upgrade."""
    return code != earlier_code and earlier_code.startswith(f"{migration.RELEASE} ")


def check_code(folder: Path, code: str, earlier_code: str, allow_edits: bool) -> None:
    if code == earlier_code:
        return
    change = f"THE CODE HAS CHANGED since the run in {folder} began, so its results are not this code's"
    if is_edit(code, earlier_code) and not allow_edits:
        raise InputError(f"{change}. {WAYS_OUT}. To go on with it all the same, add --allow_edits")
    log.warn(f"{change}. See --restart")


def refuse_changes(
    folder: Path, saved: Mapping[str, Any], args: Namespace, data: Mapping[str, str], may_change: Sequence[str]
) -> None:
    """A setting that the saved run does not know has been added to the script since, and is let through."""
    changes = []
    for name in {**saved["data"], **data}:
        if saved["data"].get(name) != data.get(name):
            changes.append(f"the {name} data")
    for name, affects in args.affects.items():
        value = getattr(args, name)
        before = saved["settings"].get(name, value)
        if before != value and affects in ("training", "model") and name not in may_change:
            changes.append(f"--{name} (was {cli.as_typed(before)}, now {cli.as_typed(value)})")
    if changes:
        raise InputError(
            f"{saved.get('path', folder)} holds a run that differs in {', '.join(changes)}. Undo that to continue it. "
            f"{WAYS_OUT}; with either, --init_from {saved.get('path', folder / 'best.pt')} starts from its weights"
        )
