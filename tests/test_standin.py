"""The CUDA paths of all trainers, on the stand-in for two GPUs in tests/standin."""

import shutil

import pytest
import torch

from tests.bench import Bench
from tests.helpers import table, write
from tests.standin import server
from tests.trainers import GRAPH, STEPS, TEXTNAS, TRAINERS, WAITS
from train_graph import NETWORKS

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in needs g++"),
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the stand-in needs torch's CPU build"),
    pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the stand-in needs the pinned torch"),
]
FEW_STEPS = {  # with a validation or two
    "train_autoencoder": "--batch_size 15 --num_epochs 2",
    "train_ads_mlp": "--epochSize 128 --maxEpoch 2",
    "train_autofis": "--train_batch_size 180 --epochs 2",
    "train_textnas": "--batch_size 64 --num_epochs 2",
    "train_graph": "--batch_size 75 --max_epoch 2",
    "train_gp": "--generator varied --num_sets 6 --batch_size 2 --subsample_size 2 --max_epoch 1",
}
each_trainer = pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.name)


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    with server.start(tmp_path_factory.mktemp("standin")) as executor:
        yield executor


@pytest.fixture
def bench(trainer, tmp_path):
    return Bench(trainer, tmp_path)


@pytest.fixture
def command(process, bench):
    def run(flags, status=0):
        words = f"--output_dir out --threads 1 --silent --forcecuda {flags}".split()
        outcome = process.submit(server.run_main, bench.trainer.name, words, bench.folder).result()
        assert outcome.status == status
        assert not outcome.totals["torch.float16"]
        assert not outcome.totals["saved on a GPU"]
        return outcome

    return run


def short_run(trainer):
    return f"{trainer.data} {trainer.small} {FEW_STEPS[trainer.name]}"


def stop_resume_and_predict(command, bench, flags, mode, steps=2):
    first = command(f"{flags} {mode} --stop_after_steps {steps}", 75)
    assert bool(first.per_step["torch.bfloat16"]) == ("--amp" in mode)
    assert bool(first.per_step["broadcast bytes"]) == ("--gpu_ids" in mode)
    command(f"{flags} {mode}")
    command(f"{bench.trainer.apply} {mode} --predictions_path new.csv")
    assert len(table(bench.folder / "new.csv")) == len(table(bench.folder / "test.csv"))
    return first


@each_trainer
@pytest.mark.parametrize("mode", ["--amp", "--gpu_ids 0,1", "--amp --gpu_ids 0,1"])
def test_a_resumed_run_equals_an_unbroken_one(command, bench, mode):
    flags = short_run(bench.trainer)
    stop_resume_and_predict(command, bench, flags, mode, steps=5 if bench.trainer is TEXTNAS else 2)  # past an average
    resumed = bench.result()
    command(f"{flags} {mode} --restart")
    assert bench.result() == resumed


@pytest.mark.parametrize("trainer", [GRAPH], ids=["graph"])
@pytest.mark.parametrize("network", [network.__name__ for network in NETWORKS])
@pytest.mark.parametrize("mode", ["", "--amp --gpu_ids 0,1"])
def test_every_graph_network(command, bench, network, mode):
    for name in ("train.csv", "test.csv"):
        write(bench.folder / name, GRAPH.rows(0)[:10])
    flags = f"--train_data train.csv --model {network} --hidden_dim 8 --batch_size 3 --max_epoch 1"
    flags += f" --num_layer {1 + (network == 'GraphSAGE')} --valid_fraction 0 --num_heads 1"
    flags += " --num_prop 1 --num_eig_vec 3 --agg_func LSTM --num_sample_neighbors 2 --features elements"
    first = stop_resume_and_predict(command, bench, flags, mode)
    lists_of_edges = 7 * (1 + ("--gpu_ids" in mode)) if network == "MPNN" else 0  # one for each channel and device
    assert first.per_step["waits"] == lists_of_edges
    assert not first.per_step["blocking copies"]


@pytest.mark.parametrize("trainer", [trainer for trainer in TRAINERS if trainer.exact], ids=lambda own: own.name)
@pytest.mark.parametrize("mode", ["", "--gpu_ids 0,1"])
def test_the_devices_compute_what_the_cpu_does(command, bench, mode):
    """The flags also give a last batch of one row."""
    flags = f"{bench.trainer.exact} --stop_after_steps 4"
    bench.train(flags).ends(75)
    expected = bench.load("checkpoint.pt")["model"]
    command(f"{bench.trainer.data} {bench.trainer.small} {flags} {mode} --restart", 75)
    torch.testing.assert_close(bench.load("checkpoint.pt")["model"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("trainer, flags", STEPS, ids=lambda value: getattr(value, "name", value))
def test_a_step_does_not_wait_for_the_device(command, trainer, flags):
    outcome = command(f"{trainer.data} {flags} --stop_after_steps 4", 75)
    assert outcome.per_step["torch.float32"]
    assert outcome.per_step["waits"] == WAITS.get(trainer.name, 0)
    assert not outcome.per_step["blocking copies"]


@each_trainer
def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(command, bench):
    trainer = bench.trainer
    command(f"{trainer.data} {trainer.small} {trainer.diverging} --checkpoint_seconds 0", 3)
    if (bench.out / "checkpoint.pt").exists():
        saved = bench.load("checkpoint.pt")
        assert all(tensor.isfinite().all() for tensor in saved["model"].values())
        assert torch.tensor(list(saved["sums"].values())).isfinite().all()
