"""What a release has stored goes on opening. tests/stored/README.md says how these runs were made."""

import json
import shutil
from pathlib import Path

import pytest

from common import graphs
from tests.helpers import table
from tests.launch import ROOT, Job

pytestmark = pytest.mark.usefixtures("in_empty_folder")
RUNS = sorted(ROOT.glob("tests/stored/*/train_*"))


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_predicts_as_it_did_and_resumes(stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    commands, script = json.loads(Path("commands.json").read_text()), f"{stored.name}.py"
    Job(script, *commands["predict"].split(), "--predictions_path", "now.csv", cwd=Path.cwd()).ends(0)
    for now, then in zip(table("now.csv"), table("predictions.csv"), strict=True):
        for name, cell in then.items():
            assert now[name] == cell or float(now[name]) == pytest.approx(float(cell), rel=1e-3, abs=1e-4)
    assert "resuming at step 12" in Job(script, *commands["train"].split(), cwd=Path.cwd()).ends(0).out


def test_prepared_graphs_of_format_1():
    stored = graphs.load(ROOT / "tests/stored/1/train_graph/train.npz")
    assert (len(stored), stored.header["targets"], stored.features.shape[1]) == (60, ["y"], 36)
