"""Bad input raises an error that names it, and changes nothing."""

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.support import small
from tests.support.small import bags, flat


def coo(indices, values, shape):
    return torch.sparse_coo_tensor(torch.tensor(indices).T, torch.tensor(values), shape, check_invariants=False)


IDS = coo([[0, 0], [1, 1]], [1, 2], (2, 2))
WEIGHTS = coo([[0, 0], [1, 1]], [1.0, 2.0], (2, 2))

BAD = [
    (torch.tensor([1]), torch.tensor([1.0]), "Weight specified for dense input"),
    (IDS, bags([1.0], [2.0]), "which does not match type input which is SparseTensor."),
    (bags([1], [2]), WEIGHTS, "which does not match type input which is RaggedTensor."),
    (bags([1], [2]), bags([1.0, 2.0], []), "do not line up"),
    (IDS, coo([[0, 1], [1, 1]], [1.0, 2.0], (2, 2)), "do not line up"),
    (bags([1], [2]), bags([1.0], [np.nan]), "sample 1: a weight is nan"),
    (bags([1], [2]), bags([1e300], [1.0]), "sample 0: a weight is 1e\\+300"),
    (bags([1]), te.Ragged(torch.ones(1, requires_grad=True), [0, 1]), "require a gradient"),
    (te.Ragged([1, 2, 3], [0, 2, 0, 3]), None, r"row_splits\[2\] is 0"),
    (te.Ragged([1, 2, 3], [1, 2, 3]), None, r"row_splits\[0\] is 1"),
    (te.Ragged([1, 2, 3], [0, 5, 3]), None, r"row_splits\[1\] is 5.* 3 values"),
    (te.Ragged([1, 2, 3], [0, 2]), None, r"row_splits\[1\] is 2.* 3 values"),
    (te.Ragged([1], [0.0, 1.0]), None, "row_splits must be integers"),
    (te.Ragged([[1]], [0, 1]), None, "Only rank 2 ragged tensor is supported"),
    (torch.tensor(1), None, "Only rank 1 and above dense tensor is supported"),
    (coo([[0]], [1], (2,)), None, "Only rank 2 and above sparse tensor is supported"),
    (coo([[1, 0], [0, 1], [1, 0]], [1, 2, 3], (2, 2)), None, r"coordinate \[1, 0\] is repeated"),
    (coo([[0, 2]], [1], (2, 2)), None, r"coordinate \[0, 2\] lies outside"),
    (coo([[0, 0]], [1], (2**40, 2)), None, "over the limit"),
    (torch.eye(2).long().to_sparse_csc(), None, "COO or CSR"),
    (torch.tensor([1.0]), None, "ids must be integers"),
    (torch.tensor([True]), None, "ids must be integers"),
    (np.array(["1"]), None, "ids must be integers"),
    (None, None, "Tensor, SparseTensor or RaggedTensor expected"),
    ([1, 2], None, "don't have the same nested structure"),
    (torch.empty(1, dtype=torch.int64, device="meta"), None, "meta device"),
]


@pytest.mark.parametrize(("ids", "weights", "message"), BAD, ids=[case[2][:30] for case in BAD])
def test_bad_input_changes_nothing(ids, weights, message):
    embedding = small.embedding()
    embedding.enqueue(torch.tensor([4]))
    for call in (embedding, embedding.enqueue, lambda *batch: embedding(embedding.prepare(*batch))):
        with pytest.raises(ValueError, match=message):
            call(ids, weights)
    assert flat(embedding.dequeue()) == [5]
    with pytest.raises(RuntimeError, match="nothing enqueued"):
        embedding.dequeue()
    assert small.weights(embedding) == small.ROWS


@pytest.mark.parametrize("bad", [6, -1, 2**32 + 1])
def test_a_bad_id_names_feature_sample_id_and_size(device, bad):
    embedding = te.TPUEmbedding({"a": {"b": te.FeatureConfig(small.table(), 1)}}, small.SGD, device=device)
    for ids in (bags([0], [1, bad]), torch.tensor([[0, 0], [1, bad]]), coo([[1, 5]], [bad], (2, 6))):
        with pytest.raises(te.InvalidIdError, match=rf"'a/b', sample 1: id {bad} is not in \[0, 6\)") as caught:
            embedding({"a": {"b": ids}})
    assert isinstance(caught.value, IndexError) and isinstance(caught.value, ValueError)


@pytest.mark.parametrize("ids", [np.array([2**64 - 1], np.uint64), np.array([-1], np.int8), np.array([6], ">i4")])
def test_bad_ids_of_any_integer_type(ids):
    with pytest.raises(te.InvalidIdError, match=f"id {ids[0]} "):
        small.embedding()(ids)


def test_structures_must_match():
    embedding, ids = te.TPUEmbedding((te.FeatureConfig(small.table()),) * 3, small.SGD), torch.tensor([1])
    with pytest.raises(ValueError, match="top level, feature_config calls for 3 entries, but the features hold 2"):
        embedding((ids, ids))
    with pytest.raises(ValueError, match="3 entries, but the weights hold 4"):
        embedding((ids, ids, ids), (None,) * 4)
    with pytest.raises(TypeError, match="don't have the same nested structure"):
        embedding({"a": ids})
    nested = te.TPUEmbedding({"x": {"a": te.FeatureConfig(small.table())}})
    with pytest.raises(ValueError, match=r"At 'x'.* lacks \['a'\] and adds \['b'\]"):
        nested({"x": {"b": ids}})


def test_output_shape_fixes_the_batch_size():
    embedding = small.embedding(output_shape=[2, 2])
    with pytest.raises(ValueError, match="Inconsistent shape founded for input feature"):
        embedding(torch.zeros(3, 2, 1, dtype=torch.int64))
    with pytest.raises(ValueError, match="should be the factor of the input data batch size"):
        embedding(bags([1], [2], [3]))


def test_sequences_take_no_weights():
    with pytest.raises(ValueError, match="but this is a sequence feature"):
        small.embedding(max_sequence_length=2)(bags([1]), bags([1.0]))


@pytest.mark.xla
def test_ids_on_the_device_are_refused():
    import torch_xla

    embedding, ids = small.embedding("xla"), torch.tensor([1]).to("xla")
    for call in (embedding, embedding.enqueue, torch_xla.compile(embedding.enqueue)):
        for value in (ids, te.Ragged(ids, [0, 1])):
            with pytest.raises(ValueError, match="which is on a TPU input device"):
                call(value)
