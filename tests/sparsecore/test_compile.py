"""The real ops, through the TPU compiler."""

import numpy as np
import pytest

import torch_tpu_embed as te
from tests.sparsecore import support
from torch_tpu_embed._backends.sparsecore.generations import MAX_SAMPLES, generation_named

pytestmark = pytest.mark.tpu_compiler

GIGABYTE = 10**9
CRITEO_ROWS = [
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
]


@pytest.fixture(autouse=True)
def _needs_the_extra():
    pytest.importorskip("jax_tpu_embedding")


def sampled(cases, *default):
    return [case if case in default else pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def compile_tables(rows, dim, rule, features, topology, sharded):
    configs = [te.FeatureConfig(te.TableConfig(size, dim, combiner="sum")) for size in rows]
    embedding = te.TPUEmbedding(configs, rule, device="meta", backend="sparsecore")
    report = te.preflight(embedding, features, topology, sharded=sharded)
    print(report)
    assert report.fits and report.in_place
    assert 'async_execution_thread="sparsecore"' in report.hlo
    return report


SLICES = [("v5p", 1), ("v6e", 1), ("v5p", 4), ("v6e", 4), ("v5p:4x4x8", 128), ("v6e:16x16", 256)]
GRID = [(*where, dim) for dim in (8, 50, 64, 128) for where in SLICES]


@pytest.mark.parametrize(("topology", "chips", "dim"), sampled(GRID, ("v6e", 1, 50), ("v5p:4x4x8", 128, 8)))
def test_a_gigabyte_on_each_chip_updates_in_place(topology, chips, dim):
    """At dim 8 that would be too many rows for the large slices, so they get a little less."""
    rows = min(chips * GIGABYTE // (4 * dim), 2 * 10**9)
    ids = np.random.default_rng(0).integers(0, rows, (1024, 8))
    report = compile_tables([rows], dim, te.Adagrad(0.1), [ids], topology, chips > 1)
    assert report.chips == chips
    assert report.temp_bytes < 0.05 * min(GIGABYTE, rows * 4 * dim / chips)


def test_onehot_compiles_for_four_v5p_chips():
    rows, random = [min(size, 10**6) for size in CRITEO_ROWS], np.random.default_rng(0)
    ranks = [np.floor((size + 1.0) ** random.random(1024) - 1).astype(np.int64) for size in rows]
    ids = [rank * 2654435761 % size for rank, size in zip(ranks, rows)]
    compile_tables(rows, 64, te.Adagrad(0.1), ids, "v5p", True)


@pytest.mark.parametrize(("topology", "rule"), sampled([(t, r) for t in ("v5p", "v6e") for r in (0, 1, 3)], ("v6e", 3)))
def test_every_option_of_the_rules_compiles(topology, rule):
    compile_tables([10**7], 16, support.RULES[rule], [np.arange(64)], topology, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", [8, 56, 128, 136, 256, 512])
@pytest.mark.parametrize("topology", ["v5p", "v6e"])
def test_the_largest_batch_compiles_in_passes(topology, dim):
    """As many bags as a chip takes, which ask for half again as many rows as a pass takes."""
    generation = generation_named(topology)
    distinct = generation.max_distinct(dim) * generation.cores * 3 // 2
    ids = np.random.default_rng(0).integers(0, distinct, (MAX_SAMPLES * generation.cores, 2))
    compile_tables([GIGABYTE // dim], dim, support.RULES[-1], [ids], topology, False)
