"""XLA's step boundary and counters, and child processes for tests that need a runtime of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def sync(device="xla"):
    """Ends a step, if `device` is XLA."""
    if str(device).startswith("xla"):
        import torch_xla
        import torch_xla.core.xla_model as xm

        torch_xla.sync(wait=True)
        xm.wait_device_ops()


class Counters:
    """What XLA has done since this was made."""

    def __init__(self):
        import torch_xla.debug.metrics as metrics

        sync()
        metrics.clear_all()
        self._metrics = metrics

    def _count(self, name):
        return (self._metrics.metric_data(name) or [0])[0]

    @property
    def compiles(self):
        return self._count("CompileTime")

    @property
    def executions(self):
        import torch_xla.core.xla_model as xm

        # XLA counts an execution in a callback, which may run after its result has been read.
        xm.wait_device_ops()
        return self._count("ExecuteTime") + self._count("ExecuteReplicatedTime")

    @property
    def fallbacks(self):
        return [name for name in self._metrics.counter_names() if name.startswith("aten::")]


def run_child(function, *arguments, devices=1, timeout=800, **environment):
    """Calls a module-level test function in a new process, and returns what it printed.

    SPMD mode, the device count and XLA's flags are fixed for the life of a process.
    """
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    code = f"import {module} as module; module.{function.__name__}(*{arguments!r})"
    variables = {**os.environ, "CPU_NUM_DEVICES": str(devices), **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-20000:]}"
    return done.stdout
