"""What XLA compiles for a search and for a full softmax."""

import re

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import run_child
from tests.tpu import steps
from torch_tpu_embed._modules.tpu_embedding import collection_of
from torch_tpu_embed._tables import storage
from torch_tpu_embed._tpu import compiler, hlo
from torch_tpu_embed._tpu.topology import Topology
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.runtime import PlaceholderRuntime

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module", params=[10**6, pytest.param(10**7, marks=pytest.mark.exhaustive)])
def rows(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("programs")
    steps.dump_steps(folder, [f"{call}-{count}" for call in ("top_k", "softmax") for count in (rows // 10, rows)])
    return folder


def new_bytes(folder, name):
    """The memory of the program's temporaries and results. An input that it updates in place does not count."""
    text = max((folder / name).glob("module_*buffer-assignment.txt")).read_text()
    allocations = re.findall(r"^allocation \d+: size (\d+)(.*)", text, re.MULTILINE)
    assert any("parameter" in kind for _, kind in allocations)
    total = sum(int(size) for size, kind in allocations if "parameter" not in kind)
    print(f"{name}: {total / 1e6:.1f} MB")
    return total


@pytest.mark.parametrize("call", ["top_k", "softmax"])
def test_ten_times_the_rows_take_no_more_instructions(folder, rows, call):
    small, large = (list(hlo.instructions(steps.program(folder, f"{call}-{n}", "after"))) for n in (rows // 10, rows))
    assert len(small) == len(large) and "while" in {one.opcode for one in large}


def test_top_k_builds_nothing_table_sized(folder, rows):
    assert hlo.arrays_built(steps.program(folder, f"top_k-{rows}", "after"), lambda count: count >= rows) == []
    assert new_bytes(folder, f"top_k-{rows}") < 2e6


def test_cross_entropy_builds_only_the_gradient(folder, rows):
    assert 0 <= new_bytes(folder, f"softmax-{rows}") - 4 * rows * steps.SEARCHED_DIM < 2e6


@pytest.mark.exhaustive
def test_the_step_of_every_row_needs_little_beside_the_gradient(tmp_path):
    """XLA's CPU device builds the squares of the gradient to take its norm."""
    steps.dump_steps(tmp_path, ["softmax_step", "clipped_softmax_step"])
    gradient = 4 * steps.SOFTMAX_ROWS * steps.DIM
    assert new_bytes(tmp_path, "softmax_step") < 1.5 * gradient
    assert new_bytes(tmp_path, "clipped_softmax_step") < 2.5 * gradient


def _traced_search():
    """The 100 best of 10M rows for 1,024 queries, on a table that takes no memory."""
    table = te.TableConfig(10**7, 64, name="items")
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.Adagrad(0.1), device="meta")
    storage.move(collection_of(embedding), PlaceholderRuntime(adapter.current_device()))
    queries, exclude = torch.ones(1024, 64).to("xla"), te.Ragged.from_lists([range(100)] * 1024)
    proto = adapter.hlo_proto(embedding.tables["items"].top_k(queries, 100, exclude=exclude))
    lines, lanes = max(compiler.parameter_shapes(proto))
    assert lines >= 10**7 and lanes == 128
    return proto, (lines * lanes, 4 * lines * lanes)


def _compile_search(topology):
    proto, table = _traced_search()
    report = compiler.compile_step(proto, [], [table], Topology.parse(topology))
    print(f"{topology}: {report.temp_bytes / 2**20:.0f} MiB of temporaries")
    assert report.fits and report.in_place and report.temp_bytes < 256 * 2**20


@pytest.mark.jax
def test_the_search_for_the_tpu_compiler_can_be_traced():
    _traced_search()


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("topology", ["v5p", "v6e"])
def test_a_search_of_10m_rows_needs_under_256_mib_on_a_tpu(topology):
    print(run_child(_compile_search, topology, **compiler.OFFLINE))
