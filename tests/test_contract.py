"""The promises of docs/batch-jobs.md, held against every trainer as a process."""

import csv
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from tests.launch import ROOT

EXTRAS = ["matplotlib", "onnx", "onnxscript", "openpyxl", "pyarrow", "rdkit", "tensorboard", "transformers", "yaml"]


def test_a_copy_runs_its_demo_without_extras_and_beats_the_baseline(bench):
    shutil.copytree(ROOT / "common", bench.folder / "common")
    bench.script = shutil.copy(ROOT / bench.script, bench.folder)
    job = bench.command("--threads 1", missing=EXTRAS).ends(0)
    assert "preset demo" in job.out.splitlines()[0] and not job.err
    bench.out = bench.folder / f"runs/{bench.trainer.name}-demo"
    score, baseline = (bench.summary()[part][bench.trainer.metric] for part in ("test", "baseline"))
    assert score > 1.1 * baseline if bench.trainer.higher_is_better else score < 0.9 * baseline

    bench.out.rename(bench.folder / "my run")  # the suggested commands can be pasted, whatever the folder's name
    report = bench.command("--threads 1 --output_dir 'my run'", missing=EXTRAS).ends(0).out
    suggested = [line for line in report.splitlines() if line.startswith("next: ")]
    assert suggested
    for line in suggested:
        bench.command(line.partition(".py ")[2], missing=EXTRAS).ends(0)
    (bench.folder / "my run").rename(bench.out)
    applied = bench.command(bench.trainer.apply)  # never with the demo's model
    if bench.trainer.reads_files:
        assert bench.trainer.data.split()[0] in applied.ends(2).err
    else:
        assert "the network that comes with" in applied.ends(0).out


def test_the_folder_is_as_documented(unbroken):
    summary, config = unbroken.summary(), json.loads((unbroken.out / "config.json").read_text())
    assert summary["status"] == "finished" and summary["seconds_per_step"] > 0 and summary["examples_per_second"] > 0
    for part in ("valid", "test", "baseline"):  # the closing lines give the same scores
        assert f"  {summary[part][unbroken.trainer.metric]:.4g} " in unbroken.job.out.replace("\n", " ")
    assert summary["test"]["rows"] > 0 and summary["test"][f"{unbroken.trainer.metric}_se"] >= 0
    assert config["settings"]["preset"] == "tuned" and config["versions"]["torch"]
    assert bool(config["data"]) == unbroken.trainer.reads_files
    assert all(
        {"format_version", "model", "settings", "encoders"} <= unbroken.load(name).keys()
        for name in ("best.pt", "checkpoint.pt")
    )
    assert (unbroken.out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert all(line in (unbroken.out / "log.txt").read_text() for line in unbroken.job.out.splitlines())
    assert "\r" not in unbroken.job.out + unbroken.job.err
    rows = unbroken.result()[1]  # only a model of the final stage and density can be the best
    rows = [row for row in rows if all(row.get(name) == rows[-1].get(name) for name in ("stage", "density"))]
    scores = [float(cell) for row in rows if (cell := row[f"valid_{unbroken.trainer.metric}"])]
    best = max(scores) if unbroken.trainer.higher_is_better else min(scores)
    assert unbroken.load("checkpoint.pt")["best"]["valid"][unbroken.trainer.metric] == pytest.approx(best)
    assert summary.get("network", summary)["valid"][unbroken.trainer.metric] == pytest.approx(best)


def test_stopping_and_resuming_changes_nothing(bench, unbroken):
    done = 0
    for steps in (1, 9, 13):
        bench.train(f"--stop_after_steps {steps}").ends(75)
        done += steps
        assert (bench.summary()["status"], bench.summary()["steps"]) == ("stopped", done)
    bench.train(missing=()).ends(0)
    assert bench.result() == unbroken.result()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP])
def test_a_signal_saves_and_stops(bench, number):
    job = bench.endless()
    job.send(number)
    job.send(number)
    assert number.name in job.ends(75).out
    assert bench.summary()["status"] == "stopped"
    assert bench.load("checkpoint.pt")["step"] == bench.summary()["steps"] > 0


def test_under_the_shortest_time_limit_a_run_still_gets_further(bench, unbroken):
    bench.train("--max_minutes 1e-9").ends(75)
    bench.train("--max_minutes 1e-9").ends(75)
    assert bench.summary()["status"] == "stopped"
    assert (
        bench.summary()["steps"] + (bench.load("checkpoint.pt")["validated"] == 0) == 2
    )  # some validate before a step
    bench.train().ends(0)
    assert bench.result() == unbroken.result()


def test_a_finished_run_only_reports_even_if_its_data_moved(finished):
    before = finished.files()
    (finished.folder / "train.csv").rename(finished.folder / "moved.csv")
    job = finished.train("--train_data moved.csv" * finished.trainer.reads_files).ends(0)
    assert "baseline" in job.out and "\nstep=" not in job.out and finished.files() == before


def test_more_epochs_extend_a_run_only_if_the_schedule_allows(finished):
    trainer = finished.trainer
    if trainer.fixed_schedule != "":
        assert "--init_from" in finished.train(f"{trainer.epochs} 6").ends(2).err
    if trainer.fixed_schedule is None:
        return
    finished.train(f"{trainer.fixed_schedule} {trainer.epochs} 3 --restart").ends(0)
    expected = finished.result()
    finished.train(f"{trainer.fixed_schedule} {trainer.epochs} 2 --restart").ends(0)
    finished.train(f"{trainer.fixed_schedule} {trainer.epochs} 3").ends(0)
    assert finished.result() == expected


def test_changed_settings_or_data_are_refused(finished):
    before, setting = finished.files(), finished.trainer.other_setting
    message = finished.train(setting).ends(2).err
    assert setting.split()[0] in message and "--restart" in message
    (finished.folder / "train.csv").write_text("\n".join(finished.trainer.rows(0)[:-1]))
    assert not finished.trainer.reads_files or "training data" in finished.train().ends(2).err
    assert finished.files() == before


def test_an_edit_to_the_script_or_anywhere_in_common_is_refused_unless_allowed(finished):
    shutil.copytree(ROOT / "common", finished.folder / "common")
    finished.script = shutil.copy(ROOT / finished.script, finished.folder)
    assert "CHANGED" not in finished.train().ends(0).err
    for name in (finished.script, "common/tables/text.py"):
        path = finished.folder / name
        original = path.read_text()
        path.write_text(original + "# edited\n")
        before = finished.files()
        job = finished.train().ends(2)
        assert all(way_out in job.err for way_out in ("--restart", "--output_dir", "--allow_edits"))
        assert "baseline" not in job.out and finished.files() == before
        assert "CHANGED" in finished.train("--allow_edits").ends(0).err
        path.write_text(original)


def test_restart_moves_only_the_runs_files_after_reading_init_from(finished):
    (finished.out / "notes.txt").write_text("mine")
    before, start = finished.files(), finished.load("best.pt")["model"]
    flags = "--restart --init_from out/best.pt --seed 1 --stop_after_steps 1"
    flags += " --rateOfLearning 0.01" * (finished.trainer.name == "train_ads_mlp")  # Adagrad's first step is this large
    finished.train(flags).ends(75)
    moved = {path.name: path.read_bytes() for path in (finished.out / "old-1").iterdir() if path.name != "log.txt"}
    assert moved == {name: content for name, content in before.items() if name not in ("notes.txt", ".lock")}
    name = max(start, key=lambda name: start[name].numel())
    now = finished.load("checkpoint.pt")["model"][name]
    assert torch.cosine_similarity(now.flatten(), start[name].flatten(), 0) > 0.9
    finished.train(flags, env={"SLURM_RESTART_COUNT": "1"}).ends(75)
    assert finished.summary()["steps"] == 2 and not (finished.out / "old-2").exists()


def test_other_peoples_files_are_not_overwritten(bench):
    bench.out.mkdir()
    (bench.out / "config.json").write_text("{}")
    assert "config.json" in bench.train("--restart").ends(2).err
    assert bench.files() == {"config.json": b"{}"}


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(bench, unbroken, damage):
    bench.train("--stop_after_steps 25 --checkpoint_seconds 0").ends(75)
    content = bytearray((bench.out / "checkpoint.pt").read_bytes())
    content[content.index(bench.load("checkpoint.pt")["random"].numpy().tobytes()) + 100] ^= 1
    (bench.out / "checkpoint.pt").write_bytes(content if damage == "flipped" else content[:1000])
    (bench.out / "best.pt").unlink()
    assert "checkpoint.previous.pt" in bench.train().ends(0).err
    assert bench.result() == unbroken.result()


def test_a_full_disk_keeps_the_last_checkpoint(bench, unbroken):
    bench.train("--stop_after_steps 12").ends(75)
    before = (bench.out / "checkpoint.pt").read_bytes()
    assert "could not write" in bench.train("--checkpoint_seconds 0", max_file_bytes=len(before) * 3 // 4).ends(5).err
    assert (bench.out / "checkpoint.pt").read_bytes() == before and not list(bench.out.glob("*.partial"))
    bench.train().ends(0)
    assert bench.result() == unbroken.result()
    assert "could not write" in bench.train("--output_dir train.csv/out").ends(5).err


def test_divergence_stops_with_advice_and_saves_nothing_bad(bench):
    assert "lower learning rate" in bench.train(f"{bench.trainer.diverging} --checkpoint_seconds 0").ends(3).err
    assert bench.summary()["status"] == "diverged"
    saved = list(bench.out.glob("*.pt"))
    assert saved  # the first step's weights are large, but finite
    for path in saved:
        assert all(tensor.isfinite().all() for tensor in bench.load(path.name)["model"].values())


def test_one_run_holds_a_folder(bench):
    first = bench.endless()
    try:
        assert "in use" in bench.train("--restart").ends(4).err
    finally:
        first.send(signal.SIGTERM)
    first.ends(75)


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--see 1", "--see"),
        ("--forcecuda", "--forcecuda"),
        ("--train_data absent.csv", "absent.csv|generated data"),
        ("--valid_fraction 1", "--valid_fraction"),
        ("--init_from train.csv", "train.csv"),
        ("--train_data=", "--train_data is empty"),
    ],
)
def test_bad_flags_give_one_line_that_names_them(bench, flags, named):
    (line,) = bench.train(flags).ends(2).err.splitlines()
    assert re.search(named, line)


def test_a_missing_extra_is_reported_before_training(bench):
    assert "pip install tensorboard" in bench.train("--tensorboard", missing=EXTRAS).ends(2).err
    assert not bench.out.exists()


@pytest.mark.parametrize("path, problem", [("p.xlsx", "workbooks are not written"), ("test.csv", "overwrite")])
def test_a_bad_place_for_predictions_is_refused_before_training(bench, path, problem):
    assert problem in bench.train(f"{bench.trainer.apply} --predictions_path {path}").ends(2).err
    assert not bench.out.exists()


def test_prediction_needs_only_the_folder(finished, unbroken):
    apply = f"{finished.trainer.apply} --output_dir out --predictions_path"
    if finished.trainer.reads_files:
        (finished.folder / "train.csv").unlink()
    job = finished.command(f"{apply} p.csv").ends(0)
    rows, lines = list(csv.reader((finished.folder / "p.csv").read_text().splitlines())), finished.trainer.rows(1)
    assert [row[0] for row in rows] == [line.split(",")[0] for line in lines] and "prediction" in rows[0]
    metric = finished.trainer.metric
    assert "best.pt" in job.out and "baseline" in job.out
    assert not finished.trainer.reads_files or f"{metric}={unbroken.summary()['test'][metric]:.5g}" in job.out
    for path in ("./test.csv", "out/checkpoint.pt", "out/metrics.csv"):
        assert "overwrite" in finished.command(f"{apply} {path}").ends(2).err


def test_observing_changes_nothing(bench, unbroken):
    job = bench.train("--silent --tensorboard --profile").ends(0)
    assert not job.out and not job.err and "Self CPU" in (bench.out / "log.txt").read_text()
    assert json.loads((bench.out / "trace.json").read_text())["traceEvents"]
    assert next((bench.out / "tensorboard").iterdir()).stat().st_size > 200
    assert bench.result() == unbroken.result()


def test_a_fresh_interpreter_survives_a_closed_pipe_and_shows_a_terminal_its_progress(bench):
    command = [sys.executable, ROOT / bench.script, *bench.flags.split(), bench.trainer.epochs, "100000"]
    reader, terminal = pty.openpty()
    process = subprocess.Popen(
        [*command, "--max_minutes", "1"], cwd=bench.folder, env={}, stdout=subprocess.PIPE, stderr=terminal
    )
    process.stdout.close()
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while b"steps/s" not in shown:
            shown += os.read(reader, 1000)
    process.terminate()
    assert process.wait() == 75 and b"steps/s" in shown, shown
    os.close(reader)
