"""A table whose storage was freed or shrunk raises, where compiled code would run past its end."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from torch_tpu_embed._modules.table_module import table_ref

ROWS, DIM = 1000, 4
IDS, QUERY = torch.tensor([[ROWS - 1, 3]]), torch.ones(1, DIM)
WHOLE = ROWS * DIM * 4
MESSAGE = rf"of shape \[{ROWS}, {DIM}\] needs {WHOLE} bytes, but its storage has"

LOOKUPS = {
    "lookup": lambda table, _: table(IDS),
    "top_k": lambda table, _: table.top_k(QUERY, 2),
    "cross_entropy": lambda table, _: table.cross_entropy(QUERY, [3]),
}
OTHER_USES = {
    "read_rows": lambda table, _: table.read_rows([ROWS - 1]),
    "write_rows": lambda table, _: table.write_rows([ROWS - 1], QUERY),
    "reset_rows": lambda table, _: table.reset_rows([ROWS - 1]),
    "save": te.save,
    "state_dict": lambda table, _: table.state_dict(),
    "deepcopy": lambda table, _: copy.deepcopy(table),
    "unconvert": lambda table, _: te.unconvert(table),
}


def assigned(rule):
    """A table's own memory cannot be resized, but that of an assigned weight can."""
    table = te.EmbeddingBag(ROWS, DIM, mode="sum", optimizer=rule)
    table.weight = nn.Parameter(torch.ones(ROWS, DIM))
    return table, table.weight.detach().untyped_storage()


@pytest.mark.parametrize("size", [0, WHOLE - 1])
@pytest.mark.parametrize(
    ("rule", "use"), [*((None, use) for use in LOOKUPS), *((te.SGD(), use) for use in LOOKUPS | OTHER_USES)]
)
def test_every_use_raises(rule, use, size, tmp_path):
    table, storage = assigned(rule)
    storage.resize_(size)
    with pytest.raises(RuntimeError, match=f"'weight' {MESSAGE} {size},"):
        (LOOKUPS | OTHER_USES)[use](table, tmp_path)


@pytest.mark.parametrize("use", [*OTHER_USES, "load"])
def test_a_vocabulary_with_no_rule_raises_too(use, tmp_path):
    table = te.Embedding(ROWS, DIM, keys=te.Vocabulary())
    te.save(table, tmp_path)
    table.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has lost its memory"):
        (OTHER_USES | {"load": te.load, "deepcopy": lambda table, _: pickle.dumps(table)})[use](table, tmp_path)


def test_no_table_steps_if_another_has_lost_its_memory():
    model = nn.ModuleList([assigned(te.SGD())[0], assigned(te.SGD())[0]])
    optimizer = te.EmbeddingOptimizer(model)
    sum(table(IDS) for table in model).sum().backward()
    model[1].weight.detach().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=MESSAGE):
        optimizer.step()
    assert model[0].weight.eq(1).all()


def _sorted_step(rows, slots, gradient, rate):
    return rows - rate * gradient.sort(1).values, slots


@pytest.mark.parametrize("field", ["weight", "accumulators"])
@pytest.mark.parametrize("rule", ["compiled", "torch ops"])
def test_a_step_raises_before_it_writes(rule, field):
    uncompiled = te.CustomRule(_sorted_step, {"accumulators": 0.1})
    table, _ = assigned(te.Adagrad(0.1) if rule == "compiled" else uncompiled)
    assert ("torch ops" in next(iter(te.summary(table).tables.values()))["kernels"]) == (rule == "torch ops")
    fields = {name: torch.ones(ROWS, DIM) for name in ("weight", "accumulators")}
    assert all(table_ref(table).stored_table.rows.adopt(name, tensor) for name, tensor in fields.items())
    optimizer = te.EmbeddingOptimizer(table)
    table(IDS).sum().backward()
    fields.pop(field).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{field!r} {MESSAGE} 0,"):
        optimizer.step()
    assert all(other.eq(1).all() for other in fields.values())


@pytest.mark.parametrize("rule", [None, te.SGD()], ids=["no rule", "sgd"])
def test_the_table_works_again_once_its_storage_is_back(rule):
    table, storage = assigned(rule)
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="Resize the storage back"):
        table(IDS)
    storage.resize_(WHOLE)
    nn.init.constant_(table.weight, 2)
    assert table(IDS).eq(4).all()


def test_a_weight_that_is_a_view_needs_only_the_bytes_that_it_reaches():
    whole, table = torch.ones(DIM + 2, ROWS), te.Embedding(ROWS, DIM)
    table.weight = nn.Parameter(whole[1:-1].T)
    whole.untyped_storage().resize_(needed := (DIM + 1) * ROWS * 4)
    assert table(IDS).eq(1).all()
    whole.untyped_storage().resize_(needed - 1)
    with pytest.raises(RuntimeError, match=f"needs {needed} bytes"):
        table(IDS)
