"""examples/train_minimal.py, copied beside nothing but the core of common/."""

import json
import shutil
import signal

import pytest
import torch

from tests.bench import Bench
from tests.launch import ROOT, Job


@pytest.fixture
def run(tmp_path):
    (tmp_path / "common").mkdir()
    for path in ROOT.glob("common/*.py"):
        shutil.copy(path, tmp_path / "common")
    script = shutil.copy(ROOT / "examples/train_minimal.py", tmp_path)
    return lambda flags: Job(script, "--threads", "1", *flags.split(), cwd=tmp_path)


def test_it_learns_and_resumes_bit_for_bit(run, tmp_path):
    run("--output_dir whole --epochs 6").ends(0)
    summary = json.loads((tmp_path / "whole/summary.json").read_text())
    assert summary["valid"]["rmse"] < 0.25 * summary["baseline"]["rmse"]
    for steps in (1, 62, 100):  # the second stop is at the end of an epoch
        run(f"--output_dir broken --epochs 4 --stop_after_steps {steps}").ends(75)
    assert "resuming at step 163" in run("--output_dir broken --epochs 6").ends(0).out
    assert Bench.result_in(tmp_path / "broken") == Bench.result_in(tmp_path / "whole")


def test_a_signal_saves_and_stops(run, tmp_path):
    job = run("--output_dir out --epochs 100000")
    job.wait_until(lambda: "\nstep=" in job.out)
    job.send(signal.SIGTERM)
    job.ends(75)
    assert f"stopped by SIGTERM at step {torch.load(tmp_path / 'out/checkpoint.pt')['step']} of" in job.out


def test_it_refuses_files(run):
    assert "reads no files" in run("--train_data mine.csv").ends(2).err
