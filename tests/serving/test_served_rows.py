"""Served tables with keys, and the methods that keep a served table up to date."""

import contextlib
import copy
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_tpu_embed as te
from tests.serving.support import KEYS, Keyed, close, keyed_batch
from tests.test_package import classes_named_by
from torch_tpu_embed._keys import hashing
from torch_tpu_embed._serving.keys import hashed_rows

RULE = te.SGD(0.1)


@given(st.integers(0, 2**64 - 1), st.integers(1, 2_000_000_000))
def test_the_hash_in_torch_ops_equals_that_of_training(seed, size):
    keys = np.concatenate([KEYS.numpy(), np.random.default_rng(seed).integers(-(2**63), 2**63, 100)])
    assert hashed_rows(torch.from_numpy(keys), seed, size).tolist() == hashing.hashed_rows(keys, seed, size).tolist()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.int8, 0.02)])
def test_keys_read_what_they_read_in_training(device, dtype, tolerance):
    model, (pairs, arguments) = Keyed(device), keyed_batch(30, 4)
    served = te.unconvert(model, dtype=dtype)
    close(served(*pairs), model(*arguments), tolerance)
    assert torch.equal(served.users.keys(), model.users.keys())
    assert {name.split(".")[0] for name in classes_named_by(served)} <= set(te.__all__)


@pytest.mark.parametrize("keys", [te.Hashed(), te.Vocabulary()], ids=["hashed", "vocabulary"])
@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("rule", [None, RULE], ids=["none", "sgd"])
def test_a_bag_takes_unsigned_unknown_and_padding_keys(keys, mode, rule):
    bags = te.EmbeddingBag(1000, 2, mode=mode, padding_idx=2**64 - 1, keys=keys, optimizer=rule).eval()
    bags.write_rows([2**63, 5], [[-1.0, 2.0], [-3.0, 4.0]])
    ids = torch.tensor([[2**63, 5], [5, 6], [5, 2**64 - 1], [2**64 - 1] * 2], dtype=torch.uint64)
    close(te.unconvert(bags)(ids), bags(ids))


def test_an_unknown_key_is_not_rounded():
    table = te.TableConfig(4, 2, keys=te.Vocabulary(), quantization_config=te.QuantizationConfig(3, 1.0, 2.0), name="t")
    model = te.TPUEmbedding(te.FeatureConfig(table), RULE).eval()
    model.tables["t"].write_rows([5], [[1.4, 3.0]])
    ids = torch.tensor([[5, 6], [6, 6]])
    close(te.unconvert(model)(ids), model(ids))


@pytest.mark.parametrize("keys", [None, te.Hashed(), te.Vocabulary()], ids=["rows", "hashed", "vocabulary"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_written_rows_equal_those_of_a_new_copy(keys, dtype):
    table = te.Embedding(99, 5, keys=keys, optimizer=RULE)
    served, ids, values = te.unconvert(table, dtype=dtype), torch.arange(99), torch.randn(3, 5)
    for one in (table, served):
        one.write_rows([98, 0, 4], values)
        one.write_rows([], [])
    close([served(ids), served.read_rows(ids)], [te.unconvert(table, dtype=dtype)(ids)] * 2, 0)


@pytest.mark.parametrize(
    ("keys", "call", "message"),
    [
        (None, lambda one: one.write_rows([1, 2], torch.ones(2, 2)), "is 2, which is not in"),
        (None, lambda one: one.write_rows([1, 1], torch.ones(2, 2)), "written twice"),
        (None, lambda one: one.write_rows([1], torch.ones(1, 3)), "must have shape"),
        (None, lambda one: one.reset_rows([1]), "takes a Vocabulary"),
        (te.Hashed(), lambda one: one.write_rows([1, 2, 3], torch.ones(3, 2)), "share row"),
        (te.Hashed(), lambda one: one.keys(), "takes a Vocabulary"),
        (te.Vocabulary(), lambda one: one.write_rows([1, 2, 3], torch.ones(3, 2)), "2 free rows for 3 new keys"),
        (te.Vocabulary(), lambda one: one.write_rows([1, 9], [[1, 2], [0, torch.nan]]), "id 9 .* cannot hold"),
    ],
)
def test_a_refused_write_changes_nothing(keys, call, message):
    served = te.unconvert(te.Embedding(2, 2, keys=keys, optimizer=RULE), dtype=torch.int8)
    before = copy.deepcopy(served.state_dict())
    with pytest.raises(ValueError, match=message):
        call(served)
    close(served.state_dict(), before, 0)


WRITES = {
    "item": lambda weight: weight.__setitem__(1, 0),
    "data item": lambda weight: weight.data.__setitem__(1, 0),
    "new data": lambda weight: setattr(weight, "data", torch.zeros(4, 2)),
    "view": lambda weight: weight.detach().T[0].zero_(),
    "one of several views": lambda weight: weight.unbind()[1].mul_(0),
    "operator": lambda weight: operator.iadd(weight, 1),
    "out": lambda weight: torch.zeros(4, 2, out=weight),
    "init": torch.nn.init.zeros_,
    "max_norm": lambda weight: torch.nn.functional.embedding(torch.tensor([1]), weight, max_norm=1e-3),
    "numpy": lambda weight: weight.numpy().fill(0),
    "asarray": lambda weight: np.asarray(weight[1:]).fill(0),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode], ids=["eager", "inference"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_decoded_weight_raises_and_changes_nothing(write, dtype, mode):
    features = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(4, 2, name="t")), RULE)
    for table in (te.unconvert(te.EmbeddingBag(4, 2), dtype=dtype), te.unconvert(features, dtype=dtype).tables["t"]):
        before = table.read_rows(range(4))
        with mode(), pytest.raises((RuntimeError, ValueError), match=r"decoded copy.*write_rows|read-only"):
            WRITES[write](weight := table.weight)
        assert torch.equal(weight, before) and torch.equal(table.weight, before)


def test_a_decoded_weight_reads_as_a_tensor_and_its_copies_are_writable():
    served = te.unconvert(te.Embedding(4, 2), dtype=torch.int8)
    weight, rows = served.weight, served.read_rows(range(4))
    assert (repr(weight), weight.tolist(), weight.shape) == (repr(rows), rows.tolist(), rows.shape)
    assert torch.equal(weight.max(1).values, rows.max(1).values) and classes_named_by(weight) == set()
    for own in (weight.clone(), weight + 0, weight[[0, 1, 2, 3]], copy.deepcopy(weight), rows.clone().copy_(weight)):
        assert type(own) is torch.Tensor and torch.equal(own.add_(1), rows + 1)
    (queries := torch.ones(2, requires_grad=True)).matmul(weight.T).sum().backward()
    close(queries.grad, rows.sum(0))
    layer = copy.deepcopy(torch.nn.Embedding.from_pretrained(weight))
    assert type(layer.weight) is torch.nn.Parameter and torch.equal(layer(torch.arange(4)), rows)


def test_a_weight_in_the_stored_dtype_is_the_table():
    served = te.unconvert(te.Embedding(1, 2, keys=te.Hashed()))
    served.weight[0] = 7
    assert served(torch.tensor([99])).tolist() == [[7, 7]]


class TiedHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.items = te.Embedding(4, 2)

    def forward(self, ids):
        return self.items(ids) @ self.items.weight.T


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracers_follow_a_decoded_weight():
    served, ids = te.unconvert(TiedHead(), dtype=torch.float16), torch.tensor([1, 3])
    compiled = torch.compile(lambda: served.items.table.weight.sum(), backend="eager", fullgraph=True)
    close(compiled(), served.items.weight.sum())
    for traced in (torch.export.export(served, (ids,)).module(), torch.jit.trace(served, ids)):
        close(traced(ids - 1), served(ids - 1))
