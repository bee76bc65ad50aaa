"""Kills at random moments, and files that cannot be trusted or written. test_contract.py has signals and full disks."""

import os
import random
import shutil
import signal
import time
from collections import Counter

import pytest
import torch

from tests.trainers import TRAINERS

KILLS = int(os.environ.get("FLAT_TRAINERS_KILLS", "5"))


def moment_of(bench, job):
    """What a killed process was doing, as far as its traces tell."""
    if any(bench.out.rglob("*.partial")):
        return "writing a file"
    return "training or evaluating" if "\nstep=" in job.out else "loading or starting"


def test_kills_at_random_moments_change_nothing(bench, unbroken):
    """A checkpoint at every step makes saves a good part of the time. Runs that finish are compared, and begun anew."""
    moments, landed, flags = random.Random(0), Counter(), "--checkpoint_seconds 0"
    while landed.total() < KILLS:
        for path in bench.out.rglob("*.partial"):
            path.rename(path.with_suffix(".left"))  # to tell the next one from it
        job = bench.train(flags)
        cue = moments.choice(["preset", "\nstep=", "\nstep="])
        job.wait_until(lambda job=job, cue=cue: cue in job.out or "finished" in job.out)
        time.sleep(moments.uniform(0, 0.1) * moments.random())
        job.process.kill()
        if job.ends(-signal.SIGKILL, 0).process.exitcode and "finished" not in job.out:
            landed[moment_of(bench, job)] += 1
        else:
            assert bench.result() == unbroken.result()
            shutil.rmtree(bench.out)
    bench.train(flags).ends(0)
    assert bench.result() == unbroken.result()
    print(f"\n{bench.trainer.name}: {dict(landed)}")


def test_a_kill_while_a_cache_is_built_changes_nothing(bench, unbroken):
    job = bench.train()
    job.wait_until(lambda: (bench.out / "cache").exists() or "\nstep=" in job.out)
    job.process.kill()
    job.ends(-signal.SIGKILL, 0)
    bench.train().ends(0)
    assert bench.result() == unbroken.result()


@pytest.mark.parametrize("unbroken", TRAINERS[2:3], indirect=True, ids=["train_autofis"])
@pytest.mark.parametrize("cue", ["pairs.csv", "the search kept", "stage 1:"])
def test_a_kill_at_the_change_of_stage_changes_nothing(bench, unbroken, cue):
    job = bench.train("--checkpoint_seconds 0")
    job.wait_until(lambda: cue in job.out)
    job.process.kill()
    job.ends(-signal.SIGKILL, 0)
    bench.train().ends(0)
    assert bench.result() == unbroken.result() and bench.files()["pairs.csv"] == unbroken.files()["pairs.csv"]


def test_a_read_only_folder_keeps_its_run(bench, unbroken):
    bench.train("--stop_after_steps 12").ends(75)
    before = bench.files()
    bench.out.chmod(0o555)
    assert "could not write" in bench.train(unprivileged=True).ends(5).err and bench.files() == before
    bench.out.chmod(0o755)
    bench.train().ends(0)
    assert bench.result() == unbroken.result()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_foreign_checkpoints_are_refused_and_left_alone(finished):
    other = finished.load("checkpoint.pt") | {"trainer": "train_other"}
    (finished.out / "checkpoint.previous.pt").unlink(missing_ok=True)
    for content, message in ((other, "written by train_other"), ({"model": Trap()}, "could run code")):
        torch.save(content, finished.out / "checkpoint.pt")
        before = finished.files()
        assert message in finished.train().ends(2).err
        assert message in finished.command(f"{finished.trainer.apply} --checkpoint out/checkpoint.pt").ends(2).err
        assert finished.files() == before and not (finished.folder / "sprung").exists()
