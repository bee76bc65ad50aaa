"""What the trainers share, as plain functions that a script calls.

The files in this folder are the core, which every trainer needs. Each subfolder is for one kind of data, except for
`tables` (files to columns), `kernels` (quicker forms of torch operations) and `upstream` (the originals' files).
"""

from pathlib import Path

__all__: list[str] = []

# Modules that have moved since a release are still found under their old names.
__path__.append(str(Path(__file__).with_name("_moved")))
