"""What needs no second shard: the keywords, and how rows and requests spread."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torch_tpu_embed as te
from tests.distributed.worlds import LOOPBACK, make_mesh
from tests.support.devices import ROOT
from torch_tpu_embed._core.kernels import request_rows
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.entries import stack_bags
from torch_tpu_embed._plan import NO_ROW, RowMap

FEATURE = te.FeatureConfig(te.TableConfig(4, 2))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"process_group": "world"}, "must be a ProcessGroup"),
        ({"process_group": 1, "mesh": 1}, "not both"),
        ({"gradient_reduction": "max"}, "gradient_reduction"),
        pytest.param({"mesh": [0, 1]}, "must be a torch_xla", marks=pytest.mark.xla),
    ],
)
def test_bad_placement_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        te.TPUEmbedding(FEATURE, te.SGD(), **keywords)


@pytest.mark.xla
def test_mesh_needs_spmd_mode():
    import torch_xla.runtime as xr

    with pytest.raises(ValueError, match="use_spmd"):
        te.TPUEmbedding(FEATURE, te.SGD(), mesh=make_mesh(xr.global_runtime_device_count()))


def _request(row_map, ids, run):
    batch = stack_bags(row_map, [0], [Bags(ids, None, None, (len(ids),))], 1)
    return request_rows(row_map, batch, run)


@given(st.integers(1, 9), st.lists(st.integers(0, 49), max_size=40))
def test_each_distinct_id_is_asked_once_of_its_owner(shards, ids):
    asked = _request(RowMap((50,), shards), np.array(ids, np.int64), 40).rows.reshape(shards, 40)
    owners, places = np.nonzero(asked != NO_ROW)
    assert sorted(asked[owners, places] * shards + owners) == sorted(set(ids))


@pytest.mark.parametrize(("shards", "limit"), [(8, 1.05), (64, 1.25)])
def test_power_law_ids_spread_evenly(shards, limit):
    ranks = np.random.default_rng(0).zipf(1.1, 100_000)
    ids = ranks[ranks <= 10_000_000][:65_536] - 1
    asked = _request(RowMap((10_000_000,), shards), ids, len(ids)).rows.reshape(shards, -1)
    load = (asked != NO_ROW).sum(1)
    assert load.max() < limit * load.mean()


def test_the_manuals_torchrun_script_runs_and_exits(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "sharding.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```py\n(# torchrun .*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
