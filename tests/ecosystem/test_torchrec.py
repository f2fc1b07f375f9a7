"""Runs `against_torchrec.py` in a process of its own, since importing TorchRec replaces methods of `torch.Tensor`."""

import subprocess
import sys

import pytest

from tests.support.devices import ROOT


@pytest.mark.torchrec
@pytest.mark.xla
def test_against_the_real_torchrec():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/ecosystem/against_torchrec.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-20000:] + done.stderr[-4000:]
