"""A checkpoint loads on any number of devices or ranks."""

import itertools
import os
import shutil
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.checkpoint.support import Model, Run, assert_same, read_manifest, snapshot, use_small_pieces
from tests.distributed.worlds import LOOPBACK, make_mesh
from tests.support.devices import Counters, run_child, sync
from torch_tpu_embed._checkpoint.chunks import ChunkReader, ChunkWriter
from torch_tpu_embed._checkpoint.folder import open_folder
from torch_tpu_embed._checkpoint.manifest import Array, Manifest
from torch_tpu_embed._xla import adapter

STEPS = 2


def on_one_device(folder, device):
    Run(Model(1, device=device), device).resume(folder).train(STEPS).save(folder)


def on_mesh(folder, *shape):
    import torch_xla
    from torch_xla.distributed.spmd import mark_sharding

    torch_xla.runtime.use_spmd()
    use_small_pieces()
    mesh = make_mesh(*shape)
    model = Model(1, device="xla", mesh=mesh)
    # The weight takes several blocks, and the bias one.
    for parameter in model.head.parameters():
        mark_sharding(parameter, mesh, ("data", None)[: parameter.ndim])
    sync()
    shardings = [torch_xla._XLAC._get_xla_sharding_spec(parameter) for parameter in model.head.parameters()]
    counters = Counters()
    run = Run(model, "xla").resume(folder)
    assert [torch_xla._XLAC._get_xla_sharding_spec(parameter) for parameter in model.head.parameters()] == shardings
    assert all("devices=" in sharding for sharding in shardings) and not counters.fallbacks
    te.load(plain := Model(2), folder)
    assert_same(snapshot(model), snapshot(plain))
    run.train(STEPS).save(folder)


def on_ranks(folder, *sizes):
    """Groups of each size take over in turn."""
    import torch._dynamo  # once, instead of by every rank

    torch.multiprocessing.start_processes(_rank, (folder, sizes), max(sizes), start_method="fork")


def _rank(rank, folder, sizes):
    use_small_pieces()
    dist.init_process_group("gloo", f"file://{folder}.store-{os.getppid()}", timedelta(seconds=120), max(sizes), rank)
    for size in sizes:
        group = dist.new_group(list(range(size)))
        if rank < size:
            model = DistributedDataParallel(Model(1, process_group=group), process_group=group)
            Run(model, "cpu", rank, size).resume(folder).train(STEPS).save(folder)
            manifest = read_manifest(folder)
            for table in manifest["tables"]:
                for name, first, _ in manifest["arrays"][table["weight"]]["chunks"]:
                    assert int(name.split("-")[0]) == first % size, "a rank wrote rows that it does not hold"
        dist.barrier()


def assert_as_if_never_stopped(folder, legs):
    resumed, unbroken = Run(Model(1)).resume(folder), Run(Model()).train(STEPS * legs)
    assert resumed.step == unbroken.step
    torch.testing.assert_close(
        snapshot(resumed.train(1).model), snapshot(unbroken.train(1).model), rtol=1e-4, atol=1e-5
    )


def mesh_leg(folder, *shape):
    run_child(on_mesh, folder, *shape, devices=torch.Size(shape).numel())


def ranks_leg(folder, *sizes):
    run_child(on_ranks, folder, *sizes, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK)


def test_training_moves_between_groups_of_ranks(tmp_path):
    Run(Model()).train(STEPS).save(folder := str(tmp_path / "run"))
    ranks_leg(folder, 2, 4, 4, 3, 2)
    assert_as_if_never_stopped(folder, 6)


@pytest.mark.xla
def test_training_moves_to_a_mesh_and_back(tmp_path):
    Run(Model()).train(STEPS).save(folder := str(tmp_path / "run"))
    mesh_leg(folder, 2)
    assert_as_if_never_stopped(folder, 2)


@pytest.mark.xla
@pytest.mark.exhaustive
def test_saved_on_two_devices_and_resumed_on_one_or_four(tmp_path):
    Run(Model()).train(STEPS).save(folder := str(tmp_path / "run"))
    mesh_leg(folder, 2)
    shutil.copytree(folder, copy := tmp_path / "copy")
    on_one_device(copy, "xla")
    assert_as_if_never_stopped(copy, 3)
    mesh_leg(folder, 2, 2)
    assert_as_if_never_stopped(folder, 3)


@pytest.mark.xla
@pytest.mark.exhaustive
def test_training_moves_between_every_kind_of_placement(tmp_path):
    Run(Model()).train(STEPS).save(folder := str(tmp_path / "run"))
    mesh_leg(folder, 8)
    ranks_leg(folder, 3)
    mesh_leg(folder, 4)
    mesh_leg(folder, 2)
    ranks_leg(folder, 4)
    on_one_device(folder, "xla")
    assert_as_if_never_stopped(folder, 7)


def on_hosts(folder):
    torch.multiprocessing.start_processes(_host, (folder,), 2, start_method="fork")


def _host(rank, folder):
    """XLA's CPU device cannot span processes. Each of these has a whole mesh, and is told that it has half."""
    import torch_xla

    torch_xla.runtime.use_spmd()
    use_small_pieces()
    adapter.spmd_host_count = lambda: 2
    model = te.Embedding(75, 4, optimizer=te.Adagrad(), mesh=make_mesh(2))
    with pytest.raises(RuntimeError, match="need a process group to share a checkpoint"):
        te.save(model, folder)
    dist.init_process_group("gloo", f"file://{folder}.store-{os.getppid()}", timedelta(seconds=120), 2, rank)
    te.load(model, folder)
    te.save(model, folder, [torch.ones(2), torch.arange(600.0).to("xla")])


@pytest.mark.xla
def test_the_hosts_of_a_mesh_share_the_writing(tmp_path):
    source, target = (te.Embedding(75, 4, optimizer=te.Adagrad()) for _ in range(2))
    te.save(source, folder := tmp_path / "run")
    run_child(on_hosts, str(folder), devices=2, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK)
    assert_same(te.load(target, folder), [torch.ones(2), torch.arange(600.0)])
    assert_same(snapshot(target), snapshot(source))
    assert {name[:5] for name, *_ in read_manifest(folder)["arrays"][0]["chunks"]} == {"00000", "00001"}


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 30), st.integers(1, 9), st.data())
def test_any_rows_can_be_read_from_any_stride(size, stride, length, step, data):
    whole, array = torch.randn(size, 3), Array("float32", [size, 3], stride)
    with tempfile.TemporaryDirectory() as root:
        folder = open_folder(root)
        folder.create("data")
        writer = ChunkWriter(folder, "data", 0, int)
        for remainder, start in itertools.product(range(stride), range(0, size, stride * length)):
            writer.add(0, start + remainder, whole[start + remainder :: stride][:length])
        writer.flush()
        array.chunks = [chunk for _, chunk in writer.chunks]
        reader = ChunkReader(folder, Manifest("data", writer.files, [array], [], {}, None), int)
        rows = range(data.draw(st.integers(0, size)), data.draw(st.integers(0, size)), step)
        for name in reader.files_of(0, rows):
            reader.verify(name)
        assert_same(reader.read(0, rows), whole[rows.start : rows.stop : step])
