"""Importing a script, making its model and loading a run leave the caller's process as it was."""

import pytest

from tests.launch import ROOT, Job

CALLER = """
import csv, importlib, os, signal, sys
import numpy, torch
from rdkit import rdBase
from torch.nn.modules import module
from torch.optim import optimizer as optimizers
sys.path.insert(0, {root!r})

def state():
    hooks = [optimizers._global_optimizer_pre_hooks, module._global_forward_hooks, module._global_forward_pre_hooks]
    return {{
        "hooks": [len(own) for own in hooks],
        "csv": csv.field_size_limit(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.deterministic],
        "random": [torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()],
        "rdkit": rdBase.LogStatus(),
        "numpy": numpy.geterr(),
        "environment": dict(os.environ),
    }}

before = state()
model = importlib.import_module({name!r}).load("out")
(model.fit("train.csv") if hasattr(model, "fit") else model).predict("test.csv")
print([name for name, value in state().items() if value != before[name]])
"""


@pytest.mark.usefixtures("finished")
def test_nothing_global_changes(bench):
    caller = bench.folder / "caller.py"
    caller.write_text(CALLER.format(root=str(ROOT), name=bench.trainer.name))
    assert Job(caller, cwd=bench.folder).ends(0).out == "[]\n"
