"""A trainer's small run, as a process."""

import csv
import json
import shlex

import torch

from tests.launch import Job


class Bench:
    """A working directory with one trainer's data, and its run in `out`."""

    def __init__(self, trainer, folder):
        self.trainer, self.folder, self.out, self.script = trainer, folder, folder / "out", f"{trainer.name}.py"
        for seed, name in enumerate(["train.csv", "test.csv"]):
            (folder / name).write_text("\n".join(trainer.rows(seed)) + "\n")
        self.flags = f"{trainer.data} --output_dir out --threads 1 --forcecpu {trainer.small}"

    def command(self, flags="", **options):
        return Job(self.script, *shlex.split(flags), cwd=self.folder, **options)

    def train(self, flags="", missing=("matplotlib",), **options):
        """The plot would take a third of the time, so it is left to the tests that ask for it."""
        return self.command(f"{self.flags} {flags}", missing=missing, **options)

    def endless(self, flags=""):
        job = self.train(f"{self.trainer.epochs} 100000 {flags}")
        job.wait_until(lambda: "\nstep=" in job.out)
        return job

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def load(self, name):
        return torch.load(self.out / name, weights_only=True)

    def files(self):
        return {
            path.name: path.read_bytes() for path in self.out.iterdir() if path.is_file() and path.name != "log.txt"
        }

    def result(self):
        return self.result_in(self.out)

    @staticmethod
    def result_in(folder):
        """All of a run that must not depend on interruptions: weights, metrics and summary, without the timings."""
        weights = []
        for name in ("checkpoint.pt", "best.pt"):
            model = torch.load(folder / name, weights_only=True)["model"]
            weights.append({key: tensor.tolist() for key, tensor in model.items()})
        lines = (folder / "metrics.csv").read_text().splitlines()
        rows = [row | {"seconds": None} for row in csv.DictReader(lines)]
        summary = json.loads((folder / "summary.json").read_text())
        return weights, rows, summary | {"seconds_per_step": None, "examples_per_second": None}
