"""The compiled parts of a vocabulary, each against a plain reference."""

import functools
import hashlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import init

from tests.keys.programs import ODD_KEYS
from torch_tpu_embed._compiled import threads
from torch_tpu_embed._keys.distinct import distinct_keys
from torch_tpu_embed._keys.distributions import distribution_of
from torch_tpu_embed._keys.draw import draw_rows
from torch_tpu_embed._keys.index import Index
from torch_tpu_embed._keys.shard import NEWER, Shard
from torch_tpu_embed._keys.waiting import Waiting

ANY_KEY = st.sampled_from(ODD_KEYS) | st.integers(-(2**63), 2**63 - 1) | st.integers(-20, 20)


def check_distinct(keys):
    distinct, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    np.testing.assert_equal(distinct_keys(keys), (distinct, counts, places))


@given(st.lists(ANY_KEY, max_size=200))
def test_distinct_keys(keys):
    check_distinct(np.array(keys, np.int64))


@pytest.mark.parametrize(("count", "thread_count"), [(17, 1), (1000, 2), (200_000, 1), (70_000, 2), (70_000, 8)])
def test_distinct_keys_of_every_pattern(count, thread_count, monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: thread_count)
    random = np.random.default_rng(count)
    wide, ranks = random.integers(-(2**63), 2**63 - 1, count), (1e9 ** random.random(count)).astype(np.int64)
    for keys in (wide, ranks, ranks << 32, -ranks, wide >> random.integers(64, size=count), wide * 0, wide & 3 << 61):
        check_distinct(keys)
    check_distinct(wide & -(2**63))
    check_distinct(wide | 2**63 - 1)


@pytest.mark.parametrize("size", [1, 7, 300])
def test_the_index_against_a_dict(size):
    random, index, plain = np.random.default_rng(size), Index(np.zeros((size, 1), np.int64)), {}
    pool = np.array(ODD_KEYS + list(range(2, 2 * size)))
    for _ in range(300):
        leaving = random.permutation(list(plain))[: random.integers(size + 1)].astype(np.int64)
        index.remove(leaving, np.array([plain.pop(key) for key in leaving], np.int64))
        coming = dict(
            zip(
                random.permutation(np.setdiff1d(pool, np.array(list(plain), np.int64))),
                set(range(size)) - set(plain.values()),
            )
        )
        index.add(np.array(list(coming), np.int64), np.array(list(coming.values()), np.int64))
        plain |= coming
        assert index.find(pool).tolist() == [plain.get(key, -1) for key in pool]


@pytest.mark.timeout(60, method="thread")
def test_every_probe_ends_in_an_index_that_is_out_of_order():
    index, keys = Index(np.zeros((4, 1), np.int64)), np.arange(1, 4)
    index.remove(keys, keys)  # It has none of them.
    for key in range(10, 40):  # more than it has buckets
        index.add(np.array([key]), np.array([0]))
    assert index.buckets.all() and index.find(keys).tolist() == [-1] * 3
    index.remove(keys, np.array([0, 1, 2]))
    assert not index.buckets.all()


@pytest.mark.timeout(60, method="thread")
def test_the_search_for_room_ends_in_a_broken_ring():
    shard, rows = Shard(3), np.arange(3)
    shard.admit(rows, shard.find_room(3, [], 0), rows, 1)
    shard._records[1, NEWER] = 0
    assert shard.find_room(1, [rows], 1).size == 0
    shard.rebuild(rows[:1])
    assert [part.tolist() for part in shard.find_room(3, [], 1)] == [[0], [1, 2]]
    assert shard.find(rows).tolist() == [-1, 1, 2]


def test_keys_whose_tags_collide_are_told_apart():
    """Among so many keys, some hundreds of pairs share the 32 bits that the index keeps."""
    keys, index = np.arange(2_000_000), Index(np.zeros((1_000_000, 1), np.int64))
    index.add(keys[:1_000_000], keys[:1_000_000])
    assert np.array_equal(index.find(keys), np.where(keys < 1_000_000, keys, -1))


def test_waiting_counts_against_a_dict():
    random, waiting, plain = np.random.default_rng(0), Waiting(), {}
    for _ in range(200):
        keys = np.unique(random.integers(3000, size=random.integers(100))) << 32
        totals = waiting.take(keys) + 1
        assert totals.tolist() == [plain.pop(key, 0) + 1 for key in keys]
        waiting.put(keys[totals < 3], totals[totals < 3])
        plain.update(zip(keys[totals < 3], totals[totals < 3]))
    assert {key: count for key, count, _ in Waiting(waiting.export()).export()} == plain and len(waiting) == len(plain)


def test_a_shard_takes_at_most_64_bytes_a_row():
    shard, rows = Shard(10_000), np.arange(10_000)
    shard.admit(rows, shard.find_room(len(rows), [], 0), rows, 1)
    shard.forget(rows)
    arrays = [one for part in (shard, shard._index) for one in vars(part).values() if isinstance(one, np.ndarray)]
    assert sum({id(one): one.nbytes for one in arrays}.values()) <= 64 * 10_000


def drawn(initializer, keys, dim=64, seed=3):
    rows = np.empty((len(keys), dim), np.float32)
    draw_rows(distribution_of(initializer, dim), seed, keys, rows, np.arange(len(keys)))
    return torch.from_numpy(rows)


@pytest.mark.parametrize(
    ("initializer", "like"),
    [
        (None, functools.partial(init.trunc_normal_, std=1 / 8, a=-1 / 4, b=1 / 4)),
        (init.normal_, None),
        (functools.partial(init.normal_, mean=3, std=0.01), None),
        (functools.partial(init.trunc_normal_, mean=1, std=2, a=0.5, b=9), None),
        (functools.partial(init.trunc_normal_, std=0.02), None),
        (init.uniform_, None),
        (functools.partial(init.uniform_, a=-3, b=-1), None),
    ],
)
def test_new_rows_follow_the_initializers_distribution(initializer, like):
    ours = drawn(initializer, np.arange(4000) << 32).view(-1).sort().values
    theirs = (like or initializer)(torch.empty(len(ours))).sort().values
    distance = (torch.searchsorted(theirs, ours) - torch.arange(len(ours))).abs().max() / len(ours)
    assert distance < 2 * math.sqrt(2 / len(ours))  # Kolmogorov and Smirnov's test, at a level under 0.001
    torch.testing.assert_close(ours[[250, -250]], theirs[[250, -250]], rtol=0, atol=0.1 * theirs.std().item())


def test_a_normal_value_is_the_quantile_of_its_uniform_one():
    keys = np.arange(20_000)
    uniform = drawn(functools.partial(init.uniform_, a=-1, b=1), keys).double()
    torch.testing.assert_close(drawn(init.normal_, keys).double(), uniform.erfinv() * 2**0.5, rtol=1e-5, atol=1e-6)


def test_new_rows_never_change():
    """A saved run resumes with the rows that it would have drawn."""
    rows = [drawn(one, np.arange(2000), 300) for one in (None, init.normal_, init.uniform_)]
    assert hashlib.sha256(torch.cat(rows).numpy()).hexdigest()[:16] == "a7c4b9356a84abdc"


@pytest.mark.parametrize(
    ("initializer", "value"), [(init.zeros_, 0), (init.ones_, 1), (functools.partial(init.constant_, val=-2.5), -2.5)]
)
def test_constant_distributions(initializer, value):
    assert (drawn(initializer, np.arange(9)) == value).all()


def test_columns_keys_and_seeds_are_uncorrelated():
    keys = np.arange(40_000)
    rows = drawn(init.normal_, keys, 16)
    columns = torch.cat([rows, rows.square(), drawn(init.normal_, keys + 1, 16), drawn(init.normal_, keys, 16, 4)], 1)
    assert (torch.corrcoef(columns.T) - torch.eye(64)).abs().max() < 7 / math.sqrt(len(keys))
