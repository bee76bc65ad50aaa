"""A resume never mixes its run with side files or settings that have changed."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import train_ads_mlp
import train_autofis
import train_graph
import train_textnas
from common import checkpoint
from tests.helpers import GOLDEN, load, runner, write
from tests.trainers import click_rows, sentence_rows

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def vectors(version):
    write("side.npy", [f"great 1 2 {version}"])
    data = write("texts.csv", sentence_rows(0))
    return runner(train_textnas), f"--train_data {data} --child_num_layers 3 --embedding_path side.npy"


def pairs(version):
    np.save("side.npy", [1, 0, version])
    data = write("log.csv", click_rows(0))
    return runner(train_autofis), f"--train_data {data} --stage 1 --comb_mask side.npy"


def label_scale(version):
    folder = GOLDEN / "graph/preprocessed"
    meta = pickle.loads((folder / "QM8_meta.p").read_bytes())
    meta["std"] = meta["std"] * (1 + version)
    Path("side.npy").write_bytes(pickle.dumps(meta))
    config = GOLDEN / "graph/tiny_lanczos_net.yaml"
    return runner(train_graph), f"-c {config} --data_path {folder} --max_epoch 9 --meta_data_path side.npy"


@pytest.mark.parametrize("prepare", [vectors, pairs, label_scale])
def test_other_content_in_a_side_file_refuses_a_resume(prepare, capsys):
    run, flags = prepare(0)
    flag = flags.split()[-2]
    flags += " --stop_after_steps 1"
    run(flags, 75)
    prepare(1)
    run(flags, 2)
    assert f"other content in {flag}" in capsys.readouterr().err
    prepare(0)
    assert run(flags, 75)["steps"] == 2
    prepare(1)
    assert run(f"{flags} --restart", 75)["steps"] == 1


def test_a_run_resumes_without_the_side_file_or_without_a_record_of_it():
    run, flags = vectors(0)
    flags += " --stop_after_steps 1"
    run(flags, 75)
    Path("side.npy").unlink()
    assert run(flags, 75)["steps"] == 2

    saved = load("checkpoint.pt")
    del saved["state"]["content of embedding_path"]  # the first runs of format 1 have none
    checkpoint.save(Path("out/checkpoint.pt"), saved)
    vectors(1)
    assert run(flags, 75)["steps"] == 3


def test_a_refusal_shows_values_as_they_are_typed(capsys):
    run = runner(train_ads_mlp)
    flags = f"--train_data {write('log.csv', click_rows(0))} --stop_after_steps 1"
    run(f"{flags} --hidden 8,4", 75)
    run(f"{flags} --hidden 8 --shuffle false", 2)
    assert "--hidden (was 8,4, now 8), --shuffle (was true, now false)" in capsys.readouterr().err
