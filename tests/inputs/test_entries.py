import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.entries import stack_bags
from torch_tpu_embed._plan import RowMap


@given(
    size=st.sampled_from([3, 2**16 + 1, 2**24, 2**24 + 1, 2_000_000_000]),
    shards=st.sampled_from([1, 3, 256]),
    seed=st.integers(0, 1000),
)
def test_deduplication_equals_unique_at_any_table_size(size, shards, seed):
    rng, row_map = np.random.default_rng(seed), RowMap((size,), shards)
    ids = rng.choice([0, size - 1, *rng.integers(size, size=50)], 200)
    (entries,) = stack_bags(row_map, [0], [Bags(ids, None, None, (200,))], 1).parts
    assert np.array_equal(entries.addresses // row_map.rows + entries.addresses % row_map.rows * shards, ids)
    distinct, counts = np.unique(entries.addresses, return_counts=True)
    assert np.array_equal(entries.distinct, distinct) and np.array_equal(np.diff(entries.order_splits), counts)
    assert np.array_equal(entries.order, np.argsort(entries.addresses, kind="stable"))
