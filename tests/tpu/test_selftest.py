"""The self-test. Its verdict on step time depends on the machine, so no test relies on that line's."""

import re
import subprocess
import sys

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import ROOT
from torch_tpu_embed._tpu import selftest

WITHOUT_XLA = (
    "import runpy, sys; sys.modules['torch_xla'] = None; runpy.run_module('torch_tpu_embed', None, '__main__')"
)


def _verdicts(*command):
    done = subprocess.run([sys.executable, *command, "selftest"], cwd=ROOT, capture_output=True, text=True)
    verdicts = {title: verdict for verdict, title in re.findall(r"^(pass|skip|FAIL)  (.*?):", done.stdout, re.M)}
    assert verdicts.keys() == selftest._CHECKS.keys(), done.stdout + done.stderr
    assert f"torch {torch.__version__.split('+')[0]}" in done.stdout
    assert done.returncode == ("FAIL" in verdicts.values())
    assert "ms at 500,000 rows" in done.stdout
    return verdicts


@pytest.mark.xla
def test_it_passes_on_xla():
    verdicts = list(_verdicts("-m", "torch_tpu_embed").values())
    assert verdicts[:4] == ["pass"] * 4 and verdicts[-1] != "FAIL"


def test_it_runs_without_torch_xla():
    assert list(_verdicts("-c", WITHOUT_XLA).values())[:4] == ["pass", "pass", "skip", "skip"]


@pytest.mark.parametrize("wrong", [lambda rows: rows, lambda rows: rows * torch.nan, lambda rows: 1 / 0])
def test_a_wrong_update_fails_it(monkeypatch, capsys, wrong):
    monkeypatch.setattr(te.Adagrad, "_step", lambda self, rows, slots, gradient, rate: (wrong(rows), slots))
    monkeypatch.setattr(selftest, "_find_device", lambda: (torch.device("cpu"), "cpu"))
    monkeypatch.delitem(selftest._CHECKS, "step time")
    assert not selftest.selftest()
    assert re.findall("^FAIL  (.*?):", capsys.readouterr().out, re.M) == [
        "results for host ids",
        "results for device ids",
    ]
