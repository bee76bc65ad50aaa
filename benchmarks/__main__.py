"""Run all speed benchmarks, or all quality benchmarks, each in a process of its own."""

import argparse
import subprocess
import sys

NAMES = ["autoencoder", "clicks", "textnas", "graph", "gp"]
ON_GENERATED_DATA = ["speed_autoencoder", "speed_clicks", "speed_gp"]

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("kind", choices=["speed", "quality"])
parser.add_argument("data", help="the folder of public data that docs/benchmarks.md describes")
args, flags = parser.parse_known_args()
for module in (
    f"{args.kind}_{name}" for name in NAMES + ["products", "python", "runs", "ranks"] * (args.kind == "speed")
):
    data = [] if module in ON_GENERATED_DATA else [args.data]
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *data, *flags], check=True)
