"""Every release must load the checkpoint in `format_1/`. Never edit it: a new format gets a fixture of its own.

Two gloo ranks saved `make_model(filled=True)` with `EXTRA`, in small blocks and files.
"""

import hashlib
import math
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torch_tpu_embed as te
from tests.checkpoint.support import MANIFEST, assert_same, read_manifest, snapshot
from tests.checkpoint.test_extra import assert_identical
from torch_tpu_embed._modules.table_module import table_ref

FIXTURE = Path(__file__).parent / "format_1"

RULES = {
    "SGD": (te.SGD, []),
    "Adagrad": (te.Adagrad, ["accumulators"]),
    "AdagradMomentum": (te.AdagradMomentum, ["accumulators", "momenta"]),
    "Adam": (te.Adam, ["momenta", "velocities"]),
    "FTRL": (te.FTRL, ["accumulators", "linears"]),
    "../row wise": (te.RowwiseAdagrad, ["accumulators"]),
}
DTYPES = "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64 uint16 uint32 uint64"
DTYPES += " complex64 complex128 float8_e4m3fn float8_e5m2"

VERSIONED = OrderedDict(b=1, a=2)
VERSIONED._metadata = OrderedDict({"": {"version": 2}})
EXTRA = {
    "scalars": [None, True, 7, -(2**70), 1.0, 0.1, math.inf, -math.inf, math.nan, "é", b"\x00\xff"],
    3: [(1, [2]), {(4, "x"): None}, VERSIONED, Counter([5, 5]), {6}, torch.Size([2, 3])],
    "tensors": [torch.tensor(1.5), torch.zeros(2, 0), torch.eye(2).to_sparse()],
    "dtypes": [torch.arange(4.0).reshape(2, 2).to(getattr(torch, name)) for name in DTYPES.split()],
    "numpy": [np.arange(3, dtype=np.uint32), np.float64(0.25)],
}


class Notes(nn.Module):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def counting(shape, start):
    return torch.arange(start, start + math.prod(shape), dtype=torch.float32).reshape(shape)


def make_model(filled=False, **placement):
    features = {
        name: te.FeatureConfig(te.TableConfig(37 if name == "Adagrad" else 3, 2, None, rule(0.5), name=name))
        for name, (rule, _) in RULES.items()
    }
    model = nn.ModuleDict({"embedding": te.TPUEmbedding(features, **placement), "notes": Notes()})
    for name in ("first", "tied"):
        model[name] = te.Embedding(1, 3, dtype=torch.bfloat16, optimizer=te.SGD(lambda: 0.5), **placement)
    model.tied.weight = model.first.weight
    model.update({"plain": te.Embedding(150, 2), "conv": nn.Conv1d(2, 3, 4), "norm": nn.BatchNorm1d(2)})
    if filled:
        state = {key: value for key, value in model.state_dict().items() if key != "notes._extra_state"}
        state = {key: counting(value.shape, len(key)) for key, value in state.items()}
        model.load_state_dict({**state, "tied.weight": state["first.weight"], "notes._extra_state": {"epoch": 4}})
        for number, (name, (_, slots)) in enumerate(RULES.items()):
            table = table_ref(model.embedding.tables[name]).stored_table
            table.write({slot: counting(table.shapes()[slot], 100 * i + number) for i, slot in enumerate(slots, 1)})
            table.rate.group.update(lr=0.125 * (number + 1), initial_lr=0.5)
    return model


def test_the_fixture_is_unchanged():
    assert (
        hashlib.sha256((FIXTURE / MANIFEST).read_bytes()).hexdigest()
        == "608567a7e1d230e326abf443274b02f97327992f469ad86d5e31c17b8f1aeafe"
    )


def test_the_fixture_loads(device):
    model = make_model().to(device)
    extra = te.load(model, FIXTURE)
    assert_identical(extra, EXTRA)
    assert extra[3][2]._metadata == VERSIONED._metadata
    assert_same(snapshot(model), snapshot(make_model(filled=True)))
    assert model.notes.notes == {"epoch": 4}
    assert_same(model.embedding.slots("Adagrad")["accumulators"].cpu(), counting((37, 2), 101))
    assert table_ref(model.embedding.tables["Adam"]).stored_table.rate.saved() == {"lr": 0.5, "initial_lr": 0.5}


@pytest.mark.parametrize("is_fresh", [False, True], ids=["fixture", "fresh"])
def test_json_and_safetensors_are_enough_to_read_a_checkpoint(is_fresh, tmp_path):
    model, folder = make_model(filled=True), tmp_path if is_fresh else FIXTURE
    te.save(model, tmp_path)
    manifest = read_manifest(folder)
    for key in ("embedding.tables.Adagrad.weight", "plain.weight", "conv.weight"):
        array = manifest["arrays"][number := manifest["model"][key]["tensor"]]
        matrix = torch.zeros(array["shape"]).flatten(0, -2)
        for name, first, rows in array["chunks"]:
            tensors = safetensors.torch.load_file(folder / manifest["folder"] / name)
            matrix[first :: array["stride"]][:rows] = tensors[f"{number}/{first}"]
        assert_same(matrix.reshape(array["shape"]), model.state_dict()[key])
