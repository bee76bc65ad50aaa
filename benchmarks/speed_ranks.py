"""Two ranks of one thread against one process of one thread, with each published network and global batch."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed_products import published_commands

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to the trainers.")
    parser.add_argument("data", type=Path, help="the folder of public data")
    args, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        for command in published_commands(args.data, Path(name)):
            script, *flags = command.split()
            folder = Path(name, script)
            flags += [f"--output_dir={folder}", "--threads=1", "--restart", *others]
            times = []
            for launcher in ([], TORCHRUN):
                subprocess.run([sys.executable, *launcher, f"{script}.py", *flags], capture_output=True)
                times.append(json.loads((folder / "summary.json").read_text())["seconds_per_step"] * 1e3)
                assert ("on 2 ranks" in (folder / "log.txt").read_text()) == bool(launcher)
            size = sum(tensor.nbytes for tensor in torch.load(folder / "best.pt")["model"].values()) / 1e6
            one, two = times
            print(f"{script}, {size:.1f} MB: {one:.1f} ms, on two {two:.1f} ms, {one / two:.2f} times", flush=True)


if __name__ == "__main__":
    main()
