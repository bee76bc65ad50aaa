"""examples/train_minimal.py, copied beside nothing but the core of common/ and its tables."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch

from tests.bench import Bench
from tests.helpers import column, write
from tests.launch import ROOT, Job


@pytest.fixture
def script(tmp_path):
    shutil.copytree(ROOT / "common/tables", tmp_path / "common/tables")
    for path in ROOT.glob("common/*.py"):
        shutil.copy(path, tmp_path / "common")
    return tmp_path / shutil.copy(ROOT / "examples/train_minimal.py", tmp_path)


@pytest.fixture
def run(script, tmp_path):
    return lambda flags: Job(script, "--threads", "1", *flags.split(), cwd=tmp_path)


def test_it_learns_and_resumes_bit_for_bit(run, tmp_path):
    run("--output_dir whole --epochs 6").ends(0)
    summary = json.loads((tmp_path / "whole/summary.json").read_text())
    assert summary["valid"]["rmse"] < 0.25 * summary["baseline"]["rmse"]
    for steps in (1, 70, 100):  # the second stop is at the end of an epoch
        run(f"--output_dir broken --epochs 4 --stop_after_steps {steps}").ends(75)
    assert "resuming at step 171" in run("--output_dir broken --epochs 6").ends(0).out
    assert Bench.result_in(tmp_path / "broken") == Bench.result_in(tmp_path / "whole")


def test_a_signal_saves_and_stops(run, tmp_path):
    job = run("--output_dir out --epochs 100000")
    job.wait_until(lambda: "\nstep=" in job.out)
    job.send(signal.SIGTERM)
    job.ends(75)
    assert f"stopped by SIGTERM at step {torch.load(tmp_path / 'out/checkpoint.pt')['step']} of" in job.out


def test_it_predicts_a_table_in_its_units_with_columns_in_any_order(run, tmp_path):
    points = np.random.default_rng(0).uniform(0, 100, (500, 2)).round(1)
    write(tmp_path / "table.csv", ["a;b;y", *(f"{a};{b};{1000 + 3 * a - b:.1f}" for a, b in points)])
    write(tmp_path / "new.csv", ["b,a", "20,50", "80,10"])
    run("--train_data table.csv --output_dir out --width 16").ends(0)
    run("--predict new.csv --output_dir out").ends(0)
    assert column(path=tmp_path / "out/predictions.csv") == pytest.approx([1130, 950], abs=15)
    write(tmp_path / "gap.csv", ["a,b,y", "1,2,3", "4,5,"])
    assert "a target in the last column" in run("--train_data gap.csv").ends(2).err
