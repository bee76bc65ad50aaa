"""An odd value of any flag ends in a message and an exit status, and never in a traceback or an endless wait.

Each flag gets one seeded value. Set FLAT_TRAINERS_ALL_FLAG_VALUES to try every value, which takes some minutes.
"""

import importlib
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.helpers import QUICK_FLAGS, said, write
from tests.trainers import TRAINERS

pytestmark = pytest.mark.usefixtures("in_empty_folder")

NUMBERS = ["0", "1", "-1", "1e-300", "0.999999", "1e300", "2147483647", "9223372036854775807", "nan", "0-3", "0,0", ""]
WORDS = ["", "0", "2147483647", "missing", ".", "train.csv", "a,b", "\N{SNOWMAN} -", "x" * 300]
KNOWN_FAULTS = {  # values that once ended in a traceback are always tried
    "train_ads_mlp": ["--gpu_ids=0-3", "--rateOfLearning=1e300", "--batchSize=2147483647"],
    "train_autofis": ["--pair_eps=0", "--learning_rate=1e300"],
    "train_textnas": ["--embedding_path=missing", "--init_range=1e300"],
}


def odd_flags(script, every_value):
    chooser = random.Random(0)
    flags = list(KNOWN_FAULTS.get(script.__name__, []))
    for action in script.build_parser()._actions:
        if action.dest in ("help", "output_dir"):
            continue
        values = list(action.choices or (NUMBERS if action.type else WORDS))
        if action.nargs == "?":
            values = ["true", "false", "0-3"]
        if not every_value:
            values = [chooser.choice(values)]
        flags += [f"{action.option_strings[-1]}={value}" for value in values]
    return flags


@pytest.mark.parametrize("trainer", TRAINERS, ids=lambda trainer: trainer.name)
def test_an_odd_value_never_ends_in_a_traceback(trainer, capsys):
    script = importlib.import_module(trainer.name)
    rows = trainer.rows(0)[:40]
    write("train.csv", rows)
    write("test.csv", trainer.rows(1)[:10])
    usual = f"--output_dir out {trainer.data} {QUICK_FLAGS[trainer.name]} --stop_after_steps 2".split()
    for flag in odd_flags(script, os.environ.get("FLAT_TRAINERS_ALL_FLAG_VALUES")):
        shutil.rmtree("out", ignore_errors=True)
        print(flag)
        status = script.main([*usual, flag])
        errors = [line for line in said(capsys).splitlines() if line.startswith("error: ")]
        assert status in (0, 2, 3, 5, 75), flag
        assert len(errors) == (status in (2, 3, 5)), flag
        assert Path("train.csv").read_text().splitlines() == rows
