"""Every trainer on two CPU ranks."""

import signal
import socket
import subprocess
import sys

import pytest
import torch

from tests.launch import ROOT, Job
from tests.trainers import TRAINERS

# Stands in for the script, and has every rank write down its own final weights.
SPY = """
import os, runpy, sys, torch
sys.path.insert(0, {root!r})
from common import ranks
from common.run import Run
ranks.LARGE = 200  # so that these small models have tensors of both kinds
finish = Run.finish
Run.finish = lambda run, *a: (torch.save(run.model.state_dict(), "rank" + os.environ["RANK"]), finish(run, *a))
runpy.run_path({script!r}, run_name="__main__")
"""


def two_ranks(bench, flags=""):
    """Started as torchrun starts them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    (spy := bench.folder / "spy.py").write_text(SPY.format(root=str(ROOT), script=str(ROOT / bench.script)))
    words, env["GLOO_SOCKET_IFNAME"] = f"{bench.flags} {flags}".split(), "lo"
    return [Job(spy, *words, cwd=bench.folder, env=env | {"RANK": rank}, missing=["matplotlib"]) for rank in "01"]


def end(jobs, status):
    return [job.ends(status) for job in jobs]


def test_replicas_stay_identical_and_a_resume_changes_nothing(bench):
    first, second = end(two_ranks(bench), 0)
    replicas = [{k: v for k, v in torch.load(bench.folder / f"rank{n}").items() if "tracked" not in k} for n in "01"]
    torch.testing.assert_close(*replicas, rtol=0, atol=0)
    assert "on 2 ranks" in first.out and not second.out + second.err
    expected = bench.result()
    end(two_ranks(bench, "--restart --stop_after_steps 17"), 75)
    end(two_ranks(bench), 0)
    assert bench.result() == expected


def test_two_ranks_compute_what_one_process_does_and_can_hand_over_to_it(bench):
    flags = bench.trainer.exact
    if flags is None:  # batch norm: only that a rank without rows does no harm
        end(two_ranks(bench, "--valid_data test.csv --batch_size 199 --distinct false --stop_after_steps 4"), 75)
        assert (
            "resuming at step 4" in bench.train("--valid_data test.csv --batch_size 199 --distinct false").ends(0).out
        )
        assert bench.summary()["steps"] == 10  # five epochs of 199 texts and 1
        return
    bench.train(flags).ends(0)
    expected, scores = bench.load("checkpoint.pt")["model"], bench.summary()["test"]
    bench.train(f"{flags} --restart --stop_after_steps 1").ends(75)
    end(two_ranks(bench, f"{flags} --stop_after_steps {bench.load('old-1/checkpoint.pt')['step'] - 2}"), 75)
    bench.train(flags).ends(0)
    torch.testing.assert_close(bench.load("checkpoint.pt")["model"], expected, rtol=1e-4, atol=1e-5)
    assert bench.summary()["test"] == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("unbroken", TRAINERS[4:5], indirect=True, ids=["train_graph"])
def test_the_graph_demo_on_two_ranks(bench):
    bench.flags = "--output_dir out --threads 1 --stop_after_steps 2"
    end(two_ranks(bench), 75)
    assert bench.summary()["steps"] == 2


def test_a_signal_to_one_rank_stops_both_and_a_killed_one_ends_the_job(bench):
    flags = f"{bench.trainer.epochs} 100000 --checkpoint_seconds 0"
    first, second = two_ranks(bench, flags)
    first.wait_until(lambda: "\nstep=" in first.out)
    second.send(signal.SIGTERM)
    end([first, second], 75)
    stopped = bench.summary()
    assert stopped["status"] == "stopped"
    first, second = two_ranks(bench, flags)
    first.wait_until(lambda: "\nstep=" in first.out)
    second.process.kill()
    assert "another rank has ended" in first.ends(1).err and f"resuming at step {stopped['steps']}" in first.out
    saved = bench.load("checkpoint.pt")["step"]
    end(two_ranks(bench, f"{flags} --stop_after_steps 2"), 75)
    assert bench.summary()["steps"] == saved + 2 > stopped["steps"]


@pytest.mark.parametrize("unbroken", TRAINERS[2:3], indirect=True, ids=["train_autofis"])
def test_torchrun_itself(bench):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = f"{bench.flags} --use_fleet --predict test.csv".split()
    command = [*launcher, "--nproc-per-node", "2", ROOT / bench.script, *flags]
    subprocess.run(command, cwd=bench.folder, check=True, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=280)
    assert bench.summary()["status"] == "finished" and (bench.out / "predictions.csv").exists()
