"""`unconvert`, run eagerly, against the model that it copies."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_tpu_embed as te
from tests.distributed.twins import table, values
from tests.serving.support import DIM, ROWS, Model, batch, close, for_training
from tests.support import small
from tests.test_package import classes_named_by
from torch_tpu_embed._core import transfer
from torch_tpu_embed._serving import storage

RULE = te.Adagrad(0.1)
STORAGE = [torch.float32, torch.float16, torch.bfloat16, torch.int8]


def pair(*bags):
    ragged = te.Ragged.from_lists(bags)
    return ragged.values, ragged.row_splits[:-1]


@functools.cache
def models(dtype):
    """A served model, and a training one that holds the values that it stores."""
    model = Model(RULE)
    served = te.unconvert(model, dtype=dtype)
    model.items.weight, model.tags.weight = served.items.weight.detach(), served.tags.weight.detach()
    for name in model.embedding.tables:
        model.embedding.tables[name].weight = served.embedding.tables[name].weight
    return served, model


@given(st.sampled_from(STORAGE), st.integers(0, 5), st.integers(0, 5), st.integers(0, 9))
def test_every_kind_of_feature_gives_what_training_gives(dtype, size, longest, seed):
    served, model = models(dtype)
    arguments = batch(size, longest, seed)
    expected = model(*for_training(*arguments))
    close(served(*arguments), expected)
    close(served(*for_training(*arguments)), expected)


@pytest.mark.parametrize("rule", [None, RULE], ids=["none", "adagrad"])
def test_the_copy_is_on_the_cpu_in_eval_mode_and_shares_nothing(device, rule, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 8 * 512)
    model = Model(rule, device=device)
    model.scale = torch.ones(2, device=device, requires_grad=True) * 2
    before, served = copy.deepcopy(model.state_dict()), te.unconvert(model)
    assert (type(served.items), type(served.tags), served.tags.padding_idx) == (nn.Embedding, nn.EmbeddingBag, 2)
    assert model.training and model.tags.training and not any(module.training for module in served.modules())
    close(served.embedding.tables["t.mean"].weight, before["embedding.tables.t.mean.weight"], 0)
    close(served.tags.state_dict(), model.tags.state_dict(), 0)
    for tensor in [*served.state_dict().values(), served.scale]:
        assert tensor.is_cpu
        tensor.zero_()
    close(model.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("shape", "ids"),
    [
        ((2, 2), torch.tensor([[1, 2], [3, 4]])),
        ((2, 2), torch.arange(12).view(4, 3)),
        ((2, 2), torch.tensor([1, 2, 3, 4])),
        ((2, 2), te.Ragged.from_lists([[1], [], [2, 3], [4]])),
        ((2, 3), te.Ragged.from_lists([[1, 2, 3, 4], [5]])),
        (None, torch.arange(12, dtype=torch.uint8).view(2, 3, 2)),
        (None, np.array([[1], [2]], np.uint64)),
    ],
)
@pytest.mark.parametrize("length", [0, 2])
def test_output_shapes_and_ranks(shape, ids, length):
    embedding = te.TPUEmbedding(te.FeatureConfig(table("t", ROWS), length, output_shape=shape), RULE)
    close(te.unconvert(embedding)(ids), embedding(ids))


def test_nested_and_skipped_features():
    feature = te.FeatureConfig(small.table())
    served = te.unconvert(te.TPUEmbedding([feature, {"a": feature, "b": feature}], RULE))
    first, rest = served((pair([0, 1], []), {"a": None, "b": torch.tensor([2])}), (pair([2.0, 3.0], []), None))
    assert (first.tolist(), rest["a"], rest["b"].tolist()) == ([[8.0], [0.0]], None, [[3.0]])
    with pytest.raises(ValueError, match="Every feature is None"):
        served([None, None])


@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_tiny_and_huge_weights_and_an_infinite_row_that_is_not_read(combiner):
    embedding = small.embedding(combiner=combiner, padding_id=-1)
    embedding.tables["t"].write_rows([0], [[torch.inf]])
    ids, weights = small.bags([1, 2], [3, -1], [4, 5]), small.bags([1e-30, 2e-30], [1e30, 1.0], [1.0, -1.0])
    close(te.unconvert(embedding)(ids, weights), embedding(ids, weights))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_a_served_bag_equals_torchs(mode, include_last_offset, dtype):
    stock = nn.EmbeddingBag(ROWS, DIM, mode=mode, include_last_offset=include_last_offset, padding_idx=2)
    served = te.unconvert(te.convert(copy.deepcopy(stock), RULE), dtype=dtype)
    stock.weight.data = served.weight
    ids, offsets = torch.tensor([1, 2, 3, 2, 2, 5]), torch.tensor([0, 3, 3, 5, 6][: 4 + include_last_offset])
    assert isinstance(served, nn.EmbeddingBag)
    for arguments in ([ids, offsets], [ids.view(3, 2), None], [ids.int(), offsets.int()]):
        stock.include_last_offset = include_last_offset and arguments[1] is not None  # torch would lose a row.
        close(served(*arguments), stock(*arguments))
        if mode == "sum":
            weights = torch.rand(arguments[0].shape)
            close(served(*arguments, weights), stock(*arguments, weights))


@pytest.mark.parametrize("dim", [1, 7, 64])
@pytest.mark.parametrize("has_op", [True, False])
def test_int8_is_within_half_a_step_and_equals_torchs_own_packing(dim, has_op, monkeypatch):
    if not has_op:
        monkeypatch.setattr(torch.ops, "quantized", object())
    weight = values(ROWS, dim)
    weight[0], weight[1] = 0.25, 0
    bags = te.EmbeddingBag(ROWS, dim, _weight=weight.clone(), optimizer=RULE)
    served, ids = te.unconvert(bags, dtype=torch.int8), torch.arange(ROWS)[:, None]
    step = (weight.amax(1, keepdim=True) - weight.amin(1, keepdim=True)) / 255
    assert ((served(ids) - weight).abs() <= step * 0.501).all()
    assert storage.has_quantized_bag(served.table.stored) == has_op
    if has_op:
        close(torch.ops.quantized.embedding_bag_byte_unpack(served.table.stored)[:-1], served.weight)


def test_int8_takes_under_30_percent_at_width_64():
    model = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(1000, 64)), RULE)
    int8, float32 = (te.unconvert(model, dtype=one).state_dict().values() for one in (torch.int8, torch.float32))
    assert sum(one.nbytes for one in int8) < 0.3 * sum(one.nbytes for one in float32)


@pytest.mark.parametrize(
    ("dtype", "row"),
    [
        (torch.float16, [1e5, 0]),
        (torch.int8, [torch.nan, 0]),
        (torch.int8, [torch.inf] * 2),
        (torch.int8, [3e38, -3e38]),
    ],
)
def test_a_row_that_the_dtype_cannot_hold_is_refused(dtype, row):
    items = te.Embedding(9, 2, optimizer=RULE)
    items.write_rows([7], [row])
    with pytest.raises(ValueError, match="row of id 7 in table 'Embedding' .* cannot hold"):
        te.unconvert(items, dtype=dtype)


@pytest.mark.parametrize(
    ("keys", "name"), [(te.Vocabulary(), "The row of id 901"), (te.Hashed(), r"Row \d of .weight")]
)
def test_a_refused_row_is_not_mistaken_for_a_key(keys, name):
    items = te.Embedding(9, 2, optimizer=RULE, keys=keys)
    items.write_rows([901], [[1e5, 0]])
    with pytest.raises(ValueError, match=f"{name} in table"):
        te.unconvert(items, dtype=torch.float16)


def test_a_new_weight_that_no_lookup_would_read_is_refused():
    served = te.unconvert(te.Embedding(9, 2), dtype=torch.int8)
    with pytest.raises(AttributeError, match="Use write_rows"):
        served.weight = torch.ones(9, 2)


@pytest.mark.parametrize("dtype", [None, *STORAGE])
def test_activations_keep_their_dtype(dtype):
    model = Model(RULE, {"dtype": torch.bfloat16})
    model.head.bfloat16()
    served, arguments = te.unconvert(model, dtype=dtype), batch(3)
    actual, expected = served(*arguments), model(*for_training(*arguments))
    del actual["rounded"], expected["rounded"]  # A value near the edge of a bucket may cross it.
    close(actual, expected, 0.1)
    assert served.float()(*arguments)["score"].dtype == torch.float32


class Scaled(nn.Embedding):
    def scaled(self, ids):
        return 2 * self(ids)


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_ties_hooks_subclasses_and_wrappers(dtype):
    stock = nn.ModuleDict({"a": Scaled(9, 4), "b": nn.EmbeddingBag(9, 4), "inner": nn.Sequential(nn.Embedding(9, 4))})
    stock.b.weight = stock.a.weight
    stock.a.register_forward_hook(lambda module, arguments, output: output + 1)
    model = te.convert(stock, RULE)
    model.inner = torch.compile(model.inner, backend="eager")
    served, ids = te.unconvert(nn.DataParallel(model), dtype=dtype), torch.tensor([3, 4])
    close(served.a.scaled(ids), model.a.scaled(ids), 0.03)
    assert type(served.inner) is nn.Sequential and isinstance(served.a, Scaled)
    assert len([*served.parameters(), *served.buffers()]) == 2


def test_a_served_subclass_is_pickled():
    served, ids = te.unconvert(te.convert(nn.Sequential(Scaled(9, 4)), RULE), dtype=torch.int8), torch.tensor([3, 4])
    close(pickle.loads(pickle.dumps(served))[0].scaled(ids), served[0].scaled(ids), 0)


def test_a_table_with_no_rule_stays_tied_to_a_linear_and_keeps_its_parametrizations_result():
    model = nn.Sequential(te.Embedding(9, 4), nn.Linear(4, 9), te.Embedding(9, 4))
    model[1].weight = model[0].weight
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    served = te.unconvert(model)
    assert served[0].weight is served[1].weight and type(served[2]) is nn.Embedding
    close(served[2].state_dict(), {"weight": model[2].weight}, 0)
    close(te.unconvert(model, dtype=torch.int8)[2].weight, model[2].weight, 0.01)


def test_a_served_model_is_copied_and_pickled_under_public_names():
    served, _ = models(torch.int8)
    assert {name.split(".")[0] for name in classes_named_by(served)} <= set(te.__all__)
    close(copy.deepcopy(served)(*batch(3)), served(*batch(3)), 0)


def test_what_cannot_be_copied_is_refused():
    class Doubled(te.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    for model, options, error, message in [
        (nn.Sequential(Doubled(9, 2)), {}, TypeError, "'0' has a forward of its own"),
        (te.Embedding(9, 2, device="meta", optimizer=RULE), {}, ValueError, "meta device"),
        (te.Embedding(9, 2), {"dtype": torch.uint8}, ValueError, "dtype must be"),
        (nn.Embedding(9, 2), {"dtype": torch.int8}, ValueError, "Convert it first"),
        ({}, {}, TypeError, "an nn.Module"),
    ]:
        with pytest.raises(error, match=message):
            te.unconvert(model, **options)


@pytest.mark.parametrize(
    ("ids", "weights", "error", "message"),
    [
        (pair([1], [2, 6]), None, te.InvalidIdError, r"sample 1: id 6 is not in \[0, 6\)"),
        (torch.tensor([[1, 1], [1, 1], [1, -2]]), None, te.InvalidIdError, "sample 2: id -2"),
        (np.array([2**64 - 1], np.uint64), None, te.InvalidIdError, "id 18446744073709551615"),
        ((torch.tensor([1, 2]), torch.tensor([1])), None, ValueError, r"offsets\[0\] is 1"),
        ((torch.tensor([1, 2]), torch.tensor([0, 2, 1])), None, ValueError, r"offsets\[2\] is 1"),
        ((torch.tensor([1, 2]), torch.tensor([0, 3])), None, ValueError, r"offsets\[1\] is 3"),
        (te.Ragged([1, 2], [0, 1]), None, ValueError, r"offsets\[1\] is 1"),
        (torch.tensor([1.0]), None, ValueError, "must be integers"),
        (torch.tensor(1), None, ValueError, "no axis"),
        ([1, 2], None, ValueError, "Convert a list"),
        (torch.eye(2).long().to_sparse(), None, TypeError, "the pair"),
        (torch.tensor([1]), torch.ones(1), ValueError, "take no weights"),
        (pair([1], [2]), torch.ones(3), ValueError, "one real weight for each id"),
        (pair([1], [2]), pair([1.0, 1.0], []), ValueError, "do not line up"),
        (pair([1], [2]), torch.tensor([1, torch.nan]), ValueError, "sample 1: a weight is nan"),
    ],
)
def test_bad_input_raises(ids, weights, error, message):
    with pytest.raises(error, match=message):
        te.unconvert(small.embedding(padding_id=-1))(ids, weights)
