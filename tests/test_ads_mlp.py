"""The ads MLP: its layers, pruning, upstream's flags and loader, and hogwild."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import train_ads_mlp as trainer
from common.upstream import ads_trainer
from tests.helpers import click_data, column, load, runner, same_weights, table, write
from tests.launch import Job
from tests.trainers import click_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")
run = runner(trainer)
ROWS = click_rows(0)
FAKE = "--benchmark --input_dim 20 -hidden 16-8 -epochSize 15000 -maxEpoch 2 -rateOfLearning 0.3"


def loader_config(**changes):
    rows = [f"{n % 2};{n % 5};{1 + n % 3};0.3;{'shoes|12345:0.5' if n % 2 else ''};u{n % 4}" for n in range(250)]
    write("data/rows.csv", ["y;x;w;old;tags;user", *rows])
    inputs = [{"name": "tags", "mod": 1000, "offset": 100}, {"name": "user", "mod": 7}]
    config = {"train": ["rows.csv"], "eval": "rows.csv", "delimiter": ";", "label": "y", "weight": "w"}
    config |= {"prod_pred": "old", "denseFeatureNames": ["x"], "sparseSegments": [{"inputs": inputs}]}
    return write("data/loader.json", [json.dumps(config | changes)])


def test_the_default_rate():
    assert trainer.learning_rate(trainer.build_parser().resolve(["--benchmark"]), 1_000_000) == pytest.approx(
        0.0141421, abs=1e-7
    )


@pytest.mark.parametrize("kind", trainer.MODEL_TYPES)
def test_each_type_learns_its_batch(kind):
    run(f"{FAKE} -model_type {kind}")
    first, second = column("loss", "out/metrics.csv")
    names, drawing = load()["model"].keys(), Path("out/net.dot").read_text()
    assert second < 0.8 * first and '"fc.1" -> "fc.2"' in drawing
    assert ("fc.0.u" in names, "fc.0.mask" in names) == ("decomp" in kind, "prune" in kind) and "fc.2.w" in names
    assert ("seg.0.table" in names) == ("seg.0" in drawing) == ("sparse" in kind)


def test_the_benchmark_writes_nothing_unless_asked():
    assert trainer.main(FAKE.split()) == 0
    assert not list(Path().iterdir())


def test_debug_types_only_observe(capsys):
    run(f"{FAKE} -model_type sparse_mlp")
    plain = load()["model"]
    run(f"{FAKE} -model_type debug_sparse_mlp --restart")
    assert same_weights(load()["model"], plain) and "gradient_norm" in capsys.readouterr().out
    run(f"{FAKE} -model_type debug_sparse_mlp --restart -rateOfLearning 1e30", 3)
    assert "of fc." in capsys.readouterr().err


@pytest.mark.parametrize("floor, mask", [(0.0, [1, 0, 0, 0, 1]), (0.6, [1, 0, 1, 0, 1])])
def test_upstreams_rule_prunes_by_the_gradient_of_99_steps(floor, mask):
    model = trainer.AdsMLP(5, [1], "pruned")
    (layer,) = model.pruned_layers()
    args = trainer.build_parser().resolve(f"-model_type mlp_prune -prune_thres 350 -compress_lb {floor}".split())
    for step in range(1, 101):
        assert layer.density() == 1
        layer.w.grad = torch.tensor([[0, 1, -3, 2, 4.0]]) if step < 100 else torch.full((1, 5), 1e6)
        ads_trainer.prune_by_gradient(model, args, step)
    assert layer.mask[0].tolist() == (layer.w[0] != 0).tolist() == (layer.w.grad[0] != 0).tolist() == mask
    assert not layer.ag_dw.any()


def test_pruning_reaches_its_density_and_the_csr_form_predicts_the_same(capsys):
    summary = run(f"--train_data {write('log.csv', ROWS)} --hidden 128-16 --prune_to 0.1 --blend false --catch_up 0")
    weights = load()["model"]
    assert all(weights[f"fc.{k}.w"].count_nonzero() / weights[f"fc.{k}.w"].numel() < 0.101 for k in (0, 1))
    for flags, layers in (("", 1), ("--checkpoint out/sparse.pt", 2)):
        run(f"--predict {write('valid.csv', ROWS[:1] + ROWS[-40:])} {flags}")
        scores = capsys.readouterr().out.partition(f"{layers} pruned layers are applied as sparse")[2]
        assert float(scores.split("logloss=")[1].split()[0]) == pytest.approx(summary["valid"]["logloss"], abs=1e-4)


def test_segments_hash_as_documented():
    rows = click_data(["-loaderConfig", loader_config(), "-output", "out"]).train
    batch = rows.take(np.arange(2))
    assert batch["rows0"].tolist() == [0, 1, 1, 1] and batch["keys0"][1:3].tolist() == [445, 547]
    assert batch["values0"].tolist() == [1, 0.5, 1, 1] and 1100 <= batch["keys0"][0] < 1107
    segment, tensors = trainer.Segment(1107, 3), rows.batch(np.arange(2), torch.device("cpu"))
    expected = torch.tensor([0.5, 1, 1]) @ segment.table[batch["keys0"][1:]]
    torch.testing.assert_close(segment(tensors["keys0"], tensors["values0"])[1], expected)


def test_a_loader_config_trains_scores_and_predicts(capsys):
    flags = f"-loaderConfig {loader_config()} -model_type sparse_mlp -rateOfLearning 0.5 --last_n_stats 50"
    assert run(flags)["steps"] == 3 and [row["examples"] for row in table("out/metrics.csv")] == ["250"]
    out = capsys.readouterr().out
    assert all(word in out for word in ("prod_ne", "last_ne", "Rate=0.1"))
    assert run(f"{flags} -epochSize 3000 -maxEpoch 2 --restart")["valid"]["auc"] == 1
    run("--predict data/rows.csv")
    thinned = torch.tensor(column()).logit()
    run("--predict data/rows.csv -negDownsampleRate 1")
    assert float(torch.tensor(column()[0]).logit() - thinned[0]) == pytest.approx(2.302585, abs=1e-3)


@pytest.mark.parametrize(
    "change", [{"label": "absent"}, {"trian": "x"}, {"train": 3}, {"sparseSegments": [{"inputs": [{"name": "tags"}]}]}]
)
def test_a_bad_loader_config_is_named(change, capsys):
    run(f"-loaderConfig {loader_config(**change)}", 2)
    assert "loader.json" in capsys.readouterr().err


def test_hogwild_learns_and_resumes():
    flags = ["--train_data", write("log.csv", ROWS), "--output_dir", "out", "-numThreads", 2]
    Job("train_ads_mlp.py", *flags, "--stop_after_steps", 21, cwd=Path.cwd()).ends(75)
    assert load("checkpoint.pt")["step"] == 21
    Job("train_ads_mlp.py", *flags, cwd=Path.cwd()).ends(0)
    assert load()["valid"]["auc"] > 0.75


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="finds the workers through /proc")
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_no_hogwild_process_outlives_another(victim):
    job = Job("train_ads_mlp.py", *f"{FAKE} -maxEpoch 100000 -numThreads 2".split(), cwd=Path.cwd())
    job.wait_until(lambda: "\nstep=" in job.out)
    workers = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text().split()
    assert len(workers) == 2
    os.kill(int(workers[1]) if victim == "worker" else job.process.pid, signal.SIGKILL)
    if victim == "worker":
        assert "worker died" in job.ends(1).err
    else:
        job.ends(-signal.SIGKILL)
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
