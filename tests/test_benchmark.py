"""The `benchmark` command, on tables so small that only its table is checked, and never its times."""

import importlib.util
import sys

import pytest
import torch

from torch_tpu_embed import __main__ as command_line
from torch_tpu_embed._benchmark import command, contenders, race
from torch_tpu_embed._benchmark.workloads import Workload

SMALL = {"onehot": Workload((3, 5000), 8, 1, ragged=False), "multihot": Workload((5000,), 8, 3, ragged=True)}


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(command, "WORKLOADS", SMALL)
        monkeypatch.setattr(sys, "argv", ["torch_tpu_embed", "benchmark", "--steps=1", "--max-rows=50", *arguments])
        status, text = command_line.main(), capsys.readouterr().out
        return status, text, [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")][1:]

    return run


def test_it_prints_a_row_for_each_workload_and_peer(run, device):
    status, text, rows = run(f"--device={device}")
    peers = ["nn.EmbeddingBag", *["FBGEMM, on the host"] * bool(importlib.util.find_spec("fbgemm_gpu"))]
    assert status == 0 and f"Device: {device}" in text and "at most 50 rows" in text
    assert ("add --device cpu" in text) == ("not a TPU" in text)
    assert [row[:2] for row in rows] == [[name, peer] for name in SMALL for peer in peers]
    assert all(float(row[4]) > 0 for row in rows)


def test_a_race_that_fails_is_reported_and_the_rest_run(run, monkeypatch):
    monkeypatch.setattr(contenders, "RATE", 0.5)  # The peers now train to other weights.
    status, _, rows = run("--device=cpu")
    assert status == 1 and {row[0] for row in rows} == set(SMALL)
    assert all("not close" in row[2] and row[-1].endswith("failed") for row in rows)


def test_contenders_that_train_nothing_are_refused():
    idle = [contenders.Ours(SMALL["onehot"], "cpu") for _ in range(2)]
    for one in idle:
        one.optimizer.step = lambda: None
    with pytest.raises(RuntimeError, match="did not move"):
        race.race(*idle, SMALL["onehot"], 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_device_is_named(run):
    status, text, _ = run("--device=cuda")
    assert status == 1 and "no CUDA device" in text


@pytest.mark.parametrize("option", ["--steps=0", "--max-rows=-1", "--steps=many"])
def test_a_bad_count_is_named(run, option, capsys):
    with pytest.raises(SystemExit):
        run(option)
    assert f"not {option.split('=')[1]!r}" in capsys.readouterr().err
