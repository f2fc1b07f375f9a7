"""Ranks save and load together, and fail together."""

import contextlib
import errno
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.checkpoint.support import Model, assert_refused, assert_same, contents, snapshot, use_small_pieces
from tests.distributed import worlds
from tests.distributed.worlds import scenario
from torch_tpu_embed._checkpoint.participants import ranks_of


@contextlib.contextmanager
def shared_folder():
    use_small_pieces()
    ranks = ranks_of(nn.Identity())
    with tempfile.TemporaryDirectory() as own:
        yield Path(ranks.gather(own)[0])
        ranks.gather(None)


@scenario(["gloo2", "replicas4"])
def sharded_tables_round_trip(world):
    with shared_folder() as folder:
        te.save(Model(**world.placement), folder, {"rank": world.rank})
        model = Model(1, **world.placement)
        assert te.load(model, folder) == {"rank": 0}
        assert_same(snapshot(model), snapshot(Model(**world.alone)))


@scenario(["gloo2"])
def the_dense_state_is_that_of_rank_0(world):
    with shared_folder() as folder:
        for placement in (world.placement, {}):
            model = Model(**placement)
            nn.init.constant_(model.head.bias, world.rank + 1)
            te.save(model, folder, [torch.ones(400)] * (1 - world.rank))
            assert_same(te.load(model, folder), [torch.ones(400)])
            assert model.head.bias.eq(1).all()


@scenario(["gloo2"])
def ddp_and_bare_models_load_each_other(world):
    with shared_folder() as folder:
        te.save(DistributedDataParallel(Model(1, rules=False)), folder)
        te.load(bare := Model(2, rules=False), folder)
        assert_same(snapshot(bare), snapshot(Model(1, rules=False)))
        te.save(Model(3, **world.placement), folder)
        te.load(wrapped := DistributedDataParallel(Model(4, **world.placement)), folder)
        assert_same(snapshot(wrapped.module), snapshot(Model(3)))


@scenario(["gloo2"])
def a_group_of_one_saves_alone(world):
    with tempfile.TemporaryDirectory() as folder:
        if world.rank == 1:
            te.save(Model(5, **world.alone), folder, "mine")
            assert te.load(Model(**world.alone), folder) == "mine"


@scenario(["gloo2"])
def groups_of_different_sizes_are_refused(world):
    with shared_folder() as folder, pytest.raises(ValueError, match=r"groups of different sizes, \[1, 2\]"):
        te.save(nn.Sequential(Model(**world.placement), Model(**world.alone)), folder)


@scenario(["gloo2"])
def a_full_disk_on_one_rank_stops_all(world):
    with shared_folder() as folder:
        te.save(Model(**world.placement), folder)
        before = contents(folder)
        for placement, failing in [(world.placement, 0), (world.placement, 1), ({}, 0)]:
            full = mock.patch("os.fsync", side_effect=[None, OSError(errno.ENOSPC, "No space left")])
            model = Model(1, **placement)
            with (
                full if world.rank == failing else contextlib.nullcontext(),
                pytest.raises(OSError, match=f"No space left.*0000{failing}-000001") as raised,
            ):
                te.save(model, folder)
            assert isinstance(raised.value, RuntimeError) == (world.rank != failing)
            dist.barrier()  # rank 0 tidies up
            assert contents(folder) == before


@scenario(["gloo2"])
def bad_arguments_on_one_rank_stop_all(world):
    with shared_folder() as folder:
        model = Model(**world.placement)
        with pytest.raises(TypeError, match="a checkpoint cannot hold"):
            te.save(model, folder, object() if world.rank else None)
        with pytest.raises(ValueError, match="different tables"):
            te.save(te.Embedding(5 + world.rank, 2, optimizer=te.SGD()), folder)
        with pytest.raises(OSError, match="must pass the same folder"):
            te.save(model, folder / str(world.rank))
        assert world.rank or not contents(folder / "0")


@scenario(["gloo2"])
def ranks_must_load_the_same_checkpoint(world):
    with shared_folder() as folder:
        model = Model(**world.placement)
        te.save(model, folder / "0")
        kind = FileNotFoundError if world.rank else RuntimeError
        assert_refused(model, folder / str(world.rank), kind, "There is no checkpoint")
        te.save(model, folder / "1")
        assert_refused(model, folder / str(world.rank), ValueError, "different checkpoints.*load again")


@scenario(["gloo2"])
def damage_that_one_rank_finds_stops_all(world):
    with shared_folder() as folder:
        te.save(Model(**world.placement), folder)
        (file,) = folder.rglob("00001-000000.safetensors")
        if world.rank == 0:
            file.write_bytes(file.read_bytes()[::-1])
        assert_refused(Model(1, **world.placement), folder, ValueError, f"{file.name} does not match its checksum")


@pytest.mark.parametrize("case", worlds.cases(globals()))
def test_scenario(case, check_scenario):
    check_scenario(case)
