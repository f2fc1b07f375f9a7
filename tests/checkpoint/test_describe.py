"""`describe` and its command."""

import shutil
import sys

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.checkpoint import test_format_1
from tests.checkpoint.support import Model, read_manifest, rewrite_manifest
from tests.checkpoint.test_extra import assert_identical
from torch_tpu_embed.__main__ import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["torch_tpu_embed", "describe", *map(str, arguments)])
        capsys.readouterr()
        return main(), *capsys.readouterr()

    return run


def data_files(path):
    manifest = read_manifest(path)
    return [path / manifest["folder"] / name for name in manifest["files"]]


def flip_last_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_it_reads_format_1():
    found = te.describe(test_format_1.FIXTURE)
    state = test_format_1.make_model().state_dict()
    assert found.shapes == {key: value.shape for key, value in state.items() if torch.is_tensor(value)}
    assert_identical(found.extra, te.load(test_format_1.make_model(), test_format_1.FIXTURE))
    assert "(not a dense tensor)" in str(found)


def test_the_command_prints_a_table(tmp_path, command):
    tables = {
        "users": te.Embedding(30, 4, optimizer=te.Adam(), keys=te.Vocabulary()),
        "a\x1b[2J": te.Embedding(5, 2, keys=te.Hashed(7), dtype=torch.bfloat16),
    }
    te.save(nn.ModuleDict(tables), tmp_path, {"step": 3, "long": 10**5000, "dense": {"state": torch.zeros(9, 9)}})
    status, out, _ = command(tmp_path)
    size = sum(file.stat().st_size for file in data_files(tmp_path))
    assert status == 0 and out.splitlines() == [
        f"{tmp_path}: {size:,} bytes in {len(data_files(tmp_path))} files",
        "key                shape    dtype     rule  slots                keys",
        "users.weight       [30, 4]  float32   Adam  momenta, velocities  Vocabulary",
        "'a\\x1b[2J.weight'  [5, 2]   bfloat16                             Hashed(seed=7)",
        "extra: {'dense': {'state': <Tensor [9, 9]>}, 'long': <int of 16610 bits>, 'step': 3}",
    ]


def test_verify_names_every_damaged_file_and_no_other(tmp_path, command):
    te.save(Model(), tmp_path, {"step": 3})
    status, out, _ = command(tmp_path, "--verify")
    assert status == 0 and out.endswith("Every file matches its checksum.\n")
    flipped, missing, longer, *sound = data_files(tmp_path)
    flip_last_bit(flipped)
    assert command(tmp_path)[0] == 0  # It reads no table.
    missing.unlink()
    longer.write_bytes(longer.read_bytes() + b" ")
    status, out, error = command(tmp_path, "--verify")
    assert (status, out) == (1, "") and sound and not any(str(file) in error for file in sound)
    for line, file, problem in zip(error.splitlines(), (flipped, missing, longer), ("does not", "is missing", "has")):
        assert f"{file} {problem}" in line


def test_damage_to_what_it_reads_is_an_error(tmp_path, command):
    path = shutil.copytree(test_format_1.FIXTURE, tmp_path / "run")
    for file in data_files(path):
        flip_last_bit(file)
    with pytest.raises(ValueError, match="safetensors does not match its checksum"):
        te.describe(path)
    te.save(nn.Linear(1, 1), path)
    rewrite_manifest(path, lambda manifest: manifest["model"].update(weight={"tensor": 99}))
    with pytest.raises(ValueError, match="damaged: .* names an array that it does not list"):
        te.describe(path)
    status, _, error = command(tmp_path / "nothing", "--verify")
    assert status == 1 and error.startswith("There is no checkpoint in")
