"""Every kind of input that means the same bags gives the same result."""

import collections
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tpu_embed as te
from tests.support import small
from tests.support.small import bags, flat


def nested(*rows):
    return torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def test_kinds_agree(device):
    embedding = small.embedding(device, padding_id=-1)
    unsorted = torch.sparse_coo_tensor([[1, 0, 0], [2, 1, 0]], [4, 2, 0], (2, 3), check_invariants=True)
    csr = torch.sparse_csr_tensor([0, 2, 3], [0, 1, 2], [0, 2, 4], (2, 3), check_invariants=True)
    padded = np.array([[0, 2], [-1, 4]])
    holes = torch.nested.narrow(torch.from_numpy(padded), 1, torch.tensor([0, 1]), torch.tensor([2, 1]), torch.jagged)
    lengths = te.Ragged.from_lengths(np.array([0, 2, 4], np.uint8), [2, 1])
    for ids in (bags([0, 2], [4]), lengths, nested([0, 2], [4]), holes, unsorted, csr, padded, padded.astype("i2")):
        assert flat(embedding(ids)) == [4, 5]


@pytest.mark.parametrize(("combiner", "expected"), [("sum", 10), ("mean", 2.5), ("sqrtn", 10 / 10**0.5)])
def test_weighted_pooling(device, combiner, expected):
    embedding = small.embedding(device, combiner=combiner)
    assert flat(embedding(bags([0, 2]), bags([1, 3]))) == [expected]
    assert flat(embedding(nested([0, 2]), nested([1.0, 3.0]))) == [expected]


def test_a_zero_denominator_gives_zeros_and_a_negative_weight_counts():
    assert flat(small.embedding(combiner="mean")(bags([0, 1], [0, 3]), bags([1, -1], [2, -1]))) == [0, -2]


def test_empty_input(device):
    embedding = small.embedding(device, te.Adagrad(0.1))
    optimizer = te.EmbeddingOptimizer(embedding)
    nothing = torch.zeros(0, dtype=torch.int64)
    for ids, rows in [(bags([], []), 2), (bags(), 0), (nothing, 0), (nothing.view(2, 0), 2), (nothing.view(0, 3), 0)]:
        output = embedding(ids)
        output.sum().backward()
        optimizer.step()
        assert output.shape == (rows, 1) and flat(output) == [0] * rows
    assert small.weights(embedding) == small.ROWS


def test_absent_entries_touch_nothing(device):
    decaying = te.SGD(0.0, weight_decay_factor=0.5)
    embedding = small.embedding(device, decaying, "mean", padding_id=-1, invalid_ids="drop", name="f")
    embedding.enqueue(torch.tensor([[1, -1, 77], [-5, -1, -1]]))
    assert flat(embedding.dequeue()) == [2, 0]
    embedding.apply_gradients(torch.zeros(2, 1, device=device))
    assert small.weights(embedding) == [1, 1, 3, 4, 5, 6]
    assert embedding.dropped_ids() == {"f": 2}


def test_sequences_keep_gaps_and_cut_ids_touch_nothing(device):
    embedding = small.embedding(device, te.SGD(0.0, weight_decay_factor=0.5), max_sequence_length=2, padding_id=0)
    embedding.enqueue(torch.tensor([[0, 1, 5], [3, 0, 5]]))
    output = embedding.dequeue()
    assert output.shape == (2, 2, 1) and flat(output) == [0, 2, 4, 0]
    embedding.apply_gradients(torch.zeros_like(output))
    assert small.weights(embedding) == [1, 1, 3, 2, 5, 6]


def test_output_shape_arranges_dense_ids():
    embedding, ids = small.embedding(output_shape=[2, 3]), torch.arange(6)
    for shape in [(6,), (2, 3), (2, 3, 1)]:
        assert torch.equal(embedding(ids.view(shape)), small.values().view(2, 3, 1))


def test_any_nesting_comes_back_and_a_list_may_stand_for_a_tuple():
    Pair = collections.namedtuple("Pair", "left right")
    feature, ids = te.FeatureConfig(small.table()), [torch.tensor([i]) for i in range(4)]
    embedding = te.TPUEmbedding({"z": Pair(feature, [feature]), "a": (feature, feature)})
    output = embedding({"a": [ids[0], ids[1]], "z": [ids[2], [ids[3]]]})
    assert list(output) == ["z", "a"] and type(output["z"]) is Pair and type(output["a"]) is tuple
    assert [x.item() for x in (*output["a"], output["z"].left, *output["z"].right)] == [1, 2, 3, 4]


def test_the_caller_keeps_its_buffers_and_may_reuse_them(device):
    embedding = small.embedding(device)
    ids, splits, weights = torch.tensor([3, 1, 1]).int(), torch.tensor([0, 1, 3]).int(), torch.ones(3)
    embedding.enqueue(te.Ragged(ids, splits), te.Ragged(weights, splits))
    assert (ids.tolist(), splits.tolist(), weights.tolist()) == ([3, 1, 1], [0, 1, 3], [1, 1, 1])
    for buffer in (ids, splits, weights):
        buffer.zero_()
    assert flat(embedding.dequeue()) == [4, 4]
    embedding.apply_gradients(torch.ones(2, 1, device=device))
    assert small.weights(embedding) == [1, 1.8, 3, 3.9, 5, 6]


class KeyedJagged:
    """The methods of TorchRec's KeyedJaggedTensor that the library reads."""

    def __init__(self, keys, values, lengths, weights=None):
        self.keys, self.values = lambda: keys, lambda: torch.tensor(values)
        self.lengths, self.weights_or_none = lambda: torch.tensor(lengths), lambda: weights


def test_keyed_jagged_tensors():
    embedding = te.TPUEmbedding({"a": te.FeatureConfig(t := small.table()), "x": te.FeatureConfig(t, name="b")})
    output = embedding(
        KeyedJagged(["b", "other", "a"], [0, 1, 99, 2], [2, 0, 0, 1, 0, 1], torch.tensor([1, 2, 0, 3.0]))
    )
    assert flat(output["x"]) == [5, 0] and flat(output["a"]) == [0, 9]
    with pytest.raises(ValueError, match="must have the key 'b'"):
        embedding(KeyedJagged(["a"], [0], [1]))


def test_prepare_is_small_and_its_batches_fit_only_their_configuration():
    big = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(10**5, 8, lambda t: t.fill_(1))), te.SGD(lambda: 0.1))
    pickled = pickle.dumps(big.prepare)
    assert len(pickled) < 2000
    batch = pickle.loads(pickle.dumps(pickle.loads(pickled)(torch.tensor([7]))))
    assert flat(big(batch)) == [1] * 8
    with pytest.raises(ValueError, match="another configuration"):
        small.embedding()(batch)
    with pytest.raises(ValueError, match="already holds its weights"):
        big(batch, torch.ones(1))


class Collate:
    def __init__(self, prepare):
        self.prepare = prepare

    def __call__(self, rows):
        return self.prepare(te.Ragged.from_lists(rows)), torch.tensor([len(row) for row in rows])


def test_batches_cross_loaders_whole_and_a_bad_id_raises_in_the_loop(device):
    embedding = small.embedding(device)
    loader = DataLoader([[0], [1, 2], [], [5], [6], [0]], 2, num_workers=2, collate_fn=Collate(embedding.prepare))
    if device == "xla":
        import torch_xla
        from torch_xla.distributed.parallel_loader import MpDeviceLoader

        loader = MpDeviceLoader(loader, torch_xla.device())
    seen = []
    with pytest.raises(te.InvalidIdError, match="id 6"):
        for batch, lengths in loader:
            assert lengths.device.type == device
            seen.append(embedding(batch).flatten().tolist())
    assert seen == [[1, 5], [0, 6]]


@pytest.mark.parametrize("keys", [None, te.Hashed(), te.Vocabulary()], ids=["rows", "hashed", "vocabulary"])
def test_a_batch_survives_pickling_with_its_weights_skips_and_errors(keys):
    table = te.TableConfig(6, 2, keys=keys)
    embedding = te.TPUEmbedding([te.FeatureConfig(table), te.FeatureConfig(table)], small.SGD)

    def sent(*arguments):
        return pickle.loads(pickle.dumps(embedding.prepare(*arguments)))

    arguments = [small.bags([1, 4], [], [4]), None], [small.bags([1.0, 3.0], [], [2.0]), None]
    found, skipped = embedding(sent(*arguments))
    assert skipped is None and found[0].all() and torch.equal(found, embedding(*arguments)[0])
    with pytest.raises(RuntimeError, match=r"row_splits\[1\] is 9"):
        embedding(sent([te.Ragged([1], [0, 9]), None]))


def test_a_batch_fits_only_the_keys_that_it_was_prepared_for():
    first, second = (
        te.TPUEmbedding(te.FeatureConfig(te.TableConfig(6, 2, keys=te.Hashed(seed))), small.SGD) for seed in (1, 2)
    )
    with pytest.raises(ValueError, match="another configuration"):
        second(first.prepare(torch.tensor([7])))


def test_bfloat16_weights_are_read_exactly():
    weights = torch.tensor([[-1.5, 0], [3e-30, 0], [7e20, 0]], dtype=torch.bfloat16)[:, 0]
    found = small.embedding()(bags([0], [0], [0]), te.Ragged(weights, [0, 1, 2, 3]))
    assert torch.equal(found[:, 0], weights.float())


@pytest.mark.parametrize(("offset", "length"), [(2, 2), (-1, 1), (1, -1)])
def test_a_bag_with_holes_must_lie_inside_the_values(offset, length):
    offsets, lengths = torch.tensor([0, offset, 3]), torch.tensor([1, length])
    with pytest.raises(ValueError, match=f"bag 1 has offset {offset} and length {length}, but there are 3 values"):
        small.embedding()(torch.nested.nested_tensor_from_jagged(torch.arange(3), offsets, lengths))
