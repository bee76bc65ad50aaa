"""For a machine with a GPU: the parity and resume tests there, and each step's time beside the plain baseline's."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

TESTS = [
    "tests/test_gpu.py",
    "tests/test_autoencoder_golden.py",
    "tests/test_autofis.py",
    "tests/test_textnas_golden.py",
    "tests/test_graph_golden.py",
    "tests/test_gp_golden.py",
]
GROUPS = ["C", "C", "O", "N", "C(C)", "C(=O)", "C=C", "C1CC1"]


def random_tree(random: np.random.Generator, words: int) -> str:
    if words == 1:
        return f"({random.integers(5)} w{random.zipf(1.2) % 18_000})"
    left = int(random.integers(1, words))
    return f"({random.integers(5)} {random_tree(random, left)} {random_tree(random, words - left)})"


def write_lookalikes(folder: Path) -> Path:
    """Generated files in the places of SST and QM8, with texts and molecules of about their sizes."""
    random = np.random.default_rng(0)
    trees = [random_tree(random, words) for words in random.integers(2, 38, 2000)]
    molecules = [f"{''.join(random.choice(GROUPS, 6))},{random.normal():.3f}" for _ in range(20_000)]
    for name, lines in (("sst/trees/train.txt", trees), ("qm8/qm8.csv", ["smiles,y", *molecules])):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("\n".join(lines) + "\n")
    return folder


def step_benchmarks(data: Path) -> list[list[str]]:
    return [
        ["benchmarks.speed_autoencoder", "--only=steps"],
        ["benchmarks.speed_clicks", "--only=mlp"],
        ["benchmarks.speed_clicks", "--only=autofis"],
        ["benchmarks.speed_textnas", str(data)],
        ["benchmarks.speed_graph", str(data)],
        ["benchmarks.speed_gp"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="The folder of public data. Without it, some is generated.")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was tested. Check the driver and torch's build")
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        commands = [["pytest", "--quiet", "--numprocesses=4", *TESTS]]
        commands += [[*words, "--forcecuda"] for words in step_benchmarks(args.data or write_lookalikes(Path(folder)))]
        failed = [words[0] for words in commands if subprocess.run([sys.executable, "-m", *words]).returncode]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
