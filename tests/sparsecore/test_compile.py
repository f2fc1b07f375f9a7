"""The real ops, through the TPU compiler."""

import numpy as np
import pytest

import torch_tpu_embed as te
from tests.sparsecore import support
from tests.support.devices import run_child
from torch_tpu_embed._tpu import child, compiler, launch
from torch_tpu_embed._xla.sparsecore.generations import MAX_DIM, MAX_IDS, MAX_SAMPLES, generation_named

pytestmark = pytest.mark.tpu_compiler

GIGABYTE = 10**9
CRITEO_ROWS = [
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
]


@pytest.fixture(autouse=True)
def _needs_the_extra():
    pytest.importorskip("jax_tpu_embedding")


def compile_tables(rows, dim, rule, features, topology, chips):
    configs = [te.FeatureConfig(te.TableConfig(size, dim, combiner="sum")) for size in rows]
    embedding = te.TPUEmbedding(configs, rule, device="meta", backend="sparsecore")
    report = te.preflight(embedding, features, topology, sharded=chips > 1)
    print(f"{topology}, {chips} chips, dim {dim}: {report.temp_bytes / 1e6:.1f} MB of temporaries", flush=True)
    assert report.fits and report.in_place and report.chips == chips
    assert 'async_execution_thread="sparsecore"' in report.hlo
    return report


def compile_gigabytes(topologies, chips, dims):
    """A gigabyte of weights on each chip, or at dim 8 on the large slices, as many rows as a table may have."""
    launch._run = child.compile_job  # this process is already a child, so every report need not start one
    for dim in dims:
        rows = min(chips * GIGABYTE // (4 * dim), 2 * 10**9)
        ids = np.random.default_rng(0).integers(0, rows, (1024, 8))
        for topology in topologies:
            report = compile_tables([rows], dim, te.Adagrad(0.1), [ids], topology, chips)
            assert report.temp_bytes < 0.05 * rows * 4 * dim / chips


@pytest.mark.parametrize(
    ("topologies", "chips", "dims"),
    [
        (["v6e:16x16"], 256, [50]),
        pytest.param(["v6e:16x16"], 256, [8, 64, 128], marks=pytest.mark.exhaustive),
        pytest.param(["v5p:4x4x8"], 128, [8, 50, 64, 128], marks=pytest.mark.exhaustive),
        pytest.param(["v5p", "v6e"], 4, [8, 50, 64, 128], marks=pytest.mark.exhaustive),
        pytest.param(["v5p"], 1, [8, 50, 64, 128], marks=pytest.mark.exhaustive),
        pytest.param(["v6e"], 1, [8, 50, 64, 128], marks=pytest.mark.exhaustive),
    ],
)
def test_a_gigabyte_on_each_chip_updates_in_place(topologies, chips, dims):
    print(run_child(compile_gigabytes, topologies, chips, dims, devices=chips, **compiler.OFFLINE))


def test_onehot_compiles_for_four_v5p_chips():
    rows, random = [min(size, 10**6) for size in CRITEO_ROWS], np.random.default_rng(0)
    ranks = [np.floor((size + 1.0) ** random.random(1024) - 1).astype(np.int64) for size in rows]
    compile_tables(rows, 64, te.Adagrad(0.1), [rank * 2654435761 % size for rank, size in zip(ranks, rows)], "v5p", 4)


@pytest.mark.parametrize(
    ("topology", "rule"), [("v6e", 3), pytest.param("v5p", 1, marks=pytest.mark.exhaustive)], ids=["Adagrad", "SGD"]
)
def test_every_option_of_the_rules_compiles(topology, rule):
    compile_tables([10**7], 16, support.RULES[rule], [np.arange(64)], topology, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("topology", "dim"), [("v6e", 128), ("v6e", MAX_DIM), ("v5p", 128), ("v5p", MAX_DIM)])
def test_a_batch_at_every_limit_compiles_in_passes(topology, dim):
    generation = generation_named(topology)
    rows = generation.max_distinct(dim) * generation.cores * 3 // 2
    shape = (MAX_SAMPLES * generation.cores, MAX_IDS * generation.cores // MAX_SAMPLES)
    ids = np.random.default_rng(0).integers(0, rows, shape)
    compile_tables([GIGABYTE // dim], dim, support.RULES[-1], [ids], topology, 1)
