"""What the TPU compiler makes of training steps. Nothing here runs on a TPU."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import run_child
from tests.tpu import steps
from torch_tpu_embed._tpu import child, compiler, hlo, launch
from torch_tpu_embed._tpu.topology import Topology
from torch_tpu_embed._xla import adapter

pytestmark = pytest.mark.tpu_compiler

GIGABYTE = 10**9
WIDTHS = [1, 8, 10, 16, 64, 96, 128, 192, 256]
ADAGRAD = te.Adagrad(0.1)


def _in_child(function, *arguments):
    print(run_child(function, *arguments, **compiler.OFFLINE))


def _report(topology, width, *rules, backend="auto", dtype=torch.float32):
    """`preflight` for a gigabyte under each rule and 8,192 ids in each, without a process for each report."""
    launch._run = child.compile_job
    rows = GIGABYTE // (dtype.itemsize * width)
    features = [te.FeatureConfig(te.TableConfig(rows, width, optimizer=rule, dtype=dtype)) for rule in rules]
    embedding = te.TPUEmbedding(features, device="meta", backend=backend)
    return te.preflight(embedding, [torch.randint(rows, (2048, 4)) for _ in rules], topology)


def _check(case, report, tables=1, fields=2):
    """`fields` counts the gigabytes of one table's weights and slots."""
    storage = report.table_bytes / (tables * fields * GIGABYTE)
    print(f"{report.topology} {case}: {report.temp_bytes / 1e6:.0f} MB of temporaries, {storage:.2f} times the size")
    assert report.fits and report.in_place
    assert hlo.arrays_built(report.hlo, lambda elements: elements > GIGABYTE // 40) == []
    assert " while(" not in report.hlo
    assert report.temp_bytes < 0.05 * tables * GIGABYTE
    assert 0.999 <= storage <= 1.35


def _check_widths(cases, stacks):
    rules = [dataclasses.replace(ADAGRAD, epsilon=number * 1e-8) for number in range(stacks)]
    for topology, width in cases:
        _check(f"{stacks} x width {width}", _report(topology, width, *rules), stacks)


def _check_a_sample():
    _check_widths([("v4", 64), ("v5e", 128), ("v5p", 10), ("v6e", 96)], 1)
    _check_widths([("v5p", 64)], 3)
    _check_naive_tables()
    _check_a_frozen_table()


def _check_a_frozen_table():
    tables = [te.TableConfig(GIGABYTE // 256, 64, trainable=trainable) for trainable in (False, True)]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], ADAGRAD, device="meta")
    _check("frozen", te.preflight(embedding, [torch.arange(64)] * 2, "v5p"), tables=2)


def _check_naive_tables():
    for width, in_place in ((64, False), (128, True)):
        shape = (GIGABYTE // (4 * width), width)
        table, ids = adapter.placeholder(shape, torch.float32), adapter.placeholder((8192,), torch.int32)
        proto = adapter.hlo_proto([table.index_add(0, ids, -0.1 * table.index_select(0, ids))])
        donors = [compiler.parameter_shapes(proto).index(shape)]
        report = compiler.compile_step(proto, donors, [(table.numel(), GIGABYTE)], Topology.parse("v5p"))
        assert report.in_place is in_place and (report.temp_bytes < GIGABYTE) is in_place
    assert compiler.compile_step(proto, [], [(table.numel(), GIGABYTE)], Topology.parse("v5p")).in_place is False
    assert _report("v5p", 64, None).in_place is False


def test_every_generation_updates_in_place_and_naive_tables_do_not():
    _in_child(_check_a_sample)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stacks", [1, 3])
@pytest.mark.parametrize("topology", ["v5p", "v6e"])
def test_every_width(topology, stacks):
    _in_child(_check_widths, [(topology, width) for width in WIDTHS], stacks)


def _check_rules(topology):
    for rule, fields in ((te.SGD(), 1), (te.Adam(), 3), (te.FTRL(), 3), (te.AdagradMomentum(), 3)):
        _check(type(rule).__name__, _report(topology, 64, rule), fields=fields)
    _check("RowwiseAdagrad", _report(topology, 64, te.RowwiseAdagrad()), fields=65 / 64)
    _check("bfloat16", _report(topology, 64, ADAGRAD, dtype=torch.bfloat16), fields=3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("topology", ["v5p", "v6e"])
def test_every_rule(topology):
    _in_child(_check_rules, topology)


def _check_sparsecore():
    report = _report("v6e", 64, ADAGRAD, backend="sparsecore")
    assert report.fits and report.in_place and 'async_execution_thread="sparsecore"' in report.hlo


@pytest.mark.exhaustive
@pytest.mark.skipif(not importlib.util.find_spec("jax_tpu_embedding"), reason="needs the sparsecore extra")
def test_preflight_compiles_the_backend_of_its_module():
    _in_child(_check_sparsecore)


def _check_dumped_step(folder, name, topologies, rows, tables):
    """Compiles the graph that torch-xla gave XLA's CPU device, with the donors that torch-xla chose."""
    from jax._src.lib import _jax

    text = steps.program(Path(folder), name, "before")
    donors = [int(n) for n in re.findall(r"\((\d+), {}\)", re.search(r"buffer_donor={ .*? }", text)[0])]
    proto = _jax.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    shapes = [shape for shape in compiler.parameter_shapes(proto) if shape and shape[0] >= rows]
    assert len(shapes) == tables < len(donors)
    sizes = [(lines * lanes, 4 * lines * lanes) for lines, lanes in shapes]
    for topology in topologies:
        report = compiler.compile_step(proto, donors, sizes, Topology.parse(topology))
        assert report.fits and report.in_place and " while(" not in report.hlo
        assert report.temp_bytes < 0.05 * tables * rows * steps.DIM * 4


@pytest.mark.parametrize(
    ("name", "topologies", "rows", "tables"),
    [
        ("gigabyte_with_a_dense_head", ["v5p", "v6e"], steps.GIGABYTE_ROWS, 1),
        pytest.param("converted_with_device_ids", ["v5p", "v6e"], steps.ROWS, 26, marks=pytest.mark.exhaustive),
    ],
)
def test_the_graph_of_a_real_sync(tmp_path, name, topologies, rows, tables):
    steps.dump_steps(tmp_path, [name])
    _in_child(_check_dumped_step, str(tmp_path), name, topologies, rows, tables)
