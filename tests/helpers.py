"""For tests that call a script's main in this process, in an empty working directory."""

import csv
import json
from pathlib import Path

import pytest
import torch

import train_ads_mlp
from common import clicks
from common.run import Run
from common.upstream import ads_trainer

GOLDEN = Path(__file__).parent / "golden"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def write(name, lines):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def runner(script):
    """A function that runs the script with its folder in `out`, and returns the summary if there is one."""

    def run(flags, status=0):
        assert script.main(["--output_dir", "out", *flags.split()]) == status
        return json.loads(path.read_text()) if (path := Path("out/summary.json")).exists() else None

    return run


def table(name="out/predictions.csv"):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def column(name="prediction", path="out/predictions.csv"):
    return [float(row[name]) for row in table(path)]


def load(name="best.pt"):
    return torch.load(Path("out", name), weights_only=True)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


QUICK_FLAGS = {
    "train_autoencoder": "--hidden_layers 8 --num_epochs 1",
    "train_ads_mlp": "--hidden 8 --maxEpoch 1 --epochSize 320",
    "train_autofis": "--width 8 --epochs 1 --validations 1",
    "train_textnas": "--child_out_filters 8 --num_epochs 1",
    "train_graph": "--num_layer 2 --max_epoch 1",
    "train_gp": "--att1_hidden_dim 8 --num_sets 16 --subsample_size 2 --sample_size 1 --max_epoch 1",
}


def quick(script):
    """A runner for tests that are about the input, and so train a tiny model briefly."""
    run = runner(script)
    return lambda flags, status=0: run(f"{QUICK_FLAGS[script.__name__]} {flags}", status)


def click_data(flags):
    """The data that train_ads_mlp.py would train on."""
    args = train_ads_mlp.build_parser().resolve(flags)
    run = Run(args, "test", __file__, write=bool(args.output_dir))
    return ads_trainer.load(args, run) if args.loaderConfig else clicks.load(args, run)


def said(capsys):
    """All that was printed since the last call."""
    return "".join(capsys.readouterr())
