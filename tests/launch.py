"""Runs a script in a process of its own, forked from a server that has already paid for the large imports."""

import ctypes
import gc
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORKS = multiprocessing.get_context("forkserver")
PLOTTING = ["matplotlib.figure", "matplotlib.backends.backend_agg"]
FORKS.set_forkserver_preload(["torch", "torch._dynamo", "torch.utils.tensorboard", "rdkit.Chem.AllChem", *PLOTTING])


def _obey_permissions():
    """Root may write anywhere, unless it gives up its capabilities."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0


def _as_main(script, flags, cwd, outputs, env, max_file_bytes, missing, unprivileged):
    gc.freeze()  # or collecting garbage would copy every page of the server's
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    os.chdir(cwd)
    sys.dont_write_bytecode = False  # or each process might compile common/ again
    os.environ.update(env)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may be running under nohup
    if max_file_bytes:  # stands in for a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    if unprivileged:
        _obey_permissions()
    sys.modules.update(dict.fromkeys(missing))
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script), *flags]
    runpy.run_path(str(script), run_name="__main__")


class Job:
    """`missing` names packages that are to seem not installed."""

    def __init__(self, script, *flags, cwd, env=(), max_file_bytes=0, missing=(), unprivileged=False):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._outputs:
            path.touch()
        arguments = (
            ROOT / script,
            [*map(str, flags)],
            cwd,
            self._outputs,
            dict(env),
            max_file_bytes,
            missing,
            unprivileged,
        )
        self.process = FORKS.Process(target=_as_main, args=arguments)
        self.process.start()

    @property
    def out(self):
        return self._outputs[0].read_text()

    @property
    def err(self):
        return self._outputs[1].read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert (self.process.is_alive() and time.monotonic() < deadline) or condition(), self.out + self.err
            time.sleep(0.002)

    def send(self, number):
        os.kill(self.process.pid, number)

    def ends(self, *statuses):
        self.process.join(300)
        self.process.kill()
        assert self.process.exitcode in statuses, f"status {self.process.exitcode}\n{self.out}{self.err}"
        assert "Traceback" not in self.err
        return self
