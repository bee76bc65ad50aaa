import os
from pathlib import Path

import pytest
import torch

from tests.launch import ROOT


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """The tests run side by side."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture
def real_data():
    folder = os.environ.get("FLAT_TRAINERS_DATA")
    if not folder:
        pytest.skip("needs real data: set FLAT_TRAINERS_DATA, as docs/benchmarks.md describes")
    return ROOT / Path(folder)


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.metrics.Metrics.plot", lambda *_: None)
