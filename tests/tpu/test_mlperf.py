"""The tables of MLPerf's DLRM-DCNv2, sharded. With `-s`, it prints figures for docs/tpu.md."""

import numpy as np
import pytest

import torch_tpu_embed as te
from scripts.dlrm.sizes import MLPERF
from torch_tpu_embed._tpu.topology import Topology

pytestmark = [pytest.mark.tpu_compiler, pytest.mark.exhaustive]

DIM, GLOBAL_BATCH = MLPERF.bottom[-1], MLPERF.batch_size
ROWS, IDS_PER_SAMPLE = MLPERF.rows, MLPERF.bags


def _power_law(generator, rows, shape):
    ranks = np.floor((rows + 1) ** generator.random(shape) - 1).astype(np.int64)
    return ranks * 2654435761 % rows


@pytest.mark.parametrize("topology", ["v5p:2x2x2", "v5p:4x4x8", "v6e:4x4", "v6e:16x16"])
def test_the_tables_compile_in_place(topology):
    features = [te.FeatureConfig(te.TableConfig(rows, DIM, combiner="sum")) for rows in ROWS]
    embedding = te.TPUEmbedding(features, te.Adagrad(0.004), device="meta")
    generator, chips = np.random.default_rng(0), Topology.parse(topology).chips
    batch = [_power_law(generator, rows, (GLOBAL_BATCH // chips, ids)) for rows, ids in zip(ROWS, IDS_PER_SAMPLE)]
    report = te.preflight(embedding, batch, topology, sharded=True)
    print(f"\n{report}")
    assert report.fits and report.in_place
    assert 1 <= report.table_bytes / (2 * 4 * DIM * sum(ROWS) / chips) < 1.01
    assert set(report.collectives) == {"all-to-all"}
    assert " while(" not in report.hlo
