"""What a release offered goes on working, and what it stored goes on opening with the same numbers."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from common import graphs
from tests import surface
from tests.bench import Bench
from tests.helpers import table
from tests.launch import ROOT, Job

RELEASE = ROOT / "tests/released/404238c"
PROMISES = RELEASE.with_suffix(".txt").read_text().splitlines()
STORED_RUNS = sorted(ROOT.glob("tests/stored/1/train_*"))


def module_of(line):
    parts = line.split()[0].split(".")
    return ".".join(parts[:2]) if parts[0] == "common" else parts[0]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the release's scripts and its common/."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(f"{RELEASE}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("module", sorted(set(map(module_of, PROMISES))))
def test_every_flag_name_and_signature_is_still_offered(module):
    promised = {line for line in PROMISES if module_of(line) == module}
    assert sorted(promised - surface.lines_of(module)) == []


def test_a_released_script_trains_resumes_and_predicts_beside_todays_common(bench, released, tmp_path_factory):
    then = Bench(bench.trainer, tmp_path_factory.mktemp("then"))
    then.script = released / then.script
    then.flags = bench.flags = re.sub(" --patience 0| --keep best", "", bench.flags)  # which the release lacks
    then.train().ends(0)

    shutil.copytree(ROOT / "common", bench.folder / "common")
    shutil.copy(released / "prepare_graphs.py", bench.folder)
    bench.script = shutil.copy(released / bench.script, bench.folder)
    bench.train("--stop_after_steps 17").ends(75)
    assert "resuming at step 17" in bench.train().ends(0).out
    assert bench.result() == then.result()

    for side in (then, bench):
        side.command(f"{bench.trainer.apply} --output_dir out --predictions_path p.csv").ends(0)
    assert table(bench.folder / "p.csv") == table(then.folder / "p.csv")


def run_stored(stored, checkout, folder, command, *flags):
    """Run the `train` or `predict` command of a stored run on a copy of it in `folder`."""
    if not folder.exists():
        shutil.copytree(stored, folder)
    words = json.loads((stored / "commands.json").read_text())[command].split()
    return Job(checkout / f"{stored.name}.py", *words, *flags, cwd=folder).ends(0)


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_a_stored_run_predicts_as_it_did(stored, tmp_path):
    """The stored predictions come from another CPU, so their last digits may differ."""
    run_stored(stored, ROOT, tmp_path / "now", "predict", "--predictions_path", "p.csv")
    for now, then in zip(table(tmp_path / "now/p.csv"), table(stored / "predictions.csv"), strict=True):
        for name, cell in then.items():
            assert now[name] == cell or float(now[name]) == pytest.approx(float(cell), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_a_stored_run_ends_exactly_as_it_would_under_its_release(stored, released, tmp_path):
    outcomes = []
    for checkout, folder in ((released, tmp_path / "then"), (ROOT, tmp_path / "now")):
        assert "resuming at step 12" in run_stored(stored, checkout, folder, "train").out
        run_stored(stored, checkout, folder, "predict", "--predictions_path", "p.csv")
        outcomes.append((Bench.result_in(folder / "out"), table(folder / "p.csv")))
    assert outcomes[0] == outcomes[1]


def test_prepared_graphs_of_format_1():
    stored = graphs.load(Path(ROOT, "tests/stored/1/train_graph/train.npz"))
    assert (len(stored), stored.header["targets"], stored.features.shape[1]) == (60, ["y"], 36)
