"""The host's packing, against jax-tpu-embedding's own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.entries import stack_bags
from torch_tpu_embed._plan import RowMap
from torch_tpu_embed._xla.sparsecore import csr

SAMPLES = 8  # on each core


def draw_bags(seed, grid, size, longest):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, longest + 1, grid.size * SAMPLES)
    ids, gains = random.integers(0, size, lengths.sum()), random.integers(-2, 5, lengths.sum()) / 2
    return Bags(ids, np.pad(lengths.cumsum(), (1, 0)), gains.astype(np.float32), (len(lengths),))


def route(bags, grid, size):
    row_map = RowMap((size,), grid.chips)
    return csr.route(stack_bags(row_map, [0], [bags], grid.chips).parts, row_map, grid)


def preprocess(bags, grid, size, most):
    """The reference's buffers and statistics for the same lookups.

    It gives each core a run of bags, and deals ids to cores. We deal bags to cores, and ids to chips first.
    """
    import jax
    from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

    row, chip = np.divmod(bags.ids, grid.chips)
    ids = (row // grid.cores * grid.size + chip * grid.cores + row % grid.cores).astype(np.int32)
    order = np.arange(grid.size * SAMPLES).reshape(grid.chips, SAMPLES, grid.cores).swapaxes(1, 2).ravel()
    features, weights = np.empty(len(order), object), np.empty(len(order), object)
    for place, bag in enumerate(order):
        run = slice(*bags.splits[bag : bag + 2])
        features[place], weights[place] = ids[run], bags.gains[run]

    table = embedding_spec.TableSpec(
        name="table",
        vocabulary_size=size + grid.size,
        embedding_dim=8,
        initializer=jax.nn.initializers.zeros,
        optimizer=embedding_spec.SGDOptimizerSpec(),
        combiner="sum",
        max_ids_per_partition=most,
        max_unique_ids_per_partition=most,
    )
    shapes = {"input_shape": (len(order), 1), "output_shape": (len(order), 8)}
    specs = [embedding_spec.FeatureSpec(name="feature", table_spec=table, **shapes)]
    embedding.prepare_feature_specs_for_training(specs, grid.chips, grid.cores)
    result, statistics = embedding.preprocess_sparse_dense_matmul_input(
        [features], [weights], specs, grid.chips, grid.chips, num_sc_per_device=grid.cores, has_leading_dimension=True
    )
    packed = result.sparse_dense_matmul_input
    buffers = (packed.lhs_row_pointers, packed.lhs_embedding_ids, packed.lhs_sample_ids, packed.lhs_gains)
    return [np.asarray(one["table"]) for one in buffers], statistics


@pytest.mark.parametrize("cores", [2, 4])
@pytest.mark.parametrize("chips", [1, 2, 4, 8, 16])  # the reference aborts on any other number
@given(seed=st.integers(0, 2**32), size=st.sampled_from([1, 7, 300, 10**6]), longest=st.integers(0, 12))
def test_buffers_equal_those_of_jax_tpu_embedding(chips, cores, seed, size, longest):
    pytest.importorskip("jax_tpu_embedding")
    grid, most = csr.Grid(chips, cores), SAMPLES * 12
    bags = draw_bags(seed, grid, size, longest)
    (pointers, *theirs), statistics = preprocess(bags, grid, size, most)
    entries = route(bags, grid, size)
    own_pointers, *own = csr.pack(entries, grid, most * grid.size)

    np.testing.assert_array_equal(own_pointers, pointers, strict=True)
    # The reference leaves each segment uninitialised after its last partition.
    used = np.arange(most * grid.size) < -(-pointers.reshape(grid.size, -1)[:, -1:] // 8) * 8
    for actual, expected in zip(own, theirs):
        np.testing.assert_array_equal(actual[used.reshape(chips, -1)], expected[used.reshape(chips, -1)], strict=True)
    needs = csr.measure(entries, grid)
    assert needs.ids == statistics.max_ids_per_partition["table"].max()
    assert needs.distinct == statistics.max_unique_ids_per_partition["table"].max()
    assert needs.segment == used.sum(1).max()


@given(seed=st.integers(0, 2**32), chips=st.integers(1, 5), distinct=st.integers(3, 30))
def test_a_split_keeps_every_entry_and_each_row_in_one_piece(seed, chips, distinct):
    grid, limits = csr.Grid(chips, 2), csr.Limits(32, distinct, 1024)
    entries = route(draw_bags(seed, grid, 400, 20), grid, 400)
    pieces = csr.split(entries, grid, limits, 200)

    assert all(limits.holds(csr.measure(piece, grid)) for piece in pieces)
    assert sorted(entry for piece in pieces for entry in zip(*piece)) == list(zip(*entries))
    rows = [set(zip(piece.partitions % grid.size, piece.rows)) for piece in pieces]
    assert sum(map(len, rows)) == len(set().union(*rows))


def test_one_row_is_never_split():
    grid = csr.Grid(1, 2)
    entries = route(Bags(np.zeros(40, np.int64), None, None, (40,)), grid, 5)
    assert csr.split(entries, grid, csr.Limits(16, 16, 64), 32) is None


@given(seed=st.integers(0, 2**32), chips=st.integers(1, 5))
def test_joined_batches_stay_in_order(seed, chips):
    grid = csr.Grid(chips, 4)
    first, second = (route(draw_bags(seed + index, grid, 50, 5), grid, 50) for index in range(2))
    expected = sorted([*zip(*first), *zip(*second._replace(samples=second.samples + SAMPLES))])
    assert list(zip(*csr.join([first, second], [SAMPLES, SAMPLES]))) == expected
