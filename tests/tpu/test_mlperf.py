"""The tables of MLPerf's DLRM-DCNv2, sharded. With `-s`, it prints the figures of docs/tpu.md."""

import numpy as np
import pytest

import torch_tpu_embed as te
from torch_tpu_embed._tpu.topology import Topology

pytestmark = [pytest.mark.tpu_compiler, pytest.mark.exhaustive]

# fmt: off
ROWS = [
    40000000, 39060192, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10, 2209, 11938, 155, 4,
    976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36,
]
# fmt: on
IDS_PER_SAMPLE = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
DIM, GLOBAL_BATCH = 128, 65_536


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
