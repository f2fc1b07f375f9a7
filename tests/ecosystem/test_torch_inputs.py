"""Input that `torch.nn`'s modules take, and the errors that their callers catch."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, sync
from tests.support.small import flat

pytestmark = pytest.mark.filterwarnings("ignore:Ids on an XLA device")

PLACES = [("cpu", "cpu"), *(pytest.param("xla", ids, marks=pytest.mark.xla) for ids in ("cpu", "xla"))]


def make(kind, device="cpu", rule=small.SGD, **options):
    table = kind.from_pretrained(small.values(), freeze=False, optimizer=rule, device=device, **options)
    return table, te.EmbeddingOptimizer(table) if rule else torch.optim.SGD(table.parameters(), 0.1)


def jagged(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


@pytest.mark.parametrize("rule", [small.SGD, None])
def test_jagged_ids_give_jagged_rows(rule):
    (table, optimizer), ids = make(te.Embedding, rule=rule, padding_idx=2), jagged([1, 2], [4])
    rows, expected = table(ids), nn.Embedding.from_pretrained(small.values())(ids)
    assert rows.layout == torch.jagged and rows.shape == expected.shape and flat(rows.values()) == [2, 3, 5]
    (rows * expected).values().sum().backward()
    optimizer.step()
    assert small.weights(table) == [1, 1.8, 3, 4, 4.5, 6]


def test_jagged_ids_may_have_holes_and_more_axes():
    table, values = make(te.Embedding)[0], torch.tensor([[0, 1], [2, 3], [4, 5]])
    holes = torch.nested.nested_tensor_from_jagged(values[:, 0], torch.tensor([0, 2, 3]), torch.tensor([1, 1]))
    wide = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 3]))
    for ids in (holes, wide, wide.transpose(1, 2)):
        assert [rows[..., 0].tolist() for rows in table(ids).unbind()] == [(one + 1).tolist() for one in ids.unbind()]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_bad_jagged_ids_are_named():
    table, _ = make(te.Embedding)
    with pytest.raises(te.InvalidIdError, match=r"values\(\), sample 2: id 6"):
        table(jagged([1, 2], [6]))
    with pytest.raises(TypeError, match="layout=torch.jagged"):
        table(torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([4])]))


@pytest.mark.xla
def test_xla_has_no_jagged_tensors():
    with pytest.raises(TypeError, match=r"Look up ids.values\(\)"):
        make(te.Embedding, "xla")[0](jagged([1, 2], [4]))


@pytest.mark.parametrize(("device", "ids_device"), PLACES)
@pytest.mark.parametrize(
    ("mode", "pooled", "stepped"),
    [
        ("sum", [5, 5], [1, 1.9, 2.9, 4, 4.9, 6]),
        ("mean", [2.5, 5], [1, 1.95, 2.95, 4, 4.9, 6]),
        ("max", [3, 5], [1, 2, 2.9, 4, 4.9, 6]),
    ],
)
def test_ids_after_the_last_offset_are_neither_checked_nor_trained(device, ids_device, mode, pooled, stepped):
    rule = te.SGD(0.1, clip_weight_min=1.5)  # It would move row 0 if the tail counted as a lookup of it.
    table, optimizer = make(te.EmbeddingBag, device, rule, mode=mode, include_last_offset=True)
    bags = table(torch.tensor([1, 2, 4, -1, 0]).to(ids_device), torch.tensor([0, 2, 3]).to(ids_device))
    bags.sum().backward()
    optimizer.step()
    assert flat(bags) == pooled and small.weights(table) == stepped


@pytest.mark.parametrize(("device", "ids_device"), PLACES)
@pytest.mark.parametrize("learned", [False, True])
def test_nor_are_their_weights(device, ids_device, learned):
    table, optimizer = make(te.EmbeddingBag, device, mode="sum", include_last_offset=True)
    weights = torch.tensor([1, 2, 3, torch.nan, 1]).to(device if learned else ids_device).requires_grad_(learned)
    bags = table(torch.tensor([1, 2, 4, 5, -1]).to(ids_device), torch.tensor([0, 2, 3]).to(ids_device), weights)
    bags.sum().backward()
    optimizer.step()
    assert flat(bags) == [8, 15] and small.weights(table) == [1, 1.9, 2.8, 4, 4.7, 6]
    assert not learned or flat(weights.grad) == [2, 3, 5, 0, 0]


@given(st.lists(st.lists(st.integers(0, 5), max_size=3), max_size=3), st.lists(st.integers(-9, 9), max_size=3))
def test_a_tail_changes_no_result(rows, tail):
    bags = small.bags(*rows)
    for mode in ("sum", "mean", "max"):
        table, _ = make(te.EmbeddingBag, mode=mode, include_last_offset=True, padding_idx=3)
        assert torch.equal(table(torch.tensor(bags.values.tolist() + tail).long(), bags.row_splits), table(bags))


@pytest.mark.xla
def test_a_tail_gives_device_ids_one_shape():
    table, optimizer = make(te.EmbeddingBag, "xla", mode="sum", include_last_offset=True)
    for count in range(5):
        if count == 2:
            counters = Counters()
        table(torch.tensor([1] * count + [-1] * (4 - count)).to("xla"), torch.tensor([0, count]).to("xla")).backward()
        optimizer.step()
        sync()
    assert (counters.compiles, counters.fallbacks) == (0, []) and small.weights(table) == [1, 1, 3, 4, 5, 6]


@pytest.mark.parametrize(("device", "ids_device"), PLACES)
def test_a_ragged_has_no_tail(device, ids_device):
    table, _ = make(te.EmbeddingBag, device, include_last_offset=True)
    with pytest.raises(ValueError, match="is 2"):
        table(te.Ragged(torch.tensor([1, 2, 4]).to(ids_device), torch.tensor([0, 2]).to(ids_device)))
        sync(device)
        table.state_dict()


@pytest.mark.parametrize(("device", "ids_device"), PLACES)
@pytest.mark.parametrize(
    ("offsets", "last"),
    [([1, 2], False), ([0, 4], False), ([0, 4], True), ([0, -1], True), ([0.0, 1.0], False), ([], True)],
)
def test_bad_offsets_raise_what_either_caller_catches(device, ids_device, offsets, last):
    table, _ = make(te.EmbeddingBag, device, include_last_offset=last)
    with pytest.raises(RuntimeError, match="offsets") as caught:
        table(
            torch.tensor([1, 2, 4]).to(ids_device),
            (torch.tensor(offsets) if offsets else torch.zeros(0).long()).to(ids_device),
        )
        sync(device)
        table.state_dict()
    assert isinstance(caught.value, ValueError)


def test_a_pickled_batch_raises_such_an_error_for_either_caller_too():
    embedding = small.embedding()
    pickled = pickle.dumps(embedding.prepare(te.Ragged([1, 2], [1, 2])))
    with pytest.raises(RuntimeError, match="must start at 0") as caught:
        embedding(pickle.loads(pickled))
    assert isinstance(caught.value, ValueError)
