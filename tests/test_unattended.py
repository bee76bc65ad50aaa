"""Jobs that nobody watches: they get further, fit their memory, and say what became of them."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest

import train_ads_mlp
import train_autoencoder
import train_graph
import train_textnas
from common import hardware, stop
from common.errors import Stopped
from common.graphs.targets import GraphOptions
from tests.helpers import QUICK_FLAGS, load, quick, said, write
from tests.trainers import click_rows, molecule_rows, rating_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")

mlp = quick(train_ads_mlp)
molecules = quick(train_graph)
EACH_KIND = pytest.mark.parametrize(
    "script, rows",
    [
        (train_autoencoder, rating_rows),
        (train_ads_mlp, click_rows),
        (train_textnas, sentence_rows),
        (train_graph, molecule_rows),
    ],
    ids=["ratings", "clicks", "texts", "molecules"],
)


def summary():
    return json.loads(Path("out/summary.json").read_text())


def raising(error):
    def fail(*_):
        raise error

    return fail


@EACH_KIND
def test_a_warm_start_that_is_stopped_at_every_chance_ends_as_an_unbroken_one(script, rows, monkeypatch):
    """Its memory is short, and it loses its cache and its starting weights on the way."""
    monkeypatch.setattr(hardware, "spare_memory", lambda: 300_000)
    monkeypatch.setattr(hardware, "BYTES_PER_WEIGHT", 0)
    run = quick(script)
    run(f"--train_data {write('a.csv', rows(0))}")
    Path("out/best.pt").rename("start.pt")
    data = f"--train_data {write('b.csv', rows(1))} --test_data {write('c.csv', rows(2))}"
    unbroken = run(f"{data} --init_from start.pt --restart")
    run(f"{data} --init_from start.pt --restart --stop_after_steps {unbroken['steps'] - 1}", 75)
    Path("start.pt").unlink()
    flags = f"--output_dir out {QUICK_FLAGS[script.__name__]} {data} --max_minutes 1e-9".split()
    statuses = []
    while 0 not in statuses and len(statuses) < 30:
        for cached in Path("out/cache").glob("*.*"):
            cached.unlink()
        statuses.append(script.main(flags))
    assert set(statuses) == {0, 75} and len(statuses) > 2
    assert (summary()["valid"], summary()["test"]) == (unbroken["valid"], unbroken["test"])


@EACH_KIND
def test_the_blend_can_be_dropped_or_added_at_any_time(script, rows):
    run = quick(script)
    data = f"--train_data {write('a.csv', rows(0))}"
    blended = run(data)
    alone = run(f"{data} --blend false")
    assert "partner" not in alone and "partner" not in load()
    assert run(f"{data} --blend true")["valid"] == blended["valid"]


def test_a_run_that_lacks_memory_as_it_closes_says_so_and_can_be_closed(monkeypatch, capsys):
    monkeypatch.setattr("common.graphs.partner.fit", raising(MemoryError()))
    data = f"--train_data {write('a.csv', molecule_rows(0))}"
    molecules(data, 2)
    assert summary()["status"] == "failed" and "--blend false" in said(capsys)
    assert molecules(f"{data} --blend false")["status"] == "finished"


def test_the_kernel_partner_is_sized_to_the_memory(monkeypatch):
    monkeypatch.setattr(hardware, "spare_memory", lambda: 24 * 30**2)
    molecules(f"--train_data {write('a.csv', molecule_rows(0))}")
    assert len(load()["partner"]["weights"]) == 30


@pytest.mark.parametrize(
    "membership, file", [("4:memory:/slurm/job", "memory/slurm/memory.limit_in_bytes"), ("0::/a/b", "a/memory.max")]
)
def test_the_limit_of_a_control_group_above_the_job_counts(monkeypatch, membership, file):
    Path(file).parent.mkdir(parents=True)
    write(file, ["123000000"])
    monkeypatch.setattr(hardware, "CGROUPS", ".")
    monkeypatch.setattr(hardware, "OWN_CGROUPS", write("membership", [membership]))
    assert hardware.host_memory() == 123_000_000


@pytest.mark.parametrize(
    "membership, files, threads",
    [
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
    ],
)
def test_the_threads_follow_a_containers_quota(monkeypatch, membership, files, threads):
    Path("cpu").mkdir()
    for name, content in files.items():
        write(name, [content])
    monkeypatch.setattr(hardware, "CGROUPS", ".")
    monkeypatch.setattr(hardware, "OWN_CGROUPS", write("membership", [membership]))
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert hardware._allocated_cores() == threads


def test_a_restart_that_was_stopped_while_loading_survives_a_requeue(monkeypatch, capsys):
    data = f"--train_data {write('a.csv', click_rows(0))}"
    mlp(data)
    with monkeypatch.context() as patch:
        patch.setattr(train_ads_mlp, "size_to_data", raising(Stopped("stopped")))
        mlp(f"{data} --restart", 75)
    assert "before training" in said(capsys)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    mlp(f"{data} --restart --stop_after_steps 1", 75)
    assert summary()["steps"] == 1


def test_a_very_wide_log_is_refused(capsys):
    lines = ["label," + ",".join(f"c{n}" for n in range(2000)), *(f"{n % 2}" + ",1" * 2000 for n in range(10))]
    mlp(f"--train_data {write('a.csv', lines)}", 2)
    assert "2,001 columns, and the limit is 2,000" in said(capsys)


def test_signals_reach_the_command_and_not_rdkit():
    path = Path(write("a.csv", ["smiles,y", *(f"{'C' * (n % 30)}c1ccccc1N(C)C(=O)O,{n / 7}" for n in range(300))]))
    options = GraphOptions(features="rich")
    done = threading.Event()

    def interrupt():
        while not done.wait(0.001):
            os.kill(os.getpid(), signal.SIGINT)

    calm = train_graph.graphs.read(str(path), options)
    with stop.on_signals(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(stop, "check", lambda: None)
        sender = threading.Thread(target=interrupt)
        sender.start()
        try:
            interrupted = train_graph.graphs.read(str(path), options)
        finally:
            done.set()
            sender.join()
    assert (interrupted.features == calm.features).all()


def test_a_label_cannot_steer_the_terminal(capsys):
    lines = [f'text {n},"{label}"' for n in range(30) for label in ("a\x1b[2Jb", "c\x07d")]
    quick(train_textnas)(f"--train_data {write('a.csv', ['text,label', *lines])}")
    for text in (said(capsys), Path("out/log.txt").read_text()):
        assert "a\\x1b[2Jb" in text and "\x1b" not in text and "\x07" not in text
