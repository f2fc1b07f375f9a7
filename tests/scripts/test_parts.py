"""Batching, the data threads, AUC and the rating features, each against a plain reference."""

import hashlib
import threading

import numpy as np
import pandas as pd
import pytest
from dlrm import planted
from dlrm.auc import auc
from dlrm.hashing import mix
from dlrm.sizes import MLPERF
from hypothesis import given
from hypothesis import strategies as st
from movielens import ratings
from training.errors import UserError
from training.rows import ABSENT, in_batches, join, map_ahead, split


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 20), st.booleans())
def test_batches_do_not_depend_on_how_the_samples_were_cut(lengths, size, held_out):
    blocks = [{"x": part} for part in np.split(np.arange(sum(lengths)), np.cumsum(lengths))]
    kept = [x for x in range(sum(lengths)) if (x % 10 == 0) == held_out]
    batches = in_batches(split(blocks, held_out=held_out), size)
    assert [batch["x"].tolist() for batch in batches] == [kept[i : i + size] for i in range(0, len(kept), size)]


def test_map_ahead_keeps_the_order_and_works_on_other_threads():
    items = ((i, threading.get_ident()) for i in range(200))
    numbers, readers, workers = zip(*map_ahead(lambda item: (*item, threading.get_ident()), items))
    assert numbers == tuple(range(200)) and threading.get_ident() not in readers + workers


@pytest.mark.parametrize("in_source", [True, False])
def test_an_error_on_a_data_thread_is_raised_in_its_turn(in_source):
    def invert(x):
        return 6 // x

    results, items = [], [3, 2, 0, 1]
    with pytest.raises(ZeroDivisionError):
        results.extend(map_ahead(int, map(invert, items)) if in_source else map_ahead(invert, items))
    assert results == [2, 3]


@given(st.lists(st.tuples(st.booleans(), st.integers(-40, 40)), max_size=60))
def test_auc_is_the_share_of_pairs_in_order(samples):
    labels, logits = np.array([(False, 0), (True, 0), *samples], np.float32).T
    logits /= 8
    pairs = np.sign(logits[labels == 1][:, None] - logits[labels == 0])
    assert auc([(labels[:5], logits[:5]), (labels[5:], logits[5:])]) == pytest.approx((pairs.mean() + 1) / 2)


def test_auc_needs_both_labels():
    with pytest.raises(UserError, match="0 with a click and 3 without"):
        auc([(np.zeros(3), np.arange(3.0))])


def test_the_hash_is_splitmix64():
    """Stored tables depend on it. This is that generator's first output from seed 0."""
    assert mix(np.array([0])).tolist() == [0xE220A8397B1DCDAF]


def test_more_planted_rows_only_add_to_the_end():
    short, long = (join(list(planted.read(samples, seed=1))) for samples in (100, 9000))
    assert len(long["label"]) == 9000
    assert all(np.array_equal(short[name], long[name][:100]) for name in short)


def test_planted_categories_are_those_of_the_first_release():
    """Its checkpoints resume only on the same samples."""
    categories = join(list(planted.read(9000, seed=0)))["categories"]
    assert hashlib.sha256(categories.tobytes()).hexdigest().startswith("f25582b99a1809bf")


def test_mlperf_has_the_rows_and_ids_of_the_reference():
    assert (sum(MLPERF.rows), sum(MLPERF.bags)) == (204_184_588, 214)


def test_a_history_holds_only_earlier_training_ratings_of_its_user():
    random = np.random.default_rng(0)
    users, times = random.integers(0, 3, 150), random.permutation(150)
    frame = pd.DataFrame(
        {"userId": users, "timestamp": times, "movieId": range(150), "rating": 3.0, "year": np.nan, "genres": "A|B"}
    )
    data = ratings.from_frame(frame)
    assert data.held_out["movie"].ravel().tolist() == list(range(0, 150, 10))
    rows = join([data.train, data.held_out])
    for (row,), history in zip(rows["movie"], rows["history"]):
        past = [i for i in np.argsort(times) if i % 10 and users[i] == users[row] and times[i] < times[row]]
        assert history[history != ABSENT].tolist() == past[-ratings.HISTORY :]


def test_validation_never_sees_the_test_rows():
    tuning, final = ratings.load(validate=True), ratings.load(validate=False)
    assert len(final.held_out["rating"]) == 10_001
    np.testing.assert_array_equal(tuning.held_out["rating"], final.train["rating"][::10])
    np.testing.assert_array_equal(tuning.train["rating"], np.delete(final.train["rating"], np.s_[::10]))
