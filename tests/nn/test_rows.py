"""`read_rows`, `write_rows` and `reset_rows`, against the whole table."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.distributed.twins import values
from tests.support.devices import Counters, sync
from torch_tpu_embed._core import transfer

SPARSECORE = pytest.param(
    {"backend": "sparsecore"}, id="sparsecore", marks=[pytest.mark.xla, pytest.mark.filterwarnings("ignore:This dev")]
)
PLACEMENTS = [pytest.param({}, id="cpu"), pytest.param({"device": "xla"}, id="xla", marks=pytest.mark.xla), SPARSECORE]
IDS = [36, 0, 5, 36, 9]


def stacked(rule, **placement):
    """Two tables in one stack, so that the rows of "items" do not start at 0."""
    tables = [te.TableConfig(rows, 3, values(rows, 3), name=name) for name, rows in (("first", 6), ("items", 37))]
    return te.TPUEmbedding([te.FeatureConfig(table) for table in tables], rule, **placement)


def state_of(embedding):
    weights = {(name, "weight"): embedding.tables[name].state_dict()["weight"] for name in embedding.tables}
    slots = {(name, slot): one for name in embedding.tables for slot, one in embedding.slots(name).items()}
    return {key: one.cpu().clone() for key, one in (weights | slots).items()}


def backward(embedding, ids):
    first, items = embedding([torch.tensor([1, 5]), te.Ragged.from_lists(ids)])
    (first.sum() + items.sin().sum()).backward()


@pytest.mark.parametrize("rule", [None, te.Adagrad(0.1), te.RowwiseAdagrad(0.1)], ids=["none", "adagrad", "rowwise"])
def test_rows_are_read_and_written_in_every_field(device, rule):
    check_every_field(stacked(rule, device=device))


@pytest.mark.parametrize("placement", [SPARSECORE])
def test_rows_are_read_and_written_on_sparsecore(placement):
    check_every_field(stacked(te.Adagrad(0.1), **placement))


def check_every_field(embedding):
    items, expected = embedding.tables["items"], state_of(embedding)
    for field in ["weight", *embedding.slots("items")]:
        whole = expected["items", field]
        whole[[36, 2, 9]] = new = torch.rand(3, *whole.shape[1:])
        items.write_rows([36, 2, 9], new, field)
        assert torch.equal(items.read_rows(IDS, field), whole[IDS])
        assert items.read_rows([], field).shape == (0, *whole.shape[1:])
        items.write_rows([], [], field)
    torch.testing.assert_close(state_of(embedding), expected, rtol=0, atol=0)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_gradient_is_what_the_next_step_applies(placement):
    embedding = stacked(te.SGD(1.0), **placement)
    optimizer, items = te.EmbeddingOptimizer(embedding), embedding.tables["items"]
    assert not items.read_rows(IDS, "gradient").any()
    backward(embedding, [[5, 36], [5]])
    backward(embedding, [[0], [5, 7]])
    te.clip_grad_norm_(embedding, 1.0)
    gradient, before = items.read_rows(range(37), "gradient"), items.read_rows(range(37))
    assert gradient.any(1).nonzero().flatten().tolist() == [0, 5, 7, 36]
    optimizer.step()
    torch.testing.assert_close(before - items.read_rows(range(37)), gradient)
    assert not items.read_rows(IDS, "gradient").any()


@pytest.mark.parametrize("rule", [None, te.SGD(), te.Adam(lazy_adam=False)], ids=["none", "sgd", "dense"])
def test_the_gradient_equals_torchs_with_padding_and_uses_of_the_weight(device, rule):
    stock = nn.Embedding(37, 3, padding_idx=5)
    ours = te.convert(copy.deepcopy(stock), rule, device=device)
    optimizer = rule and te.EmbeddingOptimizer(ours)
    for uses_weight in (False, True):
        for module in (stock, ours):
            module(torch.tensor(IDS).to(module.weight.device)).sin().sum().backward()
            if uses_weight:
                module.weight[:2].square().sum().backward()
        torch.testing.assert_close(ours.read_rows([1, *IDS], "gradient"), stock.weight.grad[[1, *IDS]])
    (optimizer or ours).zero_grad()
    assert not ours.read_rows(IDS, "gradient").any()


def test_a_frozen_table_has_no_gradient_and_keeps_it_for_when_it_thaws():
    embedding = stacked(te.SGD())
    te.EmbeddingOptimizer(embedding)
    backward(embedding, [[5], [9]])
    items = embedding.tables["items"]
    assert not items.requires_grad_(False).read_rows(IDS, "gradient").any()
    assert items.requires_grad_(True).read_rows(IDS, "gradient").any()


@pytest.mark.parametrize("rule", [None, te.Adagrad(0.1)], ids=["none", "adagrad"])
def test_reset_draws_from_the_initializer_and_resets_slots(device, rule):
    table = te.TableConfig(37, 3, functools.partial(nn.init.uniform_, a=5, b=6), name="items")
    embedding = te.TPUEmbedding(te.FeatureConfig(table), rule, device=device)
    items = embedding.tables["items"]
    for field in ["weight", *embedding.slots("items")]:
        items.write_rows(range(37), torch.ones(37, 3), field)
    expected = state_of(embedding)
    torch.manual_seed(1)
    items.reset_rows(IDS)
    torch.manual_seed(1)
    expected["items", "weight"][[0, 5, 9, 36]] = torch.empty(4, 3).uniform_(5, 6)
    if rule:
        expected["items", "accumulators"][IDS] = 0.1
    torch.testing.assert_close(state_of(embedding), expected, rtol=0, atol=0)


def test_reset_zeroes_a_padding_row_and_draws_where_values_were_given():
    items = te.Embedding.from_pretrained(torch.full((9, 2), 7.0), padding_idx=2, optimizer=te.SGD())
    items.reset_rows([2, 3])
    padding, drawn, kept = items.read_rows([2, 3, 4])
    assert not padding.any() and (drawn.abs() < 6).all() and (kept == 7).all()


def test_reset_refuses_an_initializer_that_needs_the_whole_table():
    embedding = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(9, 2, nn.init.xavier_normal_, name="t")), te.SGD())
    with pytest.raises(ValueError, match="cannot draw single rows. Use write_rows"):
        embedding.tables["t"].reset_rows([1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_rows_keep_the_tables_dtype(dtype):
    items = te.Embedding(9, 3, dtype=dtype, optimizer=te.SGD() if dtype == torch.bfloat16 else None)
    new = np.full((1, 3), 0.1)
    with torch.inference_mode():
        items.write_rows(np.array([4], np.uint8), new)
    assert torch.equal(items.read_rows(torch.tensor([4], dtype=torch.int32)), torch.from_numpy(new).to(dtype))


def test_more_rows_than_a_block_holds(device, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 1)
    embedding = stacked(te.SGD(), device=device)
    items, ids, new = embedding.tables["items"], torch.randperm(37), torch.rand(37, 3)
    items.write_rows(ids.to(device), new.to(device))
    assert torch.equal(items.read_rows(ids), new) and torch.equal(state_of(embedding)["items", "weight"][ids], new)


@pytest.mark.parametrize("rule", [None, te.Adagrad()], ids=["none", "adagrad"])
@pytest.mark.parametrize(
    ("ids", "new", "field", "error", "message"),
    [
        ([1, 37], torch.ones(2, 3), "weight", te.InvalidIdError, r"ids\[1\] is 37, which is not in \[0, 37\)"),
        ([-1], torch.ones(1, 3), "weight", te.InvalidIdError, "is -1"),
        (np.array([2**64 - 1], np.uint64), torch.ones(1, 3), "weight", te.InvalidIdError, "is 18446744073709551615"),
        ([1, 2, 1], torch.ones(3, 3), "weight", ValueError, "Row 1 of table 'items' is written twice"),
        ([1.0], torch.ones(1, 3), "weight", ValueError, "must be integers"),
        (torch.tensor([True]), torch.ones(1, 3), "weight", ValueError, "must be integers"),
        (1, torch.ones(3), "weight", ValueError, "one axis"),
        ([1, 2], torch.ones(3), "weight", ValueError, r"must have shape \[2, 3\]"),
        ([1], [["a", "b", "c"]], "weight", ValueError, "real numbers"),
        ([1], torch.ones(1, 3, dtype=torch.complex64), "weight", ValueError, "real numbers"),
        ([1], torch.ones(1, 3), "gradient", ValueError, "field must be in"),
    ],
)
def test_a_bad_write_changes_nothing(rule, ids, new, field, error, message):
    embedding = stacked(rule)
    before = state_of(embedding)
    with pytest.raises(error, match=message):
        embedding.tables["items"].write_rows(ids, new, field)
    torch.testing.assert_close(state_of(embedding), before, rtol=0, atol=0)


def test_tables_without_rows_of_their_own_refuse():
    with pytest.raises(RuntimeError, match="meta device"):
        te.Embedding(9, 2, device="meta", optimizer=te.SGD()).read_rows([1])
    items = nn.utils.parametrize.register_parametrization(te.Embedding(9, 2), "weight", nn.Tanh())
    assert torch.equal(items.read_rows([1]), items.weight[[1]])
    with pytest.raises(RuntimeError, match="computed from other Parameters"):
        items.write_rows([1], torch.ones(1, 2))


@pytest.mark.xla
@pytest.mark.parametrize("rule", [None, te.Adagrad()], ids=["none", "adagrad"])
def test_compiles_stop_and_few_ids_move_few_bytes(rule):
    import torch_xla.debug.metrics as metrics

    items = te.Embedding(100_000, 8, device="xla", optimizer=rule)
    optimizer = rule and te.EmbeddingOptimizer(items)

    def use(count):
        items(torch.arange(count)).sum().backward()
        items.read_rows(range(count), "gradient")
        (optimizer or items).zero_grad()
        items.write_rows(range(count), items.read_rows(range(count)))
        items.reset_rows(range(count))
        sync()

    for _ in range(2):
        use(7)
    counters = Counters()
    use(7)
    for count in (1, 30, 200):
        items.write_rows(range(count), items.read_rows(range(count)))
        items.reset_rows(range(count))
    assert (counters.compiles, counters.fallbacks) == (0, [])
    assert metrics.metric_data("InboundData")[1] + metrics.metric_data("OutboundData")[1] < 400_000
