"""Made-up click logs, a tiny DLRM, and the scripts as processes."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import torch
from dlrm import planted
from dlrm.model import DLRM
from dlrm.sizes import SMALL
from training import runtime
from training.rows import in_batches, split
from training.trainer import Trainer

from tests.support.devices import ROOT

HEADER = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
TINY = dataclasses.replace(
    SMALL.capped(300), bags=(1,) * 24 + (3, 3), bottom=(8, 4), cross_layers=1, top=(8, 1), batch_size=32
)


def dlrm_trainer(sizes=TINY, device="cpu", shard=False, where=None):
    where = where or runtime.start(device, shard=shard)
    torch.manual_seed(0)
    model = DLRM(sizes, where.device, where.mesh, where.group)
    return Trainer(model, model.dense_optimizer(), where, sizes.batch_size)


def batches(samples, size=TINY.batch_size, *, seed=0, held_out=False):
    return in_batches(split(planted.read(samples, seed), held_out=held_out), size)


def logits(trainer):
    return np.concatenate([logits for _, logits in trainer.predict(batches(500, held_out=True))])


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


def launch(script, *flags, devices=1, launcher=(), **variables):
    """`launcher` has the interpreter's arguments that come before the script."""
    environment = {**os.environ, "CPU_NUM_DEVICES": str(devices), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, str(ROOT / "scripts" / script), *map(str, flags)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment | variables, stdout=pipe, stderr=pipe, text=True)


def finish(process, status=0):
    """The lines that a script prints: to stdout if it is to succeed, and otherwise to stderr."""
    out, err = process.communicate()
    assert process.returncode == status and "Traceback" not in err, f"{out}\n{err}"
    return (err if status else out).splitlines()


def run(script, *flags, devices=1, status=0):
    return finish(launch(script, *flags, devices=devices), status)


def score(lines, name):
    label, _, number = lines[-1].rpartition(" ")
    assert label == name
    return float(number)
