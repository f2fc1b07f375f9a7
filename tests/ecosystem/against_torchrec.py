"""TorchRec's own tensors as input, with its `EmbeddingBagCollection` as the oracle. `test_torchrec.py` runs these."""

import pickle
import re

import pytest
import torch
import torchrec
from torchrec import JaggedTensor, KeyedJaggedTensor, PoolingType

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import ROOT, sync
from tests.support.small import flat

ROWS, DIM, SAMPLES, RATE = 9, 4, 7, 0.5
TABLE_OF = {"watched": "video", "liked": "video", "tags": "tag"}
KEYS = ["tags", "unread", "watched", "liked"]


def twins(device, combiner, is_weighted):
    pooling = PoolingType[combiner.upper()]
    configs = [
        torchrec.EmbeddingBagConfig(
            ROWS, DIM, name, feature_names=[key for key in TABLE_OF if TABLE_OF[key] == name], pooling=pooling
        )
        for name in ("video", "tag")
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted)
    tables = {
        name: te.TableConfig(ROWS, DIM, bag.weight.detach().clone(), combiner=combiner, name=name)
        for name, bag in theirs.embedding_bags.items()
    }
    features = {key: te.FeatureConfig(tables[name]) for key, name in TABLE_OF.items()}
    return te.TPUEmbedding(features, te.SGD(RATE), device=device), theirs


def keyed_batch(strides=None):
    """With `strides`, each key stores that many bags, and inverse indices in another order of keys expand them."""
    lengths = torch.randint(4, (sum(strides or [SAMPLES] * len(KEYS)),), dtype=torch.int32)
    count, options = int(lengths.sum()), {}
    if strides:
        inverse = torch.stack([torch.randint(stride, (SAMPLES,)) for stride in reversed(strides)])
        options = {"stride_per_key_per_rank": [[one] for one in strides], "inverse_indices": (KEYS[::-1], inverse)}
    return KeyedJaggedTensor(KEYS, torch.randint(ROWS, (count,)), torch.randn(count), lengths, **options)


def assert_same_step(ours, found, theirs, expected):
    upstream = {key: torch.randn(SAMPLES, DIM) for key in TABLE_OF}
    steps = (te.EmbeddingOptimizer(ours), found), (torch.optim.SGD(theirs.parameters(), RATE), expected)
    for optimizer, outputs in steps:
        sum((outputs[key] * one.to(outputs[key].device)).sum() for key, one in upstream.items()).backward()
        optimizer.step()
    sync(found["tags"].device)
    torch.testing.assert_close(found, expected.to_dict(), check_device=False)
    for name, bag in theirs.embedding_bags.items():
        torch.testing.assert_close(ours.state_dict()[f"tables.{name}.weight"], bag.weight)


@pytest.mark.parametrize("strides", [None, [3, 1, SAMPLES, 2], [SAMPLES] * 4], ids=["plain", "shared", "permuted"])
@pytest.mark.parametrize(("combiner", "is_weighted"), [("sum", True), ("sum", False), ("mean", False)])
def test_results_and_updates_are_those_of_the_collection(device, combiner, is_weighted, strides):
    (ours, theirs), batch = twins(device, combiner, is_weighted), keyed_batch(strides)
    assert_same_step(ours, ours(batch, None if is_weighted else False), theirs, theirs(batch))


@pytest.mark.parametrize("weights", [None, False, dict.fromkeys(TABLE_OF, False)], ids=["own", "none", "none of each"])
def test_jagged_tensors_are_ragged_features(weights):
    (ours, theirs), batch = twins("cpu", "sum", weights is None), keyed_batch()
    assert_same_step(ours, ours({key: batch[key] for key in TABLE_OF}, weights), theirs, theirs(batch))


def two_bags(inverse, keys=("f",), lengths=(1, 1), **options):
    ids, inverse_indices = torch.tensor([0, 2]), (list(keys), torch.tensor(inverse))
    options |= {"stride_per_key_per_rank": [[2]], "inverse_indices": inverse_indices}
    return KeyedJaggedTensor(["f"], ids, lengths=torch.tensor(lengths), **options)


@pytest.mark.parametrize(("inverse", "expected"), [([1, 0], [3, 1]), ([0, 1, 0], [1, 3, 1]), ([], [1, 3])])
def test_each_sample_gets_its_own_bag_by_every_route(inverse, expected):
    embedding, batch = small.embedding(name="f"), two_bags([inverse], weights=torch.tensor([10.0, 0.0]))
    embedding.enqueue(batch, weights=False, training=False)
    prepared = pickle.loads(pickle.dumps(embedding.prepare(batch, weights=False)))
    for result in (embedding(batch, weights=False), embedding.dequeue(), embedding(prepared)):
        assert flat(result) == expected


def test_sequences_are_expanded_too():
    embedding = small.embedding(name="f", max_sequence_length=2)
    batch = two_bags([[1, 0, 0]], lengths=(2, 0), weights=torch.ones(2, requires_grad=True))
    assert flat(embedding(batch, weights=False)) == [0, 0, 1, 3, 1, 3]
    with torch.no_grad(), pytest.raises(ValueError, match="sequence feature.*weights=False"):
        embedding(batch)


@pytest.mark.parametrize(
    ("batch", "weights", "message"),
    [
        (two_bags([[0, 2]]), None, r"sample 1: its entry in inverse_indices is 2, which is not in \[0, 2\)"),
        (two_bags([[-1, 0]]), None, "sample 0: its entry in inverse_indices is -1"),
        (two_bags([[0, 1]], keys=["g"]), None, r"the key 'f' once among its inverse_indices, but has \['g'\]"),
        (two_bags([0, 1]), None, r"inverse_indices must be integers of shape \[1, samples\]"),
        (two_bags([[0.0, 1.0]]), None, "inverse_indices must be integers"),
        (two_bags([[0, 1]], lengths=(3, -1)), None, r"lengths must be integers from 0 on. Received: \[3, -1\]"),
        (two_bags([[0, 1]], lengths=(1, 2)), None, "add up to 3"),
        (two_bags([[0, 1]], weights=torch.ones(3)), None, "3 weights for 2 values"),
        (two_bags([[0, 1]]), True, "pass weights=False to ignore them"),
    ],
)
def test_bad_input_is_named(batch, weights, message):
    with pytest.raises(ValueError, match=message):
        small.embedding(name="f")(batch, weights)


@pytest.mark.parametrize("rule", [None, small.SGD], ids=["no rule", "sgd"])
def test_a_drop_in_takes_a_jagged_tensor(device, rule):
    table = te.EmbeddingBag.from_pretrained(small.values(), mode="sum", optimizer=rule).to(device)
    gains, lengths = torch.tensor([10.0, 1.0, 0.0], requires_grad=True), torch.tensor([2, 0, 1])
    bags = JaggedTensor(torch.tensor([0, 1, 2]), gains, lengths)
    assert flat(table(bags, per_sample_weights=False)) == [3, 0, 3]
    assert flat(table(bags, per_sample_weights=JaggedTensor(torch.full((3,), 2.0), lengths=lengths))) == [6, 0, 6]
    (result := table(bags)).sum().backward()
    assert flat(result) == [12, 0, 0] and flat(gains.grad) == [1, 2, 3]


def test_a_search_excludes_a_jagged_tensor():
    exclude = JaggedTensor(torch.tensor([5, 4]), offsets=torch.tensor([0, 2, 2]))
    _, ids = te.Embedding.from_pretrained(small.values()).top_k(torch.ones(2, 1), 1, exclude=exclude)
    assert ids.tolist() == [[3], [5]]


def test_the_example_of_weights_on_the_migration_page():
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/migrating-from-torchrec.md").read_text(), re.M | re.S)
    (example,) = [block for block in blocks if "weights=False" in block]
    assert "assert" in example
    exec(example, {"te": te, "torch": torch, "torchrec": torchrec})
