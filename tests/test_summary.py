"""`summary` and the profiler's spans."""

import itertools
import json
import sys

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, sync

BATCH = {
    "a": small.bags([1, 1, 700], [2]),
    "also_a": torch.tensor([2, -1]),
    "b": torch.tensor([0, 0]),
    "c": torch.tensor([[1, 2, 3]]),
}


def make(device="cpu"):
    a, b = te.TableConfig(600, 4, name="a"), te.TableConfig(200, 4, name="b")
    features = {
        "a": te.FeatureConfig(a, invalid_ids="drop"),
        "also_a": te.FeatureConfig(a, padding_id=-1),
        "b": te.FeatureConfig(b),
        "c": te.FeatureConfig(te.TableConfig(10, 8, optimizer=te.RowwiseAdagrad(), name="c", dtype=torch.bfloat16)),
    }
    return te.TPUEmbedding(features, te.Adagrad(), device=device)


def column(model, key):
    return {name: figures.get(key) for name, figures in te.summary(model).tables.items()}


def test_it_describes_each_table_and_its_last_lookup(device):
    embedding = make(device)
    assert column(embedding, "ids") == {"a": 0, "b": 0, "c": 0}
    for _ in range(2):
        embedding(BATCH)
    tables = te.summary(embedding).tables
    expected = {"rows": 600, "dim": 4, "rule": "Adagrad", "shards": 1, "stack": 0}
    assert tables["a"].items() >= (expected | {"ids": 4, "distinct_rows": 2, "dropped_ids": 2}).items()
    assert tables["b"].items() >= {"stack": 0, "ids": 2, "distinct_rows": 1, "dropped_ids": 0}.items()
    assert tables["c"].items() >= {"stack": 1, "rule": "RowwiseAdagrad", "ids": 3, "distinct_rows": 3}.items()
    assert tables["a"]["device"].startswith(device) and (tables["a"]["kernels"] == "xla") == (device == "xla")
    assert ("capacity" in tables["a"]) == (device == "xla") and "busiest_shard" not in tables["a"]
    assert {type(value) for figures in tables.values() for value in figures.values()} == {int, str}
    assert json.loads(json.dumps(tables)) == tables


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_bytes_count_weights_and_slots(place):
    assert column(make(place), "bytes") == {"a": 600 * 4 * 4 * 2, "b": 200 * 4 * 4 * 2, "c": 10 * (8 * 2 + 4)}


def test_a_skipped_table_keeps_its_last_lookup():
    embedding = make()
    embedding(BATCH)
    embedding({"a": torch.tensor([5]), "also_a": None, "b": None, "c": None})
    assert column(embedding, "ids") == {"a": 1, "b": 2, "c": 3}


def test_the_caller_may_reuse_its_ids():
    table, ids = te.Embedding(6, 1, optimizer=small.SGD), torch.tensor([1, 2, 3], dtype=torch.int32)
    table(ids)
    ids.zero_()
    assert column(table, "distinct_rows") == {"Embedding": 3}


def test_tables_are_named_by_their_paths():
    model = nn.ModuleDict({"x": te.Embedding(6, 1), "y": te.Embedding(6, 1), "many": make()})
    model["stock"], model["tied"] = nn.Embedding(6, 1), te.Embedding(6, 1, optimizer=small.SGD)
    model["twin"] = te.Embedding(6, 1, optimizer=small.SGD)
    model["twin"].weight = model["tied"].weight
    assert column(model, "stack") == {"x": 0, "y": 1, "many.a": 2, "many.b": 2, "many.c": 3, "tied": 4}
    assert te.summary(model).tables["x"].items() >= {"rule": "none", "bytes": 24}.items()


def test_it_prints_as_a_table():
    embedding = make()
    embedding(BATCH)
    header, first, *rest = str(te.summary(embedding)).splitlines()
    assert header.split() == ["table", *te.summary(embedding).tables["a"]] and len(rest) == 2
    assert first.split()[:8] == ["a", "600", "4", "Adagrad", "cpu", "1", "18.8", "KiB"]
    assert "no tables" in str(te.summary(nn.Linear(1, 1)))
    with pytest.raises(TypeError, match="Expected the model"):
        te.summary(embedding.state_dict())


@pytest.mark.xla
def test_on_xla_it_counts_growths_and_runs_no_graph():
    model = nn.ModuleList([te.EmbeddingBag(600, 4, optimizer=small.SGD, device="xla") for _ in range(2)])
    on_device = torch.tensor([[1, 1, 2]]).to("xla")
    counters = Counters()
    pending = [model[0](small.bags([1] * count)) for count in (3, 5, 1000, 990)] + [model[1](on_device)]
    host, device = te.summary(model).tables.values()
    assert host["capacity"] >= 1000 and host["capacity_growths"] == 1 and host["bytes"] >= 600 * 4 * 4
    assert device["ids"] == 3 and "distinct_rows" not in device
    assert " - " in str(te.summary(model)) and counters.executions == 0
    del pending


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:This device has no SparseCore")
def test_it_says_when_sparsecore_is_emulated():
    embedding = te.TPUEmbedding(te.FeatureConfig(small.table()), small.SGD, backend="sparsecore")
    embedding(torch.tensor([1, 1]))
    figures = te.summary(embedding).tables["t"]
    assert figures["kernels"] == "emulated sparsecore" and figures["capacity"] >= figures["ids"] == 2


def spans_of(profile):
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name.partition("::")[2] for event in events if event.name.startswith("torch_tpu_embed::")]


def test_the_profiler_shows_each_stage(device):
    embedding = small.embedding(device)
    optimizer = te.EmbeddingOptimizer(embedding)
    with torch.profiler.profile() as profile:
        embedding(torch.tensor([1, 1, 3])).sum().backward()
        optimizer.step()
        sync(device)
    assert spans_of(profile) == ["prepare", "lookup", "gradient", "update"]
    assert small.weights(embedding) == [1, 1.8, 3, 3.9, 5, 6]


@pytest.mark.parametrize("keys", [None, te.Vocabulary()], ids=["ids", "keys"])
def test_watching_ten_times_the_tables_takes_ten_times_the_work(keys):
    def lines_run(count):
        features = [te.FeatureConfig(te.TableConfig(50, 2, keys=keys)) for _ in range(count)]
        embedding, lines = te.TPUEmbedding(features, te.SGD()), itertools.count()
        optimizer, earlier = te.EmbeddingOptimizer(embedding), sys.gettrace()

        def trace(*_):
            next(lines)
            return trace

        loss = sum(embedding([torch.arange(4)] * count)).sum()
        loss.backward()
        sys.settrace(trace)
        try:
            trackers = [embedding.tables[name].track_changes() for name in embedding.tables]
            optimizer.step()
            assert all(tracker.take().tolist() == [0, 1, 2, 3] for tracker in trackers)
            assert len(te.summary(embedding).tables) == count
        finally:
            sys.settrace(earlier)
        return next(lines)

    lines_run(1)
    assert lines_run(200) < 10.5 * lines_run(20)
