"""`preflight` as users call it. Each report costs a process, so the grids are in test_tpu_programs."""

import dataclasses
import os
import resource
import sys

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.keys.twins import hashed_row
from tests.support.devices import run_child
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._modules.tpu_embedding import collection_of
from torch_tpu_embed._tpu import launch
from torch_tpu_embed._tpu.job import Job

IDS = torch.arange(256).view(64, 4)


def _embedding(rows=1000, dim=64, rule=te.SGD(), **placement):  # noqa: B008
    return te.TPUEmbedding(te.FeatureConfig(te.TableConfig(rows, dim)), rule, device="meta", **placement)


def _ask_about_fifty_gigabytes():
    embedding, environment = _embedding(10**8, 128), dict(os.environ)
    fitting, short = (te.preflight(embedding, IDS, topology) for topology in ("v5p", "v6e:2x2"))
    assert fitting.fits and fitting.in_place and fitting.excess_bytes == 0 and fitting.collectives == {}
    assert 512 * 10**8 <= fitting.table_bytes <= fitting.bytes_per_chip < 513 * 10**8
    assert "scatter" in fitting.hlo and "47.68 GiB" in str(fitting) and "scatter" not in repr(fitting)
    assert not short.fits and short.in_place is None and "NO, over by 16.44 GiB" in str(short)
    assert short.bytes_per_chip == pytest.approx(fitting.bytes_per_chip, rel=0.01)
    assert dict(os.environ) == environment and "jax" not in sys.modules
    with open("/proc/self/status") as status:  # unlike getrusage, this leaves out the memory of pytest's process
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert 1024 * (own + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) < 2 * 10**9


@pytest.mark.tpu_compiler
def test_fifty_gigabytes_fit_v5p_but_not_v6e_and_asking_takes_little_memory():
    run_child(_ask_about_fifty_gigabytes)


@pytest.mark.tpu_compiler
def test_sharding_makes_them_fit():
    report = te.preflight(_embedding(10**8, 128), IDS, "v6e", sharded=True)
    assert report.fits and report.in_place and report.chips == 4
    assert report.bytes_per_chip == pytest.approx(512 * 10**8 / 4, rel=0.01)
    assert set(report.collectives) == {"all-to-all"} and "all-to-all per chip" in str(report)
    assert 2 * IDS.numel() * 512 <= report.collectives["all-to-all"] < 2**22


@pytest.mark.tpu_compiler
def test_an_abort_is_an_exception_with_its_message(monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--no_such_compiler_flag=1")
    with pytest.raises(RuntimeError, match="no_such_compiler_flag"):
        te.preflight(_embedding(), IDS, "v5p")


@pytest.mark.parametrize(
    "topology", ["v9", "", "v5p:2x2", "v6e:2x2x1", "v6e:3x2", "v6e:0x2", "v5p:64x64x64", "v5p-8", 4]
)
def test_an_unknown_topology_lists_examples(topology):
    with pytest.raises(ValueError, match="Unknown topology .* 'v6e:16x16'"):
        te.preflight(_embedding(), IDS, topology)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(ImportError, match=r"libtpu: pip install 'torch-tpu-embed\[tpu\]'"):
        te.preflight(_embedding(), IDS, "v5p")


def test_bad_input_raises_as_in_a_lookup():
    embedding, bad = _embedding(), torch.tensor([1, 1000])
    for features in (bad, embedding.prepare(bad)):
        with pytest.raises(te.InvalidIdError, match="sample 1: id 1000"):
            te.preflight(embedding, features, "v5p")
    with pytest.raises(ValueError, match="another configuration"):
        te.preflight(embedding, _embedding(rows=2000).prepare(IDS), "v5p")
    with pytest.raises(ValueError, match="sharded"):
        te.preflight(embedding, IDS, "v5p", sharded="yes")
    with pytest.raises(TypeError, match="TPUEmbedding"):
        te.preflight(torch.nn.Embedding(4, 4), IDS, "v5p")
    with pytest.raises(ValueError, match="mode='max'"):
        te.preflight(te.EmbeddingBag(1000, 4, mode="max"), IDS, "v5p")
    with pytest.raises(ValueError, match="v4"):
        te.preflight(_embedding(backend="sparsecore"), IDS, "v4")


@pytest.fixture
def job_of(monkeypatch, tmp_path):
    """What the child process would read."""

    def round_trip(job):
        job.write(tmp_path)
        return Job.read(tmp_path)

    monkeypatch.setattr(launch, "_run", round_trip)
    return lambda module, features: te.preflight(module, features, "v5p")


def test_the_child_gets_the_tables_as_they_are_now(job_of):
    rules = [te.Adam(lambda: 0.1, clipvalue=(None, 2.0)), te.FTRL(0.5), te.RowwiseAdagrad(epsilon=0.1), None]
    quantization = te.QuantizationConfig(4, -1, 1)
    tables = [
        te.TableConfig(300, 8, lambda t: t.zero_(), r, "sum", f"../{i}", quantization) for i, r in enumerate(rules)
    ]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables]).bfloat16()
    embedding.tables["../1"].requires_grad_(False)
    sent = job_of(embedding, [IDS] * 4).tables
    assert [table.optimizer for table in sent] == [dataclasses.replace(rules[0], learning_rate=1.0), *rules[1:]]
    assert [table.trainable for table in sent] == [True, False, True, True]
    assert {(table.dtype, table.quantization_config) for table in sent} == {(torch.bfloat16, quantization)}


def test_a_batch_reaches_the_child_with_its_weights(job_of):
    first, second = te.TableConfig(10, 8, combiner="sum"), te.TableConfig(20, 8, combiner="sum")
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in (first, second, first)], te.SGD())
    features = [te.Ragged.from_lists([[1, 2], []]), te.Ragged.from_lists([[], [19], [3]]), torch.tensor([7])]
    weights = [None, te.Ragged(torch.tensor([0.5, 2.0]), [0, 0, 1, 2]), None]
    sent = job_of(embedding, embedding.prepare(features, weights)).features
    assert [(table, *(np.asarray(part).tolist() for part in bags[:4])) for table, bags in sent] == [
        (0, [1, 2], [0, 2, 2], [1, 1], [2]),
        (1, [19, 3], [0, 0, 1, 2], [0.5, 2], [3]),
        (0, [7], [0, 1], [1], [1]),
    ]


@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_child_gets_hashed_rows_and_a_vocabularys_keys(job_of, is_prepared):
    tables = [te.TableConfig(300, 8, keys=keys) for keys in (te.Hashed(3), te.Vocabulary(2))]
    embedding, keys = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], te.SGD()), [2**60, -1, 2**60]
    features = [torch.tensor(keys)] * 2
    job = job_of(embedding, embedding.prepare(features) if is_prepared else features)
    assert [table.keys for table in job.tables] == [None, te.Vocabulary()]
    assert [bags.ids.tolist() for _, bags in job.features] == [[hashed_row(key, 3, 300) for key in keys], keys]


def _trace_a_vocabulary():
    from torch_tpu_embed._tpu import child
    from torch_tpu_embed._xla import adapter

    bags = Bags(np.array([2**60, -1]), None, None, (2,))
    for trainable in (True, False):
        table = te.TableConfig(300, 8, None, te.SGD(), trainable=trainable, keys=te.Vocabulary())
        embedding = child._module_on_placeholders(Job([table], [(0, bags)], "auto", None, 1))
        activations = child._trace_step(embedding, [bags])
        assert te.summary(embedding).tables["table_0"]["distinct_rows"] == 2
        assert adapter.hlo_proto([*collection_of(embedding).table_set.stacks[0].store.tensors(), *activations])


@pytest.mark.jax
@pytest.mark.exhaustive
def test_the_child_traces_a_vocabulary_with_rows_for_its_keys():
    run_child(_trace_a_vocabulary)


def test_the_drop_ins_are_accepted(job_of):
    rows = job_of(te.Embedding(300, 8, optimizer=te.SGD(), device="meta"), IDS)
    assert rows.tables[0].optimizer == te.SGD() and rows.features[0][1].shape == (64, 4)
    ((_, bags),) = job_of(te.EmbeddingBag(300, 8, padding_idx=0), IDS).features
    assert bags.shape == (64,) and len(bags.ids) == 255 and bags.gains[-1] == 0.25
