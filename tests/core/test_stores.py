"""The contract of `Store`. To test a new store, add it to `STORES`."""

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import sync
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plain.store import DenseStore
from torch_tpu_embed._plan import NO_ROW, plan_stacks
from torch_tpu_embed._runtime import resolve_runtime
from torch_tpu_embed._xla.sparsecore.store import CoreStore
from torch_tpu_embed._xla.store import PackedStore


def core_store(plan, exchange):
    store = CoreStore(plan, exchange, cores=4)
    store.allocate()
    return store


LAYOUTS = {
    "one slot": (te.Adagrad(), 5, torch.float32),
    "wide": (te.Adagrad(), 136, torch.float32),
    "rowwise bfloat16": (te.RowwiseAdagrad(), 3, torch.bfloat16),
}
# Each store has its device, its constructor, the layouts that it takes, and whether it has `modify`.
STORES = {
    "dense": ("cpu", DenseStore.allocate, LAYOUTS, True),
    "packed": ("xla", PackedStore, LAYOUTS, True),
    "sparsecore": ("xla", core_store, ["one slot", "wide"], False),
}
SIZES = (7, 1, 12)
ROWS = sum(SIZES)


def stores(*, that_modify=False):
    cases = [
        pytest.param((name, layout), id=f"{name}-{layout}", marks=[pytest.mark.xla] * (device == "xla"))
        for name, (device, _, layouts, modifies) in STORES.items()
        for layout in layouts
        if modifies or not that_modify
    ]
    return pytest.mark.parametrize("pair", cases, indirect=True)


class Pair:
    """A store, and plain tensors that hold what it should."""

    def __init__(self, name, layout):
        (device, make, *_), (rule, dim, dtype) = STORES[name], LAYOUTS[layout]
        (self.plan,) = plan_stacks([te.TableConfig(size, dim, optimizer=rule, dtype=dtype) for size in SIZES], 1)
        self.runtime, self.names = resolve_runtime(device), list(self.plan.fields)
        self.store = make(self.plan, Exchange(self.runtime))
        self.expected = {name: torch.empty(ROWS, one.width, dtype=one.dtype) for name, one in self.plan.fields.items()}
        self.write(range(ROWS), self.names)

    def rows(self, rows):
        """Every call has one length, so that the calls share their compiles."""
        return self.runtime.upload([np.array([*rows, *[NO_ROW] * (ROWS + 1 - len(rows))], np.int32)])[0]

    def write(self, rows, names, draw=torch.randn):
        values = {name: draw(ROWS + 1, self.plan.fields[name].width) for name in names}
        self.store.write(self.rows(rows), {name: one.to(self.runtime.device) for name, one in values.items()})
        sync(self.runtime.device)
        for name, one in values.items():
            self.expected[name][list(rows)] = one[: len(rows)].to(self.expected[name].dtype)

    def check(self, rows=range(ROWS)):
        found = self.store.read(self.rows(rows), self.names)
        sync(self.runtime.device)
        assert list(found) == self.names
        for name, values in found.items():
            torch.testing.assert_close(values.cpu()[: len(rows)], self.expected[name][list(rows)], rtol=0, atol=0)


@pytest.fixture
def pair(request):
    return Pair(*request.param)


@stores()
def test_rows_are_read_in_any_order_and_with_repeats(pair):
    pair.check()
    pair.check([19, 0, 7, 7, 8, 3])
    pair.check([])


@stores()
def test_a_write_changes_only_its_rows_and_fields(pair):
    for rows in ([0, 6, 7, 19], [8], []):
        pair.write(rows, pair.names[:1])
        pair.check()


@stores()
def test_infinities_stay_in_their_rows(pair):
    pair.write([2, 9], pair.names, lambda *shape: torch.full(shape, torch.inf))
    pair.check()
    pair.write([2], pair.names)
    pair.check()


@stores()
def test_what_was_read_outlives_a_write(pair):
    before, found = pair.expected["weight"].clone(), pair.store.read(pair.rows(range(ROWS)), ["weight"])
    pair.write(range(ROWS), pair.names)
    assert torch.equal(found["weight"].cpu()[:ROWS], before)


@stores()
def test_a_write_is_in_place(pair):
    before = list(pair.store.tensors())
    pair.write([1], pair.names)
    assert all(old is new for old, new in zip(before, pair.store.tensors(), strict=True))


@stores()
def test_a_view_is_the_tables_own_memory_if_there_is_one(pair):
    views = [pair.store.view(member, "weight") for member in range(len(SIZES))]
    pair.write(range(ROWS), pair.names)
    assert views == [None] * len(SIZES) if views[0] is None else torch.equal(torch.cat(views), pair.expected["weight"])


@stores(that_modify=True)
def test_modify_changes_the_live_rows(pair):
    live = torch.arange(ROWS + 1) != 1
    doubled = lambda fields: {name: 2 * values.float() for name, values in fields.items()}  # noqa: E731
    pair.store.modify(pair.rows([3, 7, 8]), doubled, live.to(pair.runtime.device))
    sync(pair.runtime.device)
    for values in pair.expected.values():
        values[[3, 8]] *= 2
    pair.check()
