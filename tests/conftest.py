import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.bench import Bench
from tests.launch import ROOT
from tests.trainers import TRAINERS


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would go through all that has been imported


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


@pytest.fixture(scope="session", params=TRAINERS, ids=lambda trainer: trainer.name)
def unbroken(request, tmp_path_factory):
    bench = Bench(request.param, tmp_path_factory.mktemp("unbroken"))
    bench.job = bench.train(missing=()).ends(0)
    return bench


@pytest.fixture
def bench(unbroken, tmp_path):
    return Bench(unbroken.trainer, tmp_path)


@pytest.fixture
def finished(bench, unbroken):
    shutil.copytree(unbroken.out, bench.out)
    return bench
