"""Made-up click logs, and the scripts as processes."""

import os
import subprocess
import sys

import numpy as np

from tests.support.devices import ROOT

HEADER = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


def clicks(samples, seed=0):
    """Rows of 40 Python integers, of which a fifth of the features are None."""
    random = np.random.default_rng(seed)
    table = np.hstack(
        [
            random.integers(0, 2, (samples, 1)),
            random.integers(-2, 5000, (samples, 13)),
            random.integers(0, 2**32, (samples, 26)) >> random.integers(0, 32, (samples, 26)),
        ]
    ).astype(object)
    table[:, 1:][random.random((samples, 39)) < 0.2] = None
    return table.tolist()


def cells(rows, number="{}", category="{:08x}", missing=""):
    formats = [number] * 14 + [category] * 26
    return [[missing if value is None else form.format(value) for form, value in zip(formats, row)] for row in rows]


def text(table, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in table)


def launch(script, *flags, devices=1):
    environment = {**os.environ, "CPU_NUM_DEVICES": str(devices), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, str(ROOT / "scripts" / script), *map(str, flags)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run(script, *flags, devices=1, status=0):
    """The lines that a script prints: to stdout if it is to succeed, and otherwise to stderr."""
    process = launch(script, *flags, devices=devices)
    out, err = process.communicate()
    assert process.returncode == status and "Traceback" not in err, f"{out}\n{err}"
    return (err if status else out).splitlines()


def score(lines, name):
    label, _, number = lines[-1].rpartition(" ")
    assert label == name
    return float(number)
