"""Scenarios in which ranks must not hang, lose a checkpoint, or give a key another's row."""

import copy
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.checkpoint.test_ranks import shared_folder
from tests.distributed import groups
from tests.distributed.worlds import GLOO, MESH, scenario
from tests.keys.test_forgetting import check_a_forgotten_key_takes_its_gradient_along
from tests.moments import support
from torch_tpu_embed._checkpoint.folder import DiskFolder
from torch_tpu_embed._core.table_rows import TableRows


@scenario(GLOO)
def another_thread_may_not_use_the_group(world):
    model, optimizer, *_ = groups.sharded_and_stock(world)
    twin, ids = copy.deepcopy(model), groups.batch(world.rank)
    with shared_folder() as folder, ThreadPoolExecutor(1) as pool:
        for module in (model, twin):
            uses = [
                (te.save, module, folder),
                (te.load, module, folder),
                (te.unconvert, module),
                (copy.deepcopy, module),
                (module.state_dict,),
                (module.items.reset_rows, [1]),
            ]
            for use in uses:
                future = pool.submit(*use)
                model(ids).backward()
                optimizer.step()
                with pytest.raises(RuntimeError, match="Thread 'MainThread' uses tables on this process group"):
                    future.result(60)
        assert not os.listdir(folder)
        saving = pool.submit(te.save, te.unconvert(model), folder / "served")  # It has no sharded table.
        model(ids).backward()
        optimizer.step()
        saving.result(60)
        pool.submit(torch.no_grad()(model), ids).result(60)  # Evaluation and searches claim nothing.
        pool.submit(model.items.top_k, torch.ones(1, 4), 1).result(60)
        model.state_dict()
        pool.submit(lambda: model(ids).backward()).result(60)  # Training may move to another thread.
        pool.submit(optimizer.step).result(60)
        pool.shutdown()  # Once that has ended, any may save.
        te.save(model, folder)
        te.load(twin, folder)
    torch.testing.assert_close(twin.items.state_dict(), model.items.state_dict())


@scenario(GLOO)
def all_ranks_refuse_to_save_what_one_has_partly_loaded(world):
    table = te.Embedding(9, 2, optimizer=te.SGD(), **world.placement)
    state = table.state_dict()
    if world.rank == 1:
        with mock.patch.object(TableRows, "write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            table.load_state_dict(state)
    with shared_folder() as folder, pytest.raises(RuntimeError, match="partly loaded"):
        te.save(table, folder)


@scenario(GLOO)
def join_is_refused_and_the_loops_that_it_names_work(world):
    model, optimizer, *_ = groups.sharded_and_stock(world)
    ddp, steps = DistributedDataParallel(model), []
    batches = [groups.batch(number) for number in range(3 + (world.rank == 1))]

    def train(loader):
        for ids in loader:
            optimizer.zero_grad()
            ddp(ids).backward()
            optimizer.step()
            steps.append(len(ids))

    with pytest.raises(RuntimeError, match=r"empty batches.*throw_on_early_termination=True"), ddp.join():
        train(batches)
    assert not steps
    most = torch.tensor(len(batches))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    train(itertools.islice(itertools.chain(batches, itertools.repeat(batches[0][:0])), int(most)))
    assert steps == [8, 8, 8, 8 * (world.rank == 1)]
    with pytest.raises(RuntimeError, match="exhausted"), ddp.join(throw_on_early_termination=True):
        train(batches)
    assert len(steps) == 7


@scenario(GLOO)
def no_rank_waits_while_older_files_are_removed(world):
    model, remove = te.Embedding(9, 2, optimizer=te.SGD(), **world.placement), DiskFolder.remove
    with shared_folder() as folder:
        te.save(model, folder)

        def once_the_others_have_returned(*arguments):
            deadline = time.monotonic() + 60
            while len(list(folder.glob("returned-*"))) < world.ranks - 1:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            remove(*arguments)

        with mock.patch.object(DiskFolder, "remove", once_the_others_have_returned):
            te.save(model, folder)
        (folder / f"returned-{world.rank}").touch()
        assert world.rank or len(list(folder.glob("te-data-*"))) == 1


@scenario(GLOO + MESH, sampled_in=["mesh2"])
def a_forgotten_key_takes_its_gradient_along(world):
    for moment in ("before backward", "before step"):
        check_a_forgotten_key_takes_its_gradient_along(world.placement, te.Adagrad(0.1), moment, world.sync)


@scenario(GLOO)
def copies_of_a_vocabulary_agree_whichever_results_a_rank_keeps(world):
    with pytest.warns(UserWarning, match="no update rule"):
        table = te.Embedding(4, 1, keys=te.Vocabulary(), **world.placement)

    def write(*keys):
        own = torch.tensor(keys)[world.rank :: world.ranks]
        table.write_rows(own, own[:, None])

    write(1, 2, 3, 4)
    kept = table(torch.tensor([1, 2] if world.rank == 0 else [], dtype=torch.int64))
    write(5, 6)
    assert table.keys().tolist() == [3, 4, 5, 6] and kept.requires_grad
    support.assert_own_rows(table.keys(), table.read_rows(table.keys()))
