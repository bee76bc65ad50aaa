"""The kernels of the rating and click trainers, each against the plain operation that it replaces."""

import copy
import importlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import train_graph
from common.hardware import cpu_info
from common.kernels import linear
from common.kernels.compressed import Compressed
from common.kernels.dropout import dropout
from common.kernels.indices import ranges
from common.kernels.linear import LargeLinear
from common.kernels.rows import RowAdagrad, RowAdam
from common.kernels.wide_linear import backward_into_kept, wide_linear, wide_optimizer
from tests.helpers import runner, table, write
from tests.trainers import TRAINERS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_values_and_gradients(ours, plain, inputs):
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    direction = torch.randn_like(plain)
    found = torch.autograd.grad(ours, inputs, direction)
    expected = torch.autograd.grad(plain, inputs, direction)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def thinned(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.2)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", ["sparse input", "chosen outputs", "wide output"])
def test_wide_linear(form, transposed):
    weight = nn.Parameter(torch.randn(7, 5000) if transposed else torch.randn(5000, 7))
    wide_optimizer(torch.optim.SGD, [weight])  # outside backward_into_kept, gradients are returned as usual
    x = thinned(6, 7).requires_grad_(form != "sparse input")
    plain = x @ (weight if transposed else weight.T)
    if form == "sparse input":
        assert_same_values_and_gradients(wide_linear(x.to_sparse_csr(), weight, transposed), plain, [weight])
    elif form == "chosen outputs":
        at = thinned(6, 5000)
        ours = wide_linear(x, weight, transposed, at.to_sparse_csr()).as_subclass(torch.Tensor)
        assert_same_values_and_gradients(ours, plain[at != 0], [x, weight])
    else:
        assert_same_values_and_gradients(wide_linear(x, weight, transposed), plain, [x, weight])
    assert weight.grad is None


@pytest.mark.parametrize("with_hook", [False, True])
def test_kept_gradients_are_cleared_added_to_and_hooked_like_any_others(with_hook):
    ours = nn.Parameter(torch.randn(4, 9))
    plain = copy.deepcopy(ours)
    wide_optimizer(torch.optim.SGD, [ours])
    if with_hook:
        ours.register_hook(torch.sign)
        plain.register_hook(torch.sign)
    for clear in (True, False, True):
        x = torch.randn(3, 9)
        if clear:
            ours.grad = plain.grad = None
        tied = wide_linear(wide_linear(x, ours), ours, transposed=True)
        backward_into_kept(tied.square().sum() + ours.abs().sum())
        ((x @ plain.T @ plain).square().sum() + plain.abs().sum()).backward()
        torch.testing.assert_close(ours.grad, plain.grad, rtol=1e-4, atol=1e-4)
    ours.grad = None
    backward_into_kept(wide_linear(x, ours).sum())
    assert with_hook or ours.grad.data_ptr() == ours.kept_gradient.data_ptr()


def test_an_optimizer_in_memory_order_moves_a_transposed_matrix_as_usual():
    ours = nn.Parameter(torch.randn(3, 5).T)
    plain = nn.Parameter(ours.detach().contiguous())
    optimizers = [wide_optimizer(lambda views: torch.optim.Adam(views, fused=True), [ours]), torch.optim.Adam([plain])]
    for _ in range(3):
        for weight, optimizer in zip([ours, plain], optimizers, strict=True):
            weight.grad = None
            weight.pow(3).sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-6)


@pytest.mark.parametrize("frozen", ["", "weight", "bias"])
@pytest.mark.parametrize("shape", [(600, 400), (20, 30, 400)])
def test_a_large_linear_layer(monkeypatch, frozen, shape):
    monkeypatch.setattr(linear, "_mkl_is_slow", lambda: True)
    layer = LargeLinear(400, 500)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name != frozen)
    x = (torch.randn(shape) / 10).requires_grad_()
    assert linear.prefers_onednn(x, layer.weight)
    learning = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    assert_same_values_and_gradients(layer(x), F.linear(x, layer.weight, layer.bias), learning)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("by_column", [False, True])
def test_a_large_wide_layer(monkeypatch, transposed, by_column):
    monkeypatch.setattr(linear, "_mkl_is_slow", lambda: True)
    weight = torch.randn(400, 500) if transposed != by_column else torch.randn(500, 400)
    weight = (weight.T if by_column else weight).requires_grad_()
    wide_optimizer(torch.optim.SGD, [weight])
    x = (torch.randn(128, 400) / 10).requires_grad_()
    plain = x @ (weight if transposed else weight.T)
    assert_same_values_and_gradients(wide_linear(x, weight, transposed), plain, [x, weight])


def test_csr_linear():
    weight = thinned(9, 30)
    x = torch.randn(300, 30)
    bias = torch.randn(9)
    ours = Compressed(weight, bias)(x)
    torch.testing.assert_close(ours, F.linear(x, weight, bias))


@pytest.mark.parametrize("plain, ours", [(torch.optim.Adam, RowAdam), (torch.optim.Adagrad, RowAdagrad)])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_optimizer_of_rows_is_torchs_on_rows_that_are_always_present(plain, ours, is_sparse):
    tables = []
    for kind, sparse in ((plain, False), (ours, is_sparse)):
        layer = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=sparse)
        optimizer = kind(layer.parameters(), 0.1, fused=True)
        for _ in range(4):
            optimizer.zero_grad()
            layer(torch.tensor([3, 1, 3])).pow(3).sum().backward()
            optimizer.step()
        tables.append(layer.weight)
    torch.testing.assert_close(*tables)
    assert tables[0][1, 0] < 0.8


def test_dropout_keeps_its_share_and_the_mean_and_only_trains():
    ones = torch.ones(999, 101)
    dropped = dropout(ones, 0.2)
    assert float((dropped == 0).float().mean()) == pytest.approx(0.2, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)
    assert dropout(ones, 0.2, training=False).equal(ones)


def test_ranges():
    assert ranges(np.array([5, 0, 9]), np.array([2, 0, 3])).tolist() == [5, 6, 9, 10, 11]


WITH_AMP = [(trainer, "") for trainer in TRAINERS]
WITH_AMP += [(TRAINERS[0], "--rating_column none"), (TRAINERS[0], "--aug_step 1"), (TRAINERS[0], "--sparse false")]
WITH_AMP += [(TRAINERS[1], "--model_type debug_sparse_mlp_decomposition --prune_to 0")]
# At a higher rate, this narrow, deep network magnifies any rounding.
WITH_AMP += [(TRAINERS[3], "--child_num_layers 9 --padding_in_norm --child_lr_max 0.001")]
WITH_AMP += [(TRAINERS[4], f"--model {network.__name__}") for network in train_graph.NETWORKS[1:]]
WITH_AMP += [(TRAINERS[4], "--features elements --dropout 0"), (TRAINERS[4], "--model GraphSAGE --agg_func LSTM")]


@pytest.mark.skipif("bf16" not in cpu_info(), reason="needs a CPU with bfloat16")
@pytest.mark.parametrize("trainer, flags", WITH_AMP, ids=[f"{trainer.name} {flags}" for trainer, flags in WITH_AMP])
def test_amp_on_a_cpu_learns_what_float32_does(trainer, flags, in_empty_folder):
    write("train.csv", trainer.rows(0))
    write("test.csv", trainer.rows(1))
    run = runner(importlib.import_module(trainer.name))
    flags = f"{trainer.data} {trainer.small} {trainer.epochs} 2 --forcecpu --blend false --restart {flags}"
    if any(name in flags for name in ("GGNN", "GPNN", "MPNN")):
        flags += " --num_layer 1"
    losses = []
    for amp in ("false", "true"):
        run(f"{flags} --amp {amp}")
        last = table("out/metrics.csv")[-1]
        losses.append(float(next(cell for name, cell in last.items() if name.startswith("train_"))))
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
