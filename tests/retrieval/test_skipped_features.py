"""Features that are given as None."""

import pickle
import warnings

import pytest
import torch

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, sync
from tests.support.small import bags, flat

ONLY_USER = {"user": torch.tensor([1, 2]), "item": {"id": None, "tags": None}}
ONLY_TAGS = {"user": None, "item": {"id": None, "tags": bags([0, 1], [])}}


def towers(rule, device="cpu", **options):
    user, item = small.table("user"), small.table("item")
    features = {"user": te.FeatureConfig(user), "item": {"id": te.FeatureConfig(item), "tags": te.FeatureConfig(item)}}
    return te.TPUEmbedding(features, rule, device=device, **options)


@pytest.mark.parametrize("rule", [small.SGD, te.Adam(0.1, lazy_adam=False, weight_decay_factor=0.1), None])
def test_a_skipped_table_gets_no_gradient(device, rule):
    """The tables share a stack, or step every row, or are Parameters."""
    embedding = towers(rule, device)
    optimizer = te.EmbeddingOptimizer(embedding) if rule else torch.optim.SGD(embedding.parameters(), 0.1)
    activations = embedding(ONLY_TAGS)
    assert activations["user"] is None and activations["item"]["id"] is None
    activations["item"]["tags"].sum().backward()
    assert [one.grad is None for one in embedding.tables["user"].parameters()] == [True]
    optimizer.step()
    assert flat(activations["item"]["tags"]) == [3, 0]
    assert small.weights(embedding, "user") == small.ROWS and small.weights(embedding, "item") != small.ROWS


def test_towers_that_run_apart_step_together(device):
    embedding = towers(small.SGD, device)
    optimizer = te.EmbeddingOptimizer(embedding)
    (embedding(ONLY_USER)["user"] * embedding(ONLY_TAGS)["item"]["tags"]).sum().backward()
    optimizer.step()
    assert small.weights(embedding, "user") == [1, 1.7, 3, 4, 5, 6]
    assert small.weights(embedding, "item") == [0.8, 1.8, 3, 4, 5, 6]


def test_none_stands_for_a_branch_and_travels_in_a_batch():
    embedding = towers(small.SGD)
    batch = embedding.prepare({"user": torch.tensor([3]), "item": None}, {"user": None, "item": {"id": 1, "tags": 2}})
    activations = embedding(pickle.loads(pickle.dumps(batch)))
    assert flat(activations["user"]) == [4] and activations["item"] == {"id": None, "tags": None}


@pytest.mark.parametrize("backend", ["auto", pytest.param("sparsecore", marks=pytest.mark.xla)])
def test_the_queue(backend):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(?i:sparsecore)")
        embedding = towers(small.SGD, "cpu" if backend == "auto" else "xla", backend=backend)
    embedding.enqueue(ONLY_USER)
    activations = embedding.dequeue()
    ones = torch.ones_like(activations["user"])
    with pytest.raises(ValueError, match="'item/id' was given as None in this batch"):
        embedding.apply_gradients({"user": ones, "item": {"id": ones, "tags": None}})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No gradient")
        embedding.apply_gradients({**activations, "user": ones})
    assert small.weights(embedding, "user") == [1, 1.9, 2.9, 4, 5, 6] and small.weights(embedding, "item") == small.ROWS


@pytest.mark.parametrize("features", [None, {"user": None, "item": None}])
def test_at_least_one_must_be_given(features):
    with pytest.raises(ValueError, match="Every feature is None"):
        towers(small.SGD)(features)


@pytest.mark.xla
def test_compiles_stop():
    embedding = towers(small.SGD, "xla")
    optimizer = te.EmbeddingOptimizer(embedding)
    for step in range(5):
        if step == 2:
            counters = Counters()
        embedding({"user": None, "item": {"id": None, "tags": bags([0] * step, [1])}})["item"]["tags"].sum().backward()
        optimizer.step()
        sync()
    assert (counters.compiles, counters.fallbacks) == (0, [])
