"""The expected ways for a command to end early. Each prints one message and has its own exit status."""

import importlib
from types import ModuleType


class Failure(Exception):
    status = 1


class Done(Failure):
    """Ends the ranks other than 0, which alone goes on to predict."""

    status = 0


class InputError(Failure):
    status = 2


class Diverged(Failure):
    status = 3


class FolderInUse(Failure):
    status = 4


class WriteError(Failure):
    status = 5


class Stopped(Failure):
    status = 75  # EX_TEMPFAIL; status 0 would release jobs that wait for this one to succeed


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs a package that is missing: pip install {package or module}") from error
