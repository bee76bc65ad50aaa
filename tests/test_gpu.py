"""Every trainer on a GPU. The golden tests also run there."""

import pytest
import torch

from tests.helpers import NEEDS_GPU

pytestmark = NEEDS_GPU
TWO_DEVICES = "--gpu_ids 0,1" if torch.cuda.device_count() > 1 else "--gpu_ids 0,0"


@pytest.mark.parametrize("flags", ["", "--amp", TWO_DEVICES, f"--amp {TWO_DEVICES}"])
def test_a_run_moves_between_devices(bench, unbroken, flags):
    on_gpu, metric = f"--forcecpu false --forcecuda {flags}", bench.trainer.metric
    assert "device: cpu" not in bench.train(f"{on_gpu} --stop_after_steps 9").ends(75).out
    bench.train(f"{flags} --stop_after_steps 9").ends(75)
    bench.train(on_gpu).ends(0)
    assert bench.summary()["test"][metric] == pytest.approx(unbroken.summary()["test"][metric], rel=0.3)
    assert b"cuda:" not in (bench.out / "checkpoint.pt").read_bytes()  # a tensor is stored with its device
    for where in ("--forcecpu", "--forcecuda"):
        bench.command(f"{bench.trainer.apply} --output_dir out {where}").ends(0)
