"""Kills at random moments, and files that cannot be trusted or written. test_contract.py has signals and full disks."""

import os
import random
import shutil
import signal
import time
from collections import Counter

import pytest
import torch

from tests.helpers import table
from tests.launch import ROOT, Job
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


# Stands in for the script, and kills the process just as it is about to write to the cache for the n-th time.
KILLER = """
import os, runpy, signal, sys
writes = []
def watch(event, details):
    is_write = event == "os.rename" or (event == "open" and details[2] & os.O_WRONLY)
    if is_write and "out/cache/" in str(details[0]):
        writes.append(details[0])
        if len(writes) == {count}:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(watch)
sys.path.insert(0, {root!r})
runpy.run_path({script!r}, run_name="__main__")
"""
WITH_CACHES = [trainer for trainer in TRAINERS if trainer.name in ("train_ads_mlp", "train_autofis", "train_graph")]


@pytest.mark.parametrize("unbroken", WITH_CACHES, indirect=True, ids=lambda trainer: trainer.name)
@pytest.mark.parametrize("moment", ["early", "late"])
def test_a_kill_while_a_cache_is_written_changes_nothing(bench, unbroken, moment):
    """Clicks are cached array by array, and the late kill is among the validation rows. Graphs are cached in a file for
    each part, and the kills come just before the first and the second file take their names."""
    counts = {"early": 2, "late": 4 if bench.trainer.name == "train_graph" else 11}
    killer = bench.folder / "killer.py"
    killer.write_text(KILLER.format(count=counts[moment], root=str(ROOT), script=str(ROOT / bench.script)))
    Job(killer, *bench.flags.split(), cwd=bench.folder).ends(-signal.SIGKILL)
    left = {path.relative_to(bench.out) for path in bench.out.glob("cache/**/*") if path.is_file()}
    whole = {path.relative_to(unbroken.out) for path in unbroken.out.glob("cache/**/*") if path.is_file()}
    assert left and whole - left and not (bench.out / "checkpoint.pt").exists()
    bench.train().ends(0)
    assert bench.result() == unbroken.result()


# Kills the process as soon as it has logged a line with the cue.
CUED_KILLER = """
import os, runpy, signal, sys
sys.path.insert(0, {root!r})
from common import log
info = log.info
log.info = lambda line: os.kill(os.getpid(), signal.SIGKILL) if {cue!r} in line else info(line)
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.parametrize("unbroken", TRAINERS[2:3], indirect=True, ids=["train_autofis"])
@pytest.mark.parametrize("cue", ["pairs.csv", "the search kept", "stage 1:"])
def test_a_kill_at_the_change_of_stage_changes_nothing(bench, unbroken, cue):
    killer = bench.folder / "killer.py"
    killer.write_text(CUED_KILLER.format(cue=cue, root=str(ROOT), script=str(ROOT / bench.script)))
    Job(killer, *bench.flags.split(), "--checkpoint_seconds", "0", cwd=bench.folder).ends(-signal.SIGKILL)
    assert bench.load("checkpoint.pt")["encoders"]["stage"] == 0
    bench.train().ends(0)
    assert bench.result() == unbroken.result() and bench.files()["pairs.csv"] == unbroken.files()["pairs.csv"]


# Sends the process a signal as it begins to score for the n-th time after its first step.
SIGNAL_IN_SCORING = """
import os, runpy, signal, sys
sys.path.insert(0, {root!r})
from common import log
from common.run import Run
counted, batches, stretches = log.counted, Run.batches, []
def noted(run, *given):
    yield from batches(run, *given)
    stretches.append(run.step)
def interrupted(*given):
    if len(list(filter(None, stretches))) == {count}:
        os.kill(os.getpid(), signal.SIGTERM)
    return counted(*given)
log.counted, Run.batches = interrupted, noted
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.parametrize("stretch", ["first", "last"])
def test_a_signal_during_a_validation_loses_no_validation_and_repeats_no_step(bench, unbroken, stretch):
    steps = [row["step"] for row in unbroken.result()[1] if row["step"] != "0"]
    count = 1 if stretch == "first" else len(steps)
    sender = bench.folder / "sender.py"
    sender.write_text(SIGNAL_IN_SCORING.format(count=count, root=str(ROOT), script=str(ROOT / bench.script)))
    assert f"SIGTERM at step {steps[count - 1]} " in Job(sender, *bench.flags.split(), cwd=bench.folder).ends(75).out
    assert steps[count - 1] not in [row["step"] for row in table(bench.out / "metrics.csv")]
    bench.train().ends(0)
    assert bench.result() == unbroken.result()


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
