"""Every release must load the checkpoint in `format_2/`. Never edit it: a new format gets a fixture of its own.

Two gloo ranks saved `fill(make_model())`, in small blocks and files.
"""

import hashlib
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.checkpoint.support import MANIFEST, assert_same, read_manifest

FIXTURE = Path(__file__).parent / "format_2"
KEYS = [-(2**63), -1, 0, 2**32, 2**63 - 1]  # in the order of their age
WAITING = 77


def make_model(size=13, **placement):
    rule = te.Adagrad(0.5, initial_accumulator_value=0.25)
    return nn.ModuleDict(
        {
            "users": te.Embedding(size, 2, keys=te.Vocabulary(min_count=2), optimizer=rule, **placement),
            "served": te.Embedding(3, 2, keys=te.Vocabulary(evict=False)),
            "hashed": te.Embedding(5, 2, keys=te.Hashed(2**64 - 1), optimizer=rule, **placement),
        }
    )


def fill(model, rank=0):
    """Rank 0 brings all keys."""
    own = slice(0 if rank else None)
    for number, key in enumerate(KEYS):
        model.users.write_rows([key][own], torch.full((1, 2), number + 1.0)[own])
    model.users.write_rows(KEYS[own], torch.arange(10.0, 20.0).view(5, 2)[own], "accumulators")
    model.users(torch.tensor([WAITING])[own])
    model.served.write_rows([-5], [[7.0, 8.0]])
    model.hashed.write_rows([-5][own], torch.tensor([[3.0, 4.0]])[own])
    return model


def test_the_fixture_is_unchanged():
    assert read_manifest(FIXTURE)["version"] == 2
    assert (
        hashlib.sha256((FIXTURE / MANIFEST).read_bytes()).hexdigest()
        == "d90397fb8deb1e088b2140f804557deb52649383a81d6b314979a1b90d74731b"
    )


@pytest.mark.parametrize("size", [13, 6])
def test_the_fixture_loads(size):
    te.load(model := make_model(size), FIXTURE)
    assert model.users.keys().tolist() == KEYS
    assert_same(model.users.read_rows(KEYS), torch.arange(1.0, 6.0)[:, None].expand(5, 2))
    assert_same(model.users.read_rows(KEYS, "accumulators"), torch.arange(10.0, 20.0).view(5, 2))
    assert model.served(torch.tensor([-5, 5])).tolist() == [[7, 8], [0, 0]]
    assert model.hashed(torch.tensor([-5])).tolist() == [[3, 4]]
    # The waiting key kept its count, and the table its seed.
    assert model.users(torch.tensor(WAITING)).tolist() == [-0.9822635650634766, 0.3345612585544586]


def test_the_fixture_keeps_the_ages():
    with pytest.warns(UserWarning, match="no room for 2 of the 5 saved keys"):
        te.load(model := make_model(3), FIXTURE)
    assert model.users.keys().tolist() == KEYS[2:]
