"""`top_k` against a stable sort of all scores."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torch_tpu_embed as te
from tests.retrieval import dense
from tests.retrieval.dense import INF, NAN, equal, whole_numbers
from tests.support.devices import Counters, sync
from torch_tpu_embed._plain.scan import TorchScan

pytestmark = pytest.mark.usefixtures("small_blocks")
ROWS = 301


def search(table, queries, k, exclude=None):
    device = next(table.parameters()).device
    found = table.top_k(queries.to(device), k, exclude=None if exclude is None else te.Ragged.from_lists(exclude))
    sync(device)
    assert [one.device for one in found] == [device] * 2 and not found[0].requires_grad
    return found


def awkward_values(dim, dtype=torch.float32):
    values = whole_numbers(ROWS, dim)
    values[[0, 130, 300], 0], values[7, 0], values[8, 0], values[20:30] = NAN, INF, -INF, -0.0
    return values.to(dtype)


LAYOUTS = [(10, torch.float32, dense.ADAGRAD), (7, torch.bfloat16, te.SGD()), (192, torch.float32, te.SGD())]
LAYOUTS += [(5, torch.bfloat16, None)]
LAYOUTS += [
    pytest.param(dim, dtype, rule, marks=pytest.mark.exhaustive)
    for dim in (1, 16, 64, 100, 128, 256)
    for dtype in (torch.float32, torch.bfloat16)
    for rule in (te.SGD(), te.RowwiseAdagrad(), te.Adam(), None)
]


@pytest.mark.parametrize(("dim", "dtype", "rule"), LAYOUTS)
def test_ties_exclusions_and_rows_that_are_not_finite(device, dim, dtype, rule):
    values, queries, exclude = awkward_values(dim, dtype), whole_numbers(9, dim, 1), dense.some_exclusions(9, ROWS)
    table = dense.stacked(values, rule, device=device).tables["items"]
    equal(search(table, queries.requires_grad_(), 150, exclude), dense.top_k(values, queries, 150, exclude))


def test_when_all_scores_are_negative_no_spare_row_wins(device):
    values, queries = whole_numbers(ROWS, 3, low=1, high=9), -whole_numbers(4, 3, 1, low=1)
    table = te.Embedding(ROWS, 3, _weight=values, optimizer=te.SGD(), device=device)
    equal(search(table, queries, 5), dense.top_k(values, queries, 5))


@pytest.mark.parametrize("kind", [te.Embedding, te.EmbeddingBag])
def test_the_padding_row_is_left_out_and_k_may_exceed_the_table(device, kind):
    values, queries = whole_numbers(5, 2), whole_numbers(3, 2, 1)
    table = kind(5, 2, padding_idx=-2, _weight=values, optimizer=te.SGD(), device=device)
    equal(search(table, queries, 8), dense.top_k(values, queries, 8, hidden=[3]))


@pytest.mark.parametrize("kind", [te.Embedding, te.EmbeddingBag])
def test_a_padding_idx_that_is_assigned_means_what_the_constructors_does(kind):
    table = kind(3, 1, _weight=torch.ones(3, 1))
    table.padding_idx = -1
    table(torch.tensor([[0, 2]])).sum().backward()
    assert table.weight.grad.tolist() == [[1], [0], [0]]
    assert table.top_k(torch.ones(1, 1), 3)[1].tolist() == [[0, 1, -1]]
    with pytest.raises(ValueError, match="padding_idx.*Received: -4"):
        table.padding_idx = -4
    table = kind(3, 1, keys=te.Vocabulary())
    table.write_rows([-2, 5], torch.ones(2, 1))
    table.padding_idx = 2**64 - 2
    assert table.top_k(torch.ones(1, 1), 2)[1].tolist() == [[5, -1]]


@pytest.mark.parametrize("rule", [te.SGD(), None])
def test_a_vocabulary_returns_keys_and_no_free_row(device, rule):
    dense.check_vocabulary(*dense.vocabulary_with_free_rows(rule=rule, device=device), count=5, k=140)


def test_a_vocabulary_is_searched_as_keys_come_and_go(device):
    table = te.Embedding(2, 1, keys=te.Vocabulary(), optimizer=te.SGD(0.0), device=device)
    optimizer, queries = te.EmbeddingOptimizer(table), torch.ones(1, 1).to(device)
    equal(table.top_k(queries, 2), (torch.full((1, 2), -INF), torch.full((1, 2), -1)))
    for key, held in ((7, [7]), (2**40, [7, 2**40]), (-5, [2**40, -5])):
        table(torch.tensor([key])).sum().backward()
        optimizer.step()
        scores, places = dense.top_k(table.read_rows(held), torch.ones(1, 1), 2)
        equal(table.top_k(queries, 2), (scores, torch.tensor([*held, -1])[places]))
    unsigned = te.Ragged(np.array([2**64 - 5], np.uint64), [0, 1])
    assert table.top_k(queries, 2, exclude=unsigned)[1].tolist() == [[2**40, -1]]


def test_a_hashed_table_refuses():
    with pytest.raises(ValueError, match=r"keys=Hashed\(seed=0\).*Vocabulary"):
        te.Embedding(6, 4, keys=te.Hashed()).top_k(torch.ones(1, 4), 1)


def test_no_queries(device):
    table = te.Embedding(5, 2, optimizer=te.SGD(), device=device)
    equal(search(table, torch.empty(0, 2), 3, []), (torch.empty(0, 3), torch.empty(0, 3).long()))


def test_it_sees_the_table_as_it_was_when_called(device):
    table, queries = (
        te.Embedding(4, 1, _weight=torch.arange(4.0)[:, None], optimizer=te.SGD(1.0), device=device),
        [[1.0]],
    )
    optimizer = te.EmbeddingOptimizer(table)
    before = table.top_k(torch.tensor(queries).to(device), 1)
    (-9 * table(torch.tensor([1]))).sum().backward()
    optimizer.step()
    assert [one.item() for one in (*search(table, torch.tensor(queries), 1), *before)] == [10, 1, 3, 3]


def test_modes_and_dtypes_leave_the_scores_exact(device):
    values, queries = torch.randn(50, 8), torch.randn(8, 3).bfloat16().T
    table = te.Embedding(50, 8, _weight=values, optimizer=te.SGD(), device=device)
    on_device = queries.to(device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        found = table.top_k(on_device, 4)
    dense.close(found, dense.top_k(values, queries, 4))


def test_a_float64_table_keeps_its_precision():
    values = 1 + torch.arange(100.0, dtype=torch.float64)[:, None] * 1e-12
    equal(search(te.Embedding.from_pretrained(values), torch.ones(1, 1), 3), dense.top_k(values, torch.ones(1, 1), 3))


@pytest.mark.parametrize("way", ["top_k_by_heaps", "top_k_by_sorting"])
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.integers(1, 200), count=st.integers(1, 9), k=st.integers(1, 210), seed=st.integers(0, 99))
def test_any_sizes_on_the_plain_backend(monkeypatch, way, rows, count, k, seed):
    """Sorting serves GPUs."""
    monkeypatch.setattr(TorchScan, "top_k", getattr(TorchScan, way))
    values, queries = whole_numbers(rows, 2, seed), whole_numbers(count, 2, seed + 1)
    values[seed % rows], exclude = NAN, dense.some_exclusions(count, rows, seed)
    table = te.Embedding.from_pretrained(values, padding_idx=seed * 7 % rows)
    equal(search(table, queries, k, exclude), dense.top_k(values, queries, k, exclude, [table.padding_idx]))


@pytest.mark.xla
def test_compiles_stop_as_exclusions_vary_and_nothing_falls_back():
    table, random = te.Embedding(ROWS, 4, optimizer=te.SGD(), device="xla"), np.random.default_rng(0)
    search(table, torch.randn(8, 4), 3, [range(30)] * 8)
    counters = Counters()
    for longest in (None, 1, 40, 5, 30):
        exclude = longest and [random.integers(ROWS, size=random.integers(longest)) for _ in range(8)]
        search(table, torch.randn(8, 4), 3, exclude)
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 5, [])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries": torch.ones(2, 5)}, ValueError, r"'Embedding': queries must have shape \[n, 4\].*\[2, 5\]"),
        ({"queries": torch.ones(4)}, ValueError, r"Received: \[4\]"),
        ({"queries": torch.ones(2, 4).long()}, ValueError, "torch.int64; look ids up first"),
        ({"queries": torch.ones(2, 4, device="meta")}, ValueError, "must be on cpu, but are on meta"),
        ({"queries": np.ones((2, 4))}, TypeError, "queries must be a dense tensor"),
        ({"k": 0}, ValueError, "k must be an int and must be >= 1. Received: 0"),
        ({"k": 2.0}, ValueError, "Received: 2.0"),
        ({"k": 10**12}, ValueError, "2,000,000,000,000 results are over the limit"),
        (
            {"exclude": te.Ragged.from_lists([[], [1, 6]])},
            te.InvalidIdError,
            r"query 1 has the excluded id 6,.*\[0, 6\)",
        ),
        ({"exclude": te.Ragged.from_lists([[-1], []])}, te.InvalidIdError, "query 0 has the excluded id -1"),
        ({"exclude": te.Ragged([2**32], [0, 1, 1])}, te.InvalidIdError, "excluded id 4294967296"),
        ({"exclude": te.Ragged.from_lists([[1]])}, ValueError, "1 bags for 2 queries"),
        ({"exclude": te.Ragged.from_lists([[1.5], []])}, ValueError, "must be integers. Received float64"),
        ({"exclude": te.Ragged([1, 2], [0, 3, 2])}, ValueError, r"row_splits\[1\] is 3"),
        ({"exclude": [[1], [2]]}, TypeError, "Ragged.from_lists"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        te.Embedding(6, 4).top_k(**{"queries": torch.ones(2, 4), "k": 1, **change})


def test_a_table_with_no_values_refuses():
    with pytest.raises(RuntimeError, match="meta device"):
        te.Embedding(6, 4, optimizer=te.SGD(), device="meta").top_k(torch.ones(2, 4, device="meta"), 1)


TRACERS = {
    "torch.jit.trace": torch.jit.trace,
    "torch.export": lambda model, queries: torch.export.export(model, (queries,)),
    "torch.fx": lambda model, _: torch.fx.symbolic_trace(model),
    "torch.func": lambda model, queries: torch.func.grad(model)(queries),
    "torch.func.vmap": lambda model, queries: torch.vmap(model)(queries[None]),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("rule", [te.SGD(), None])
@pytest.mark.parametrize(("method", "argument"), [("top_k", 1), ("cross_entropy", [0, 0])])
def test_tracers_are_refused_by_name(tracer, rule, method, argument):
    class Model(torch.nn.Module):
        def forward(self, queries):
            return getattr(self.table, method)(queries, argument)

    model = Model()
    model.table = te.Embedding(6, 4, optimizer=rule)
    with pytest.raises(RuntimeError, match=f"{tracer} cannot follow {method} .* as constants"):
        TRACERS[tracer](model, torch.ones(2, 4))


@pytest.mark.xla
def test_sparsecore_refuses_by_name():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        table = dense.stacked(torch.ones(6, 8), backend="sparsecore").tables["items"]
    for call in (table.top_k, table.cross_entropy):
        with pytest.raises(ValueError, match=f"{call.__name__} of table 'items': backend='sparsecore'"):
            call(torch.ones(1, 8).to("xla"), 1)
