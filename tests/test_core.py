"""The parts of common/ that the contract suite does not reach."""

import gzip
import os
import signal
from argparse import Namespace

import pytest
import torch

from common import checkpoint, cli, migration, stop
from common.errors import InputError
from common.hardware import CPU, select_hardware
from common.tables import predictions
from common.tables.serving import output_path


def parse(words):
    parser = cli.Parser(
        "t", None, {"demo": {"seed": 1, "amp": True}, "tuned": {"seed": 2}}, {"--output_dir": "--logdir"}
    )
    parser.apply_preset(args := parser.parse(words.split()), "demo")
    return args


def test_a_flag_beats_a_preset_and_a_preset_the_default():
    assert [parse(words).seed for words in ("", "--preset tuned", "--seed 0 --preset tuned")] == [1, 2, 0]
    assert parse("").amp and not parse("--amp false").amp


def test_help_shows_the_values_that_the_presets_really_use():
    presets = {"tuned": {"widths": [8, 4], "epochs": "auto", "fast": True}, "upstream": {}}
    parser = cli.Parser("t", None, presets, {})
    parser.group("upstream's flags")("--old", **cli.OFF, help="Old.")
    add = parser.group("model")
    add("--widths", type=cli.integers(1), default=[64], help="Widths.")
    add("--epochs", type=cli.positive, default=3, help="Epochs.")
    add("--fast", **cli.OFF, help="Fast.")
    text = " ".join(parser.format_help().split())
    assert "Widths. (default: 8,4; upstream: 64)" in text
    assert "Epochs. (default: chosen from the data; upstream: 3)" in text
    assert "Fast. (default: true; upstream: false)" in text
    assert "Old. (" not in text
    titles = ["start here:", "model:", "machine and reports:", "upstream's flags:"]
    assert sorted(titles, key=text.index) == titles


def test_aliases_must_agree():
    assert parse("--logdir a --output_dir a").output_dir == "a"
    with pytest.raises(InputError, match="--logdir and --output_dir"):
        parse("--logdir a --output_dir b")


@pytest.mark.parametrize(
    ("flag", "env", "threads"),
    [(3, {"OMP_NUM_THREADS": "5"}, 3), (0, {"OMP_NUM_THREADS": "5"}, 5), (0, {"SLURM_CPUS_PER_TASK": "1"}, 1)],
)
def test_threads_follow_the_allocation(monkeypatch, flag, env, threads):
    monkeypatch.setattr(os, "environ", env)
    select_hardware(parse(f"--threads {flag} --forcecpu"))
    assert torch.get_num_threads() == threads


def test_torchruns_ranks_share_the_jobs_cores(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "4", "SLURM_CPUS_PER_TASK": "16"})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr("common.hardware.CGROUPS", "/nowhere")  # no container's quota
    select_hardware(parse("--forcecpu"))
    assert torch.get_num_threads() == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_forcecuda_without_a_gpu_is_an_error():
    with pytest.raises(InputError, match="no GPU"):
        select_hardware(parse("--forcecuda"))


def test_no_flipped_bit_loads_as_other_content(tmp_path):
    content = {"trainer": "t", "format_version": migration.FORMAT_VERSION, "model": {"w": torch.arange(9.0)}}
    checkpoint.save(path := tmp_path / "c.pt", content)
    whole, caught = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            assert repr(checkpoint.load(path, "t")) == repr(content), place
        except checkpoint.Damaged:
            caught += 1
    assert caught > len(whole) / 3


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_foreign_checkpoints_are_refused(tmp_path):
    for content, message in [
        ({"model": Trap(tmp_path / "sprung")}, "could run code"),
        ({"trainer": "other", "format_version": 1}, "written by other"),
        ({"trainer": "t", "format_version": 99}, "newer release"),
        ([1], "not a checkpoint"),
    ]:
        torch.save(content, tmp_path / "c.pt")
        with pytest.raises(InputError, match=message):
            checkpoint.load(tmp_path / "c.pt", "t")
    assert not (tmp_path / "sprung").exists()


def test_csv_defuses_formulas_and_tsv_is_verbatim(tmp_path):
    for name in ("p.csv", "p.tsv.gz"):
        predictions.write(tmp_path / name, [{"=a": ["-1+1", "@x"], "b": ["-1.5", -2.0]}, {"=a": ["a,b"], "b": [None]}])
    assert (tmp_path / "p.csv").read_text() == "'=a,b\n'-1+1,-1.5\n'@x,-2.0\n\"a,b\",\n"
    assert gzip.decompress((tmp_path / "p.tsv.gz").read_bytes()) == b"=a\tb\n-1+1\t-1.5\n@x\t-2.0\na,b\t\n"


def test_an_input_column_with_an_answers_name_is_not_lost():
    block = predictions.beside({"id": [1], "note": ["mine"]}, {"prediction": [0.5], "note": [None]})
    assert block == {"id": [1], "input_note": ["mine"], "prediction": [0.5], "note": [None]}


def test_predictions_may_not_land_on_or_among_the_inputs(tmp_path):
    (tmp_path / "in").mkdir(), (tmp_path / "in/a.csv").touch(), (tmp_path / "link").symlink_to(tmp_path / "in/a.csv")
    for source, target in (("in/a.csv", "link"), ("in", "in/a.csv"), ("in", "in/new.csv")):
        args = vars(parse("")) | {"predict": tmp_path / source, "predictions_path": tmp_path / target}
        with pytest.raises(InputError, match="overwrite"):
            output_path(Namespace(**args))


def test_memory_per_cpu_limits_a_job(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    CPU.require_memory(400 << 20, "this", "")
    with pytest.raises(InputError, match=r"but there are 0\.4"):
        CPU.require_memory(401 << 20, "this", "")


def test_a_hangup_that_nohup_ignores_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop.on_signals():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    finally:
        signal.signal(signal.SIGHUP, before)
