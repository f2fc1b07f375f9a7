"""`hash_strings` and `Hashed`."""

import copy
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import torch_tpu_embed as te
from tests.distributed.worlds import World
from tests.keys import twins
from tests.keys.model import splitmix64
from tests.support.devices import sync

# This is xxHash's own test vector for no input.
EMPTY = 0x2D06800538D394C2


def test_the_hashes_never_change():
    assert splitmix64(0) == 0xE220A8397B1DCDAF  # the generator's published first output
    assert te.hash_strings(["", "apple"]).tolist() == [EMPTY, 5871078790819449344]
    for seed in (0, 7, 2**64 - 1):
        table = te.Embedding.from_pretrained(torch.arange(1009.0)[:, None], keys=te.Hashed(seed))
        rows = [twins.hashed_row(key, seed, 1009) for key in twins.KEYS]
        assert table(torch.from_numpy(twins.KEYS)).view(-1).tolist() == rows


WORDS = ["a", "naïve", "", "日本語", "a"]


@pytest.mark.parametrize(
    "make",
    [
        tuple,
        np.array,
        lambda words: np.array(words, object),
        lambda words: [word.encode() for word in words],
        lambda words: np.array([word.encode() for word in words]),
        pd.Series,
        lambda words: pd.Series(words, dtype="string"),
        pd.Categorical,
        pa.array,
        lambda words: pa.chunked_array([words[:2], words[2:]]),
        lambda words: pa.array(words).dictionary_encode(),
        lambda words: pa.array([word.encode() for word in words], pa.large_binary()),
    ],
)
def test_every_container_gives_the_same_keys(make):
    keys = te.hash_strings(make(WORDS))
    assert keys.dtype == torch.int64 and keys.tolist() == [te.hash_strings(word).item() for word in WORDS]
    assert len(set(keys.tolist())) == 4


def test_the_shape_is_kept():
    grid = [["a", "b", "c"], ["d", "e", "f"]]
    expected = te.hash_strings(list("abcdef")).view(2, 3)
    for values in (grid, np.array(grid), pd.DataFrame(grid), np.array(grid).T.copy().T):
        assert torch.equal(te.hash_strings(values), expected)
    assert te.hash_strings([]).shape == (0,) and te.hash_strings("abc").shape == ()


@pytest.mark.parametrize(
    "values",
    [
        ["a", None],
        pd.Series(["a", np.nan]),
        pd.Series(["a", pd.NA], dtype="string"),
        pd.Categorical(["a", None]),
        pa.array(["a", None]),
        np.ma.array(["a", "b"], mask=[False, True]),
    ],
)
def test_a_null_needs_a_key(values):
    with pytest.raises(ValueError, match="value 1 is null.*missing=-1"):
        te.hash_strings(values)
    assert te.hash_strings(values, missing=2**64 - 1).tolist() == [te.hash_strings("a").item(), -1]


@pytest.mark.parametrize(
    ("values", "error", "match"),
    [
        (["a", 3], TypeError, "value 1 is 3.*Integers are keys"),
        ([["a"], ["b", "c"]], TypeError, "Ragged.from_lengths"),
        (["\ud800"], ValueError, "no UTF-8 form"),
    ],
)
def test_what_is_not_text_is_refused(values, error, match):
    with pytest.raises(error, match=match):
        te.hash_strings(values)


@pytest.mark.parametrize("ids", [["a", "b"], [["a"], ["b"]], np.array(["a"]), pd.Series(["a"]), pa.array([b"a"]), "a"])
def test_strings_as_ids_name_the_function(ids):
    embedding = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(4, 2, keys=te.Hashed())), te.SGD())
    table, bags = te.Embedding(4, 2, keys=te.Vocabulary()).eval(), te.EmbeddingBag(4, 2)
    for call in (embedding, table, bags, table.read_rows, te.Ragged.from_lists, lambda ids: te.Ragged(ids, [0, 1])):
        with pytest.raises((TypeError, ValueError), match="hash_strings"):
            call(ids)


@pytest.mark.parametrize("step", [1, 2**32, 1024])
def test_patterned_keys_spread_evenly(step):
    table = te.Embedding.from_pretrained(torch.arange(1024.0)[:, None], keys=te.Hashed())
    counts = table(torch.arange(102_400) * step).long().view(-1).bincount(minlength=1024)
    assert 0.8 < counts.float().var() / 100 < 1.2  # as a Poisson distribution has


def test_a_hashed_table_trains_as_a_plain_one(device):
    world = World("alone", 1, {"device": device}, sync=lambda: sync(device))
    twins.check_against_plain(world, te.Hashed(3), te.Adagrad(0.1), steps=2)


@pytest.mark.parametrize("rule", [None, te.Adagrad(0.1)])
def test_rows_by_key(rule):
    table = te.Embedding(5, 2, keys=te.Hashed(), optimizer=rule)
    first, second = [key for key in range(50) if twins.hashed_row(key, 0, 5) == 3][:2]
    table.write_rows([first], [[1.0, 2.0]])
    assert table.read_rows([second]).tolist() == [table.weight[3].tolist()] == [[1, 2]]
    with pytest.raises(ValueError, match=f"keys {first} and {second} share row 3"):
        table.write_rows([first, second], torch.zeros(2, 2))
    with pytest.raises(ValueError, match=f"Key {first} .* is written twice"):
        table.write_rows([first, first], torch.zeros(2, 2))
    before = table.weight.detach().clone()
    table.reset_rows([first, second])
    assert (table.weight != before).any(1).tolist() == [False, False, False, True, False]
    with pytest.raises(ValueError, match="keeps no list of keys"):
        table.keys()


def test_a_batch_belongs_to_its_seed():
    def make(keys):
        return te.TPUEmbedding(te.FeatureConfig(te.TableConfig(4, 2, keys=keys)), te.SGD())

    for other in (None, te.Hashed(1), te.Vocabulary()):
        with pytest.raises(ValueError, match="prepared for another configuration"):
            make(te.Hashed())(make(other).prepare(torch.tensor([1])))


def _hashed_modules(seed, rule):
    tables = [te.TableConfig(9, 2, name="plain"), te.TableConfig(9, 2, name="a.b", keys=te.Hashed(seed))]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], rule)
    drop_in = torch.nn.Sequential(te.EmbeddingBag(9, 2, optimizer=rule, keys=te.Hashed(seed)))
    return [embedding, embedding.tables["a.b"], drop_in, te.unconvert(drop_in, dtype=torch.int8)]


@pytest.mark.parametrize("rule", [te.SGD(), None])
def test_a_state_dict_refuses_another_seed(rule):
    for source, same, other in zip(*(_hashed_modules(seed, rule) for seed in (2**64 - 1, 2**64 - 1, 0))):
        torch.save(source.state_dict(), file := io.BytesIO())
        state, before = torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(other.state_dict())
        with pytest.raises(RuntimeError, match=rf"keys=Hashed\(seed=0\), but was saved with .*seed={2**64 - 1}"):
            other.load_state_dict(state, strict=False)
        torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
        same.load_state_dict(state)
        torch.testing.assert_close(same.state_dict(), state, rtol=0, atol=0)
