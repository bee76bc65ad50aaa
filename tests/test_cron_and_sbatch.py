"""The nightly job as cron starts it, and the batch scripts beside a stand-in for scontrol."""

import fcntl
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import train_ads_mlp
import train_autoencoder
import train_graph
import train_textnas
from benchmarks import gpu
from tests.helpers import click_data, quick, write
from tests.launch import ROOT
from tests.trainers import click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_the_nightly_job(tmp_path):
    models, data, rows = tmp_path / "models", tmp_path / "ratings.csv", rating_rows(0)
    line = f"{ROOT}/examples/nightly.sh {models} {sys.executable} {ROOT}/train_autoencoder.py --train_data {data}"

    def night(name, lines):
        write(data, lines)
        command = ["/bin/sh", "-c", f"NIGHT={name} {line} --num_epochs 2 --threads 1"]
        return subprocess.run(command, env={}, cwd="/", capture_output=True, text=True)

    first = night("first", rows)
    assert (first.returncode, first.stdout + first.stderr) == (0, "")
    assert night("second", [*rows, *(f"newcomer,i{n},4" for n in range(9))]).returncode == 0
    assert "starting from the weights" in (models / "current/log.txt").read_text()
    assert "newcomer" in torch.load(models / "current/best.pt")["encoders"]["users"]
    assert night("third", [*rows, "u1,i1,five"]).returncode == 2
    with (models / ".nightly.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert night("fourth", rows).returncode == 4
    assert (models / "current").resolve().name == "second"


def rated_pairs(flags):
    data = train_autoencoder.ratings.load(train_autoencoder.build_parser().resolve(flags))
    return [
        {
            (data.users[u], data.items[i])
            for u, i in zip(np.repeat(range(part.shape[0]), np.diff(part.starts)), part.columns, strict=True)
        }
        for part in (data.train, data.valid)
    ]


def click_weights(flags):
    data = click_data(flags)
    return [set(part.arrays["weight"]) for part in (data.train, data.valid)]


def text_draws(flags):
    data = train_textnas.load_data(train_textnas.parse_flags(flags), None, {})
    return [set(part.texts.draws) for part in (data.train, data.valid)]


def molecule_keys(flags):
    data = train_graph.load_data(train_graph.parse_flags(flags), None)
    return [set(part.graphs.keys) for part in data.values()]


@pytest.mark.parametrize(
    "parts, rows",
    [
        (rated_pairs, rating_rows(0)),
        (click_weights, [f"{row},{n or 'weight'}" for n, row in enumerate(click_rows(0))]),
        (text_draws, sentence_rows(0)),
        (molecule_keys, molecule_rows(0)),
    ],
)
def test_appending_moves_no_row_from_training_to_validation(parts, rows):
    trained, _ = parts(["--train_data", write("a.csv", rows[: len(rows) * 9 // 10])])
    _, validated = parts(["--train_data", write("a.csv", rows)])
    assert validated and not trained & validated


def test_the_nightly_job_names_a_missing_flock(tmp_path):
    command = ["/bin/sh", ROOT / "examples/nightly.sh", "models", "true"]
    night = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert night.returncode == 2
    assert "needs flock" in night.stderr


def batch_job(template, words, programs, **variables):
    """`programs` are stand-ins for SLURM's, as shell lines. Each also writes its arguments to NAME.called."""
    for name, line in programs.items():
        Path(write(name, ["#!/bin/sh", f'echo "$@" > {name}.called', line])).chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:/usr/bin:/bin", "SLURM_JOB_ID": "7", **variables}
    return subprocess.Popen(["bash", ROOT / "examples" / template, *words], env=env)


STOPPABLE = "trap 'sleep 0.1; exit 75' USR1 TERM; sleep 0.2; echo $$ > ready; while :; do sleep 0.01; done"
ARRAY_TASK = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}


def send_when_ready(job, number):
    while not Path("ready").exists():
        assert job.poll() is None
        time.sleep(0.01)
    job.send_signal(number)


@pytest.mark.parametrize(("variables", "name"), [({}, "7"), (ARRAY_TASK, "5_2")])
@pytest.mark.parametrize("template", ["train.sbatch", "multi_node.sbatch"])
def test_a_warning_requeues_the_job_or_its_task(template, variables, name):
    programs = {"scontrol": "", "srun": STOPPABLE, "scancel": "kill $(cat ready)"}
    job = batch_job(template, ["sh", "-c", STOPPABLE], programs, **variables)
    send_when_ready(job, signal.SIGUSR1)
    assert job.wait(60) == 75
    assert Path("scontrol.called").read_text() == f"requeue {name}\n"


def test_a_cancelled_job_is_not_requeued():
    job = batch_job("train.sbatch", ["sh", "-c", STOPPABLE], {"scontrol": ""})
    send_when_ready(job, signal.SIGTERM)
    assert job.wait(60) == 75
    assert not Path("scontrol.called").exists()


@pytest.mark.parametrize("status", [0, 1])
def test_the_multi_node_job_ends_as_its_launch_did(status):
    write("out/summary.json", ['{"status": "finished"}'])  # of an earlier job
    programs = {"scontrol": "", "srun": f"exit {status}"}
    assert batch_job("multi_node.sbatch", ["out", "train.py"], programs, SLURM_CPUS_PER_TASK="16").wait(60) == status
    assert Path("srun.called").read_text().startswith("--cpus-per-task 16 torchrun")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_check_fails_without_one(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu.main()


def test_compare_groups_the_seeds_and_shows_the_flags_that_differ(in_empty_folder):
    run = quick(train_ads_mlp)
    data = write("a.csv", click_rows(0))
    for name, flags in {"a": "--seed 1", "b": "--seed 2", "c": "--blend false", "d": "--stop_after_steps 1"}.items():
        run(f"--train_data {data} --test_data {data} {flags} --output_dir {name}", 75 if name == "d" else 0)
    command = [sys.executable, ROOT / "examples/compare.py", *"abcde"]
    missing, header, blended, alone = subprocess.check_output(command, text=True).splitlines()
    assert missing == "e holds no run yet" and header.split()[:4] == ["blend", "finished", "valid", "auc:"]
    scores = [json.loads(Path(name, "summary.json").read_text())["test"]["auc"] for name in "abc"]
    assert blended.split()[:4] == ["True", "2", "of", "3"]
    assert blended.endswith(f"{np.mean(scores[:2]):.4g} +-{np.std(scores[:2], ddof=1):.2g}")
    assert alone.split()[-2:] == [f"{scores[2]:.4g}"] * 2 and len(alone) == len(header)
