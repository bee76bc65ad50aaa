"""Two ranks of one thread against one process of one thread, with each trainer's tuned preset and global batch."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import splits

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Other flags go to the trainers.")
    parser.add_argument("data", type=Path, help="the folder of public data")
    args, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        for part in "abc":
            Path(name, part).mkdir()
        clicks = f"--train_data={splits.write_criteo(args.data, Path(name, 'a'))[0]}"
        molecules = splits.write_molecules(args.data / "qm8/qm8.csv", Path(name, "b"))["valid"]
        commands = {
            "train_autoencoder": [f"--train_data={splits.write_movielens(args.data, Path(name, 'c'))[0]}"],
            "train_ads_mlp": [clicks],
            "train_autofis": [clicks],
            "train_autofis --width=700 --depth=5 --train_batch_size=2000": [clicks],
            "train_textnas": [f"--train_data={splits.sst_trees(args.data)['train']}"],
            "train_graph": [f"--train_data={molecules}", "--target=all", "--hidden_dim=128", "--batch_size=64"],
            "train_gp": ["--preset=tuned", "--subsample_size=4"],
        }
        for command, flags in commands.items():
            script, *sizes = command.split()
            folder = Path(name, script)
            times = []
            flags = [
                *flags,
                *sizes,
                f"--output_dir={folder}",
                "--threads=1",
                "--stop_after_steps=40",
                "--restart",
                *others,
            ]
            for launcher in ([], TORCHRUN):
                subprocess.run([sys.executable, *launcher, f"{script}.py", *flags], capture_output=True)
                times.append(json.loads((folder / "summary.json").read_text())["seconds_per_step"] * 1e3)
                assert ("on 2 ranks" in (folder / "log.txt").read_text()) == bool(launcher)
            size = sum(tensor.nbytes for tensor in torch.load(folder / "best.pt")["model"].values()) / 1e6
            one, two = times
            print(f"{command}, {size:.1f} MB: {one:.1f} ms, on two {two:.1f} ms, {one / two:.2f} times", flush=True)


if __name__ == "__main__":
    main()
