"""What a release stored goes on opening: its runs predict as they did, and resume with their own recipe."""

import json
import shutil

import pytest

from common.graphs.arrays import load_npz
from tests.helpers import column, table
from tests.launch import ROOT, Job

STORED_RUNS = sorted(ROOT.glob("tests/stored/*/train_*"))
STOPPED_RUNS = [stored for stored in STORED_RUNS if (stored / "resumed.csv").exists()]
FINISHED_RUNS = [stored for stored in STORED_RUNS if stored not in STOPPED_RUNS]


def each(runs):
    return pytest.mark.parametrize("stored", runs, ids=lambda path: f"{path.parent.name}-{path.name}")


@pytest.fixture
def run(stored, tmp_path):
    """Runs the `train` or `predict` command of a stored run, on a copy of it."""
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    commands = json.loads((stored / "commands.json").read_text())
    script = stored.name.partition("-")[0] + ".py"

    def run(command, flags="", status=0):
        return Job(script, *commands[command].split(), *flags.split(), cwd=tmp_path, missing=["matplotlib"]).ends(
            status
        )

    return run


def summary(folder):
    return json.loads((folder / "out/summary.json").read_text())


def assert_predicts(run, folder, expected):
    """The stored predictions may come from another CPU, so their last digits may differ."""
    run("predict", "--predictions_path now.csv")
    for now, then in zip(table(folder / "now.csv"), table(expected), strict=True):
        for name, cell in then.items():
            if name == "std" and not cell and expected.name == "resumed.csv":
                continue  # a run that ends today needs fewer validation labels for one
            assert now[name] == cell or float(now[name]) == pytest.approx(float(cell), rel=1e-3, abs=1e-4)


@each(STORED_RUNS)
def test_a_stored_run_predicts_as_it_did(stored, run, tmp_path):
    assert_predicts(run, tmp_path, stored / "predictions.csv")


@each(STOPPED_RUNS)
def test_a_stopped_run_ends_as_it_did_under_its_release(stored, run, tmp_path):
    assert f"resuming at step {summary(stored)['steps']} " in run("train").out
    rows = table(tmp_path / "out/metrics.csv")
    if "--hidden_norm" in (stored / "commands.json").read_text():
        # A bias before a batch norm has a gradient of mere rounding errors, which Adam magnifies. That shifts the
        # predictions through the running means, but not the training loss.
        expected = column("train_logloss", stored / "resumed.csv")
        assert column("train_logloss", tmp_path / "out/metrics.csv") == pytest.approx(expected, rel=1e-3)
    else:
        assert_predicts(run, tmp_path, stored / "resumed.csv")
    before = table(stored / "out/metrics.csv")
    assert all(then.items() <= now.items() for then, now in zip(before, rows, strict=False))
    places = [row["step"] for row in rows]
    assert len(set(places)) == len(places) > len(before)


@each(FINISHED_RUNS)
def test_a_finished_run_only_reports(stored, run, tmp_path):
    assert "this run has finished" in run("train").out
    assert summary(tmp_path) == summary(stored)


@each(STORED_RUNS)
def test_a_stored_run_gives_starting_weights(stored, run):
    job = run("train", "--output_dir new --init_from out/best.pt --stop_after_steps 1", status=75)
    assert "starting from the weights of out/best.pt" in job.out


def test_prepared_graphs_of_format_1():
    stored = load_npz(ROOT / "tests/stored/1/train_graph/train.npz")
    assert (len(stored), stored.header["targets"], stored.features.shape[1]) == (60, ["y"], 36)
