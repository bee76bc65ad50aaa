"""Every trainer on a GPU. The golden tests also run there."""

import copy
import importlib
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import train_autoencoder
import train_textnas
from common.kernels import ragged
from common.kernels.dropout import dropout
from common.kernels.edge_mlp import EdgeMLP
from common.kernels.linear import LargeLinear
from common.kernels.rows import RowAdagrad, RowAdam
from common.run import Run
from tests.bench import Bench
from tests.helpers import NEEDS_GPU, runner, write
from tests.trainers import AUTOENCODER, GP, MLP, STEPS, WAITS

pytestmark = NEEDS_GPU
TWO_DEVICES = "--gpu_ids 0,1" if torch.cuda.device_count() > 1 else "--gpu_ids 0,0"


@pytest.mark.parametrize("flags", ["", "--amp", TWO_DEVICES, f"--amp {TWO_DEVICES}"])
def test_a_run_moves_between_devices(bench, unbroken, flags):
    on_gpu, metric = f"--forcecpu false --forcecuda {flags}", bench.trainer.metric
    assert "device: cpu" not in bench.train(f"{on_gpu} --stop_after_steps 9").ends(75).out
    bench.train(f"{flags} --stop_after_steps 9").ends(75)
    bench.train(on_gpu).ends(0)
    assert bench.summary()["test"][metric] == pytest.approx(unbroken.summary()["test"][metric], rel=0.3)
    assert b"cuda:" not in (bench.out / "checkpoint.pt").read_bytes()  # a tensor is stored with its device
    for where in ("--forcecpu", "--forcecuda"):
        bench.command(f"{bench.trainer.apply} --output_dir out {where}").ends(0)


@pytest.mark.parametrize("trainer, flags", STEPS, ids=lambda value: getattr(value, "name", value))
def test_a_step_does_not_wait_for_the_gpu(trainer, flags, in_empty_folder, monkeypatch):
    """Torch counts a blocking copy as a wait too."""
    waits = []
    timed = Run.timed

    @contextmanager
    def counted(*arguments):
        with warnings.catch_warnings(record=True, action="always") as caught, timed(*arguments):
            torch.cuda.set_sync_debug_mode("warn")
            yield
            torch.cuda.set_sync_debug_mode("default")
        waits.append([f"{own.filename}:{own.lineno}" for own in caught if "called a synchronizing" in str(own.message)])

    monkeypatch.setattr(Run, "timed", counted)
    write("train.csv", trainer.rows(0))
    write("test.csv", trainer.rows(1))
    runner(importlib.import_module(trainer.name))(f"{trainer.data} {flags} --forcecuda --stop_after_steps 4", 75)
    assert [len(own) for own in waits[1:]] == [WAITS.get(trainer.name, 0)] * 3, waits


def test_hogwild_runs_beside_a_gpu_after_the_partner_is_fitted(tmp_path):
    Bench(MLP, tmp_path).train("--forcecpu false --numThreads 2 --stack").ends(0)


def test_a_table_is_fitted_on_the_cpu_unless_the_gpu_is_asked_for(tmp_path):
    bench = Bench(GP, tmp_path)
    answers = []
    for flags in ("", "--forcecuda"):
        assert ("device: cpu" in bench.command(f"{GP.apply} {flags}").ends(0).out) == (not flags)
        answers.append(np.loadtxt(tmp_path / "test.predictions.csv", delimiter=",", skiprows=1, usecols=(1, 2)))
    np.testing.assert_allclose(*answers, atol=0.01)


def test_the_gpu_recommends_what_the_cpu_does(tmp_path):
    bench = Bench(AUTOENCODER, tmp_path)
    bench.train().ends(0)
    on_cpu, on_gpu = (train_autoencoder.load(bench.out, where).recommend(["u1", "u2"]) for where in ("cpu", "cuda"))
    assert on_gpu["item"].tolist() == on_cpu["item"].tolist()
    np.testing.assert_allclose(on_gpu["prediction"], on_cpu["prediction"], atol=1e-4)


# ------------------------------------------------------------------------- every kernel's gradients, beside the CPU's


def assert_same_on_both(module, call, x):
    results = []
    for device in map(torch.device, ("cpu", "cuda")):
        own = copy.deepcopy(module).to(device, torch.float64)
        given = x.to(device, torch.float64).requires_grad_()
        y = call(own, given)
        direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
        results.append([y, *torch.autograd.grad(y, [given, *own.parameters()], direction)])
    torch.testing.assert_close(*results, check_device=False)


@pytest.mark.parametrize("operation", range(8))
@pytest.mark.parametrize("padding_in_norm", [False, True])
def test_a_layer_of_textnas(operation, padding_in_norm):
    """Convolutions of four widths, both poolings, the GRU and attention, each with batch norm."""
    keeping_all = [f"--{name}_keep_prob=1" for name in ("cnn", "lstm_out", "attention")]
    layer = train_textnas.Layer(operation, 8, train_textnas.parse_flags(keeping_all))
    lengths = torch.tensor([2, 6, 1, 3, 2, 5])
    x = torch.randn(int(lengths.sum()), 8)
    assert_same_on_both(layer, lambda own, x: own(x, [], ragged.Layout(lengths, 6, padding_in_norm, x.device)), x)


def test_the_linear_layers():
    assert_same_on_both(LargeLinear(400, 500), lambda own, x: own(x), torch.randn(600, 400))
    wide = train_autoencoder.Autoencoder(300, [20, 10], constrained=True)
    assert_same_on_both(wide, lambda own, x: own(x), torch.randn(6, 300))


def test_the_edge_mlp():
    weights = torch.rand(2, 6, 6) * (torch.rand(2, 6, 6) < 0.4)
    assert_same_on_both(EdgeMLP(d=4, hidden=5), lambda own, h: own(h, weights.to(h)), torch.randn(2, 6, 4))


def test_dropout():
    ones = torch.ones(999, 101, device="cuda", requires_grad=True)
    dropped = dropout(ones, 0.2)
    dropped.sum().backward()
    assert ones.grad.equal(dropped)
    assert float(ones.grad.mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("kind", [RowAdam, RowAdagrad])
def test_an_optimizer_of_rows(kind):
    start = torch.randn(50, 4)
    batches = torch.randint(40, (5, 3000))  # so that very many threads write each row
    tables = []
    for device in ("cpu", "cuda"):
        layer = nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True).to(device)
        optimizer = kind(layer.parameters(), 0.1)
        for ids in batches.to(device):
            optimizer.zero_grad()
            layer(ids).pow(3).mean().backward()
            optimizer.step()
        tables.append(layer.weight)
    torch.testing.assert_close(*tables, check_device=False, rtol=1e-4, atol=1e-4)
