"""Two torchrun nodes, each in a network namespace of its own, joined by a virtual cable."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import torch

from tests.bench import Bench
from tests.launch import ROOT
from tests.test_ranks import SPY
from tests.trainers import TRAINERS

ADDRESSES = ["10.77.0.1", "10.77.0.2"]  # these exist only inside the two namespaces


def ip(words, check=True):
    return subprocess.run(["ip", *words.split()], check=check, capture_output=True)


@pytest.fixture
def nodes():
    names = [f"flat-trainers-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            if not shutil.which("ip") or ip(f"netns add {name}", check=False).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names, cleanup


def test_two_nodes_train_stop_and_resume(nodes, tmp_path):
    names, cleanup = nodes
    bench = Bench(TRAINERS[1], tmp_path)
    (tmp_path / "spy.py").write_text(SPY.format(root=str(ROOT), script=str(ROOT / bench.script)))

    def start(flags):
        launchers = []
        for number, name in enumerate(names):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {number} --master-addr {ADDRESSES[0]}"
            torchrun += f" --local-addr {ADDRESSES[number]}"
            words = f"{torchrun} spy.py {bench.flags} --prune_to 0 {flags}".split()
            env = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
            launchers.append(
                subprocess.Popen(["ip", "netns", "exec", name, sys.executable, *words], cwd=tmp_path, env=env)
            )
            cleanup.callback(launchers[-1].terminate)
        return launchers

    launchers = start("--maxEpoch 100000")
    deadline = time.monotonic() + 120
    log = bench.out / "log.txt"
    while not (log.exists() and " step=" in log.read_text()):
        assert time.monotonic() < deadline and launchers[0].poll() is None
        time.sleep(0.05)
    launchers[1].send_signal(signal.SIGTERM)  # not the node that saves
    assert all(launcher.wait(120) for launcher in launchers)
    stopped = bench.summary()
    assert stopped["status"] == "stopped"

    launchers = start(f"--maxEpoch {stopped['steps'] // 10 + 2}")
    assert [launcher.wait(120) for launcher in launchers] == [0, 0]
    assert f"resuming at step {stopped['steps']}" in log.read_text()
    first, second = (torch.load(tmp_path / f"rank{number}") for number in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, bench.load("checkpoint.pt")["model"], rtol=0, atol=0)
