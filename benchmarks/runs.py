"""Training as a user would, for the quality benchmarks."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.timing import seconds
from common import log


def ours(main: Callable[[list[str]], int], folder: Path, flags: str, **data: Path) -> Path:
    """Print the test scores of a run on the given `train`, `valid` and `test` data. Returns the run's folder."""
    output = Path(mkdtemp(dir=folder))
    argv = [f"--{part}_data={path}" for part, path in data.items()] + [f"--output_dir={output}", "--silent"]
    taken = seconds(lambda: main(argv + flags.split()))
    summary = json.loads((output / "summary.json").read_text())
    test, baseline = (log.fields(summary[part]) for part in ("test", "baseline"))
    print(f"{main.__module__} {flags}: {test}, {taken:.0f} s; baseline {baseline}", flush=True)
    return output
