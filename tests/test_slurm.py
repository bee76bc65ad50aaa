"""The batch scripts under a real one-node SLURM. `make slurm` runs this in a network of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.bench import Bench
from tests.launch import ROOT
from tests.trainers import TRAINERS

pytestmark = pytest.mark.skipif(not os.environ.get("FLAT_TRAINERS_SLURM"), reason="run it with make slurm")
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={0}
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def call(command, **options):
    return subprocess.run(command.split(), capture_output=True, text=True, check=True, **options).stdout.strip()


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, call("scontrol show job")
        time.sleep(0.05)


@pytest.fixture(scope="module", autouse=True)
def slurm():
    assert "lo" in (links := call("ip -brief link")) and "UP" not in links, "this needs a network namespace of its own"
    socket.sethostname("localhost")
    for step in (
        "link set lo up",
        "link add v0 type veth peer name v1",
        "address add 10.9.9.1/24 dev v0",
        "link set v0 up",
    ):
        call(f"ip {step}")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        Path(name).chmod(0o755)
        Path(name, "munge.key").write_bytes(os.urandom(64))
        Path(name, "slurm.conf").write_text(CONFIG.format(name))
        patch.setenv("SLURM_CONF", f"{name}/slurm.conf")
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        places = [f"--{kind}-file={name}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        daemons = [subprocess.Popen(["munged", "-F", "-f", f"--socket={name}/munge.socket", *places])]
        try:
            until(Path(name, "munge.socket").exists)
            daemons += [subprocess.Popen([program, "-D"]) for program in ("slurmctld", "slurmd")]
            until(lambda: "idle\n" in subprocess.run(["sinfo", "-ho", "%t"], capture_output=True, text=True).stdout)
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


class Submission:
    def __init__(self, bench, words):
        self.log = bench.folder / "slurm.log"
        self.log.touch()
        self.id = call(f"sbatch --parsable --output {self.log} {words}", cwd=bench.folder)

    def wait_for_training(self, start):
        until(lambda: "\nstep=" in "".join(self.log.read_text().split(": preset ")[start : start + 1]))

    def state(self):
        return call(f"squeue --states all --noheader --format %T --job {self.id}")

    def preempt(self, start):
        self.wait_for_training(start)
        call(f"scancel --batch --signal USR1 {self.id}")

    def end(self):
        until(lambda: not call(f"squeue --noheader --job {self.id}"))
        return self.state()


LONG = "--num_epochs 60 --restart"


def test_two_requeues_give_the_unbroken_run(tmp_path):
    bench = Bench(TRAINERS[3], tmp_path)
    bench.train(LONG).ends(0)
    expected = bench.result()
    job = Submission(bench, f"{ROOT}/examples/train.sbatch python {ROOT / bench.script} {bench.flags} {LONG}")
    job.preempt(1)
    job.preempt(2)
    assert job.end() == "COMPLETED" and "Restarts=2" in call(f"scontrol show job {job.id}")
    assert job.log.read_text().count("resuming at step") == 2 and bench.result() == expected


def test_scancel_saves_and_does_not_requeue(tmp_path):
    bench = Bench(TRAINERS[3], tmp_path)
    job = Submission(
        bench, f"{ROOT}/examples/train.sbatch python {ROOT / bench.script} {bench.flags} --num_epochs 9999"
    )
    job.wait_for_training(1)
    call(f"scancel {job.id}")
    assert job.end() == "CANCELLED" and bench.summary()["status"] == "stopped"


def test_the_sweep(tmp_path):
    bench = Bench(TRAINERS[4], tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    Submission(bench, f"examples/sweep.sbatch python {ROOT / bench.script} {bench.flags}").end()
    lines = call(f"python examples/compare.py {' '.join(map(str, tmp_path.glob('runs/sweep/*')))}", cwd=tmp_path)
    assert len({line.partition("1 of 1")[2] for line in lines.splitlines()} - {""}) == 3


def test_the_multi_node_script_on_one_node(tmp_path, monkeypatch):
    bench, script = Bench(TRAINERS[3], tmp_path), (ROOT / "examples/multi_node.sbatch").read_text()
    (tmp_path / "job.sbatch").write_text(script.replace("#SBATCH --gpus-per-node=4\n", ""))
    monkeypatch.setenv("PROCESSES", "2")
    job = Submission(bench, f"--nodes 1 --cpus-per-task 2 job.sbatch out {ROOT / bench.script} {bench.flags} {LONG}")
    job.preempt(1)
    assert job.end() == "COMPLETED" and "resuming at step" in job.log.read_text()
