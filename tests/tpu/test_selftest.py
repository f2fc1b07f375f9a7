"""The self-test. Its verdict on step time depends on the machine, so no test relies on that line's."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import ROOT, run_child
from torch_tpu_embed import __main__ as command_line
from torch_tpu_embed._tpu import selftest, worker

PARENT = """
import runpy, sys
try:
    runpy.run_module("torch_tpu_embed", None, "__main__")
finally:
    print("The parent has torch-xla:", bool(sys.modules.get("torch_xla")))
"""


def verdicts_in(output):
    return {title: verdict for verdict, title in re.findall(r"^(pass|skip|FAIL)  (.*?):", output, re.M)}


def run_command(**variables):
    command, environment = [sys.executable, "-c", PARENT, "selftest"], {**os.environ, **variables}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    verdicts = verdicts_in(done.stdout)
    assert verdicts.keys() == selftest._CHECKS.keys(), done.stdout + done.stderr
    assert f"torch {torch.__version__.split('+')[0]}" in done.stdout
    assert done.returncode == ("FAIL" in verdicts.values())
    assert "ms at 500,000 rows" in done.stdout
    assert "The parent has torch-xla: False" in done.stdout
    del verdicts["step time"]
    return list(verdicts.values())


@pytest.mark.xla
def test_it_passes_on_xla_and_skips_the_emulated_sparsecore():
    assert run_command() == ["pass", "pass", "pass", "pass", "skip"]


def test_it_runs_without_torch_xla(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch_xla'] = None")
    assert run_command(PYTHONPATH=str(tmp_path)) == ["pass", "pass", "skip", "skip", "skip"]


@pytest.mark.parametrize("wrong", [lambda rows: rows, lambda rows: rows * torch.nan, lambda rows: 1 / 0])
def test_a_wrong_update_fails_it(monkeypatch, wrong):
    monkeypatch.setattr(te.Adagrad, "_step", lambda self, rows, slots, gradient, rate: (wrong(rows), slots))
    monkeypatch.setattr(selftest.machine, "open_device", lambda: torch.device("cpu"))
    assert [selftest._run(f"results for {kind} ids")[0] for kind in ("host", "device")] == ["FAIL", "FAIL"]


def check_sparsecore_on_four_chips():
    """Only the self-test is told of a TPU, so the backend still emulates the ops."""
    real = selftest.adapter

    class OnTpu:
        def __getattr__(self, name):
            return (lambda: "v5p") if name == "tpu_generation" else getattr(real, name)

    selftest.adapter = OnTpu()
    print(selftest._run("SparseCore"), real.is_spmd())


@pytest.mark.jax
@pytest.mark.exhaustive
def test_sparsecore_is_checked_on_a_mesh_where_there_are_several_chips():
    output = run_child(check_sparsecore_on_four_chips, devices=4)
    assert "('pass', 'the ops match the emulation, on a mesh of 4 chips') True" in output


# A child that holds a lock as a process holds a TPU. It loads only the worker's module, so it starts at once.
CHILD = """
import ctypes, fcntl, os, resource, runpy, signal, sys, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
device = open({lock!r}, "w")
fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)

def answer(title):
    if title == {title!r}:
        os.write(2, b"last words \\xff\\n")
        {fault}
    os.write(2, b"noise with no line end")
    return "pass", "fine"

runpy.run_path({module!r})["serve"](answer)
"""

FAULTS = {
    "hang": ("ctypes.PyDLL(None).sleep(100)", r"no result within 1 s\n +last words .*in answer"),
    "freeze": ("os.kill(os.getpid(), signal.SIGSTOP)", r"no result within 1 s\n +last words"),
    "flood": (
        "while True: print('more'); time.sleep(0.001)",
        r"no result within 1 s\n +last words .*\.\.\..*in answer",
    ),
    "abort": ("os.abort()", r"ended with status -6\n +last words .*in answer"),
    "exit": ("sys.exit(0)", r"ended with status 0\n +last words"),
}


@pytest.fixture
def use_child(monkeypatch, tmp_path):
    def use(title, fault):
        code = CHILD.format(lock=str(tmp_path / "device"), title=title, fault=fault, module=worker.__file__)
        monkeypatch.setattr(selftest, "_CHILD", [sys.executable, "-c", code])
        monkeypatch.setattr(worker, "_GRACE_SECONDS", 1)

    return use


@pytest.mark.parametrize("kind", FAULTS)
def test_a_check_that_hangs_or_dies_fails_with_its_output_and_the_rest_run(kind, use_child, capsys):
    use_child("compiles", FAULTS[kind][0])
    assert not selftest.selftest(1)
    output = capsys.readouterr().out
    assert verdicts_in(output) == dict.fromkeys(selftest._CHECKS, "pass") | {"compiles": "FAIL"}
    assert re.search(f"FAIL  compiles: [a-z ]*{FAULTS[kind][1]}", output, re.DOTALL), output
    assert output.endswith("1 of 6 checks failed.\n") and output.count("\n") < 100


def test_a_device_that_does_not_open_ends_it(use_child, capsys):
    use_child("device", "os.abort()")
    assert not selftest.selftest(1)
    output = capsys.readouterr().out
    assert verdicts_in(output) == {"device": "FAIL"} and "last words" in output and "did not open" in output


def test_a_child_that_hangs_as_it_exits_is_ended(use_child):
    use_child("step time", "import atexit; atexit.register(time.sleep, 100)")
    start = time.monotonic()
    assert selftest.selftest(5) and time.monotonic() - start < 15


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_the_time_limit_is_a_positive_number(seconds, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torch_tpu_embed", "selftest", f"--timeout={seconds}"])
    with pytest.raises(SystemExit):
        command_line.main()
    assert f"seconds above 0 and up to 86400, not '{seconds}'" in capsys.readouterr().err
