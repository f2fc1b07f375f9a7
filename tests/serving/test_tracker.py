"""`track_changes`: a replica that gets only the reported rows keeps up, and little else is reported."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.nn.test_rows import PLACEMENTS, backward, stacked
from tests.support.devices import Counters, sync
from torch_tpu_embed._modules.table_module import table_ref

ROWS, DIM = 40, 3


def follow(table, path, random, actions, *, varies_steps):
    """Does random things to a drop-in, and after each sends a served copy the rows that are reported."""
    has_keys, device = table_ref(table).table.key_map is not None, table.weight.device
    ids = torch.arange(-60, 60) * 2**50 if has_keys else torch.arange(ROWS)
    optimizer, tracker = te.EmbeddingOptimizer(table), table.track_changes()
    replica, state = te.unconvert(table), copy.deepcopy(table.state_dict())
    te.save(table, path)

    def some():
        return ids[random.choice(len(ids), 6, replace=False)]

    def step():
        for _ in range(random.integers(1, 3) if varies_steps else 1):
            table(some().to(device if not has_keys and random.random() < 0.5 else "cpu")).sin().sum().backward()
        if varies_steps and random.random() < 0.3:
            te.clip_grad_norm_(table, 0.5)
        optimizer.step()
        sync(device)

    def look_up_and_zero():
        table(some()).sum().backward()
        optimizer.zero_grad()

    choices = [step] * 6 + [
        look_up_and_zero,
        lambda: table.write_rows(some(), torch.rand(6, DIM)),
        lambda: table.reset_rows(some()),
        lambda: te.save(table, path),
        lambda: te.load(table, path),
        lambda: te.warm_start(table, path),
        lambda: table.load_state_dict(state),
        lambda: nn.init.uniform_(table.weight),
        lambda: table.weight.data[random.integers(16)].fill_(random.random()),
    ]
    for _ in range(actions):
        choices[random.integers(len(choices))]()
        changed = tracker.take()
        if has_keys:
            is_kept = torch.isin(changed, table.keys())
            replica.reset_rows(changed[~is_kept])
            replica.write_rows(changed[is_kept], table.read_rows(changed[is_kept]))
            assert torch.equal(replica.keys(), table.keys())
        else:
            replica.weight.data[changed] = table.read_rows(changed)
        assert torch.equal(replica(ids), table.read_rows(ids))


@pytest.mark.parametrize("keys", [None, te.Vocabulary()], ids=["rows", "vocabulary"])
@pytest.mark.parametrize(
    ("device", "varies_steps"),
    [
        ("cpu", True),
        pytest.param("xla", False, marks=pytest.mark.xla),
        pytest.param("xla", True, marks=[pytest.mark.xla, pytest.mark.exhaustive]),  # Each kind of step compiles.
    ],
)
def test_a_replica_keeps_up(tmp_path, device, varies_steps, keys):
    table = te.Embedding(ROWS if keys is None else 16, DIM, optimizer=te.Adagrad(0.1), keys=keys, device=device)
    follow(table, tmp_path, np.random.default_rng(0), 100, varies_steps=varies_steps)
    assert keys is None or table_ref(table).table.key_map.evicted_count > 50


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_tracker_gets_exactly_its_tables_rows(placement):
    embedding = stacked(te.SGD(0.1), **placement)
    optimizer, (first, items) = te.EmbeddingOptimizer(embedding), map(embedding.tables.__getitem__, embedding.tables)
    early, of_first = items.track_changes(), first.track_changes()
    backward(embedding, [[36, 0], [0]])
    assert early.take().tolist() == []
    optimizer.step()
    late = items.track_changes()
    first.requires_grad_(False)
    embedding.enqueue([torch.tensor([2, 3]), te.Ragged.from_lists([[7, 7], [8]])])
    embedding.apply_gradients([torch.ones_like(one) for one in embedding.dequeue()])
    items.write_rows([20], torch.ones(1, 3))
    assert [one.take().tolist() for one in (early, late, of_first)] == [[0, 7, 8, 20, 36], [7, 8, 20], [1, 5]]
    assert early.take().dtype == torch.int64 and not len(late.take())


def test_slots_and_padding_are_not_reported_and_writes_to_the_weight_are(device):
    table = te.Embedding(9, 2, padding_idx=1, optimizer=te.Adagrad(0.1), device=device)
    optimizer, tracker = te.EmbeddingOptimizer(table), table.track_changes()

    def step():
        table(torch.tensor([1, 2])).sum().backward()
        optimizer.step()

    table.write_rows([5], torch.ones(1, 2), "accumulators")
    step()
    assert tracker.take().tolist() == [2]
    with torch.no_grad():
        table.weight[7].zero_()
    step()
    assert 7 in tracker.take()
    table.weight = torch.ones(9, 2)
    assert len(tracker.take()) == 9
    table.weight.sum().backward()
    optimizer.step()
    assert len(tracker.take()) == 9
    table.cross_entropy(torch.ones(1, 2, device=device), torch.tensor([3])).backward()
    optimizer.step()
    assert len(tracker.take()) >= 8


def test_a_rule_that_steps_every_row_reports_all():
    table = te.Embedding(9, 2, optimizer=te.Adam(lazy_adam=False))
    optimizer, tracker = te.EmbeddingOptimizer(table), table.track_changes()
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert len(tracker.take()) == 9


def test_a_tracker_follows_its_table_to_another_device_or_dtype(device):
    table = te.Embedding(9, 2, optimizer=te.SGD())
    tracker = table.track_changes()
    table.write_rows([3], torch.ones(1, 2))
    table.to(device).write_rows([4], torch.ones(1, 2))
    assert tracker.take().tolist() == [3, 4]
    table.bfloat16()
    assert len(tracker.take()) == 9


def test_a_table_forgets_a_tracker_that_was_dropped():
    table = te.Embedding(9, 2, optimizer=te.SGD(), keys=te.Vocabulary())
    table.track_changes()
    gc.collect()
    inner = table_ref(table).table
    with inner.rows.stack.changes.writing([0], lambda: pytest.fail("It looked for rows.")):
        assert not inner.key_map.watchers


def test_what_cannot_be_tracked_is_refused():
    with pytest.raises(ValueError, match="has no rule"):
        te.Embedding(9, 2).track_changes()
    with pytest.raises(ValueError, match="is Hashed"):
        te.Embedding(9, 2, optimizer=te.SGD(), keys=te.Hashed()).track_changes()
    table, other = (te.Embedding(9, 2, optimizer=te.SGD()) for _ in range(2))
    tracker, table.weight = table.track_changes(), other.weight
    with pytest.raises(RuntimeError, match="tied to another table"):
        tracker.take()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(tracker)


@pytest.mark.xla
@pytest.mark.parametrize("where", ["cpu", "xla"])
def test_a_tracked_step_is_one_graph_and_compiles_stop(where):
    table = te.Embedding(1000, 4, padding_idx=0, optimizer=te.SGD(0.1), device="xla")
    optimizer, tracker = te.EmbeddingOptimizer(table), table.track_changes()

    def train(steps):
        for number in steps:
            table(torch.tensor([0, number, 500]).to(where)).sum().backward()
            optimizer.step()
            sync()

    train(range(1, 4))
    counters = Counters()
    train(range(4, 14))
    assert tracker.take().tolist() == [*range(1, 14), 500]
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 10, [])


@pytest.mark.parametrize("rule", [None, te.SGD()])
@pytest.mark.parametrize(
    "write",
    [
        "weight.data[3] = 0",
        "weight.detach()[3, 1:].neg_()",
        "weight.data.view(-1)[9:12].zero_()",
        "table.max_norm = 0.01; table(torch.tensor([3]))",
        "table(torch.tensor([3])).sum().backward(); step()",
    ],
)
def test_a_write_to_one_row_is_reported(write, rule, device):
    table = te.Embedding(ROWS, DIM, sparse=True, optimizer=rule, device=device)
    step = (te.EmbeddingOptimizer(table) if rule else torch.optim.Adagrad(table.parameters())).step
    tracker = table.track_changes()
    exec(write, {"torch": torch, "table": table, "weight": table.weight, "step": step})
    changed = tracker.take().tolist()
    assert changed == [3] or (device == "xla" and write.startswith("weight") and changed == list(range(ROWS)))
