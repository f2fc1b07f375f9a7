"""Runs the cases of `tests/golden/golden.json`, which TensorFlow computed, through the public API."""

import json
from pathlib import Path

import torch

import torch_tpu_embed as te
from tests.support.devices import sync

CASES = json.loads((Path(__file__).parents[1] / "golden" / "golden.json").read_text())
LOOKUPS, TRAININGS = CASES["lookup"], CASES["train"]


def assert_close(actual, expected):
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=1e-4, atol=1e-5)


def make_embedding(case, rule, **placement):
    tables = {
        name: te.TableConfig(len(t["values"]), len(t["values"][0]), t["values"], None, t["combiner"], name)
        for name, t in case["tables"].items()
    }
    features = {
        name: te.FeatureConfig(tables[f["table"]], f["max_sequence_length"], output_shape=f["output_shape"])
        for name, f in case["features"].items()
    }
    return te.TPUEmbedding(features, rule, **placement)


def _input(spec, values, dtype):
    if values is None:
        return None
    values = torch.tensor(values, dtype=dtype)
    if spec["kind"] == "ragged":
        return te.Ragged(values, spec["row_splits"])
    if spec["kind"] == "sparse":
        indices = torch.tensor(spec["indices"], dtype=torch.int64).reshape(-1, len(spec["shape"]))
        return torch.sparse_coo_tensor(indices.T, values, spec["shape"], check_invariants=True)
    return values


def make_inputs(specs):
    features = {name: _input(spec, spec["ids"], torch.int64) for name, spec in specs.items()}
    return features, {name: _input(spec, spec.get("weights"), torch.float32) for name, spec in specs.items()}


def check_lookup(case, rule=None, **placement):
    activations = make_embedding(case, rule, **placement)(*make_inputs(case["inputs"]))
    sync(placement.get("device"))
    for name, expected in case["expected"].items():
        assert_close(activations[name], expected)


def check_training(case, way, **placement):
    arguments, device = dict(case["optimizer"]), placement.get("device")
    embedding = make_embedding(case, getattr(te, arguments.pop("type"))(**arguments), **placement)
    optimizer = te.EmbeddingOptimizer(embedding)
    for step in case["steps"]:
        gradients = {name: torch.tensor(values).to(device) for name, values in step["gradients"].items()}
        if way == "autograd":
            activations = embedding(*make_inputs(step["inputs"]))
            sum((activations[name] * gradient).sum() for name, gradient in gradients.items()).backward()
            optimizer.step()
        else:
            embedding.enqueue(*make_inputs(step["inputs"]), training=True)
            embedding.dequeue()
            embedding.apply_gradients(gradients)
        sync(device)
    state = embedding.state_dict()
    for name, expected in case["expected"].items():
        actual = {"parameters": state[f"tables.{name}.weight"], **embedding.slots(name)}
        assert actual.keys() == expected.keys()
        for field, values in expected.items():
            assert_close(actual[field], values)
