"""Scenarios for what tools and torch's optimizers do to sharded tables."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.distributed.groups import Model, batch, close_models, sharded_and_stock
from tests.distributed.twins import close, values
from tests.distributed.worlds import GLOO, MESH, REPLICAS, scenario
from tests.support.devices import Counters


@scenario(GLOO)
def torchs_clipping_under_ddp_reaches_stocks_weights(world):
    for sparse_under in (None, torch.optim.SGD, torch.optim.Adagrad):
        model, optimizer, stock, stock_optimizer = sharded_and_stock(world, sparse_under)
        ddp = DistributedDataParallel(model)
        for step, size in enumerate([8, 1, 8]):
            ddp(batch(step, size)[world.share(size)]).backward()
            (stock(batch(step, size)) / world.ranks).backward()
            close(*(nn.utils.clip_grad_norm_(one.parameters(), 0.5) for one in (ddp, stock)))
            close(*(one.items.weight.grad.abs().max() for one in (model, stock)))
            for one, its_optimizer in [(ddp, optimizer), (stock, stock_optimizer)]:
                nn.utils.clip_grad_value_(one.parameters(), 0.05)
                its_optimizer.step()
                its_optimizer.zero_grad()
        close_models(model, stock)


@scenario(GLOO)
def a_rank_whose_shard_has_no_rows_of_the_batch_stays_in_step(world):
    edits = [
        lambda table: table.weight.grad.norm(),
        lambda table: table.weight.grad.clamp_(-0.5, 0.5).abs().max(),
        lambda table: nn.utils.clip_grad_norm_(table.parameters(), 0.5),
        lambda table: te.clip_grad_norm_(table, 0.5),
        lambda table: table.weight.grad.sum(0),
    ]
    for edit, is_sparse in itertools.product(edits, (False, True)):
        options = {"sparse": True} if is_sparse else {"optimizer": te.Adam(0.1, bias_correction=True)}
        results = []
        for placement, share in [(world.placement, world.share(1)), (world.alone, slice(None))]:
            table = te.Embedding(11, 2, _weight=values(11, 2), gradient_reduction="sum", **options, **placement)
            optimizer = torch.optim.SparseAdam(table.parameters(), 0.1) if is_sparse else te.EmbeddingOptimizer(table)
            seen = []
            for ids in ([0], [], [1]):
                optimizer.zero_grad()
                table(torch.tensor(ids, dtype=torch.int64)[share]).sin().sum().backward()
                seen += [edit(table), edit(table)]
                optimizer.step()
            results.append([seen, table.state_dict()["weight"], optimizer.state_dict()["state"]])
        torch.testing.assert_close(*results)


@scenario(GLOO)
def a_rank_that_reduces_a_gradient_alone_raises_on_all(world):
    for sparse_under in (None, torch.optim.SGD):
        model, optimizer, stock, stock_optimizer = sharded_and_stock(world, sparse_under)
        ddp = DistributedDataParallel(model)
        ddp(batch(0)[world.share(8)]).backward()
        for others in (optimizer.step, lambda model=model: model(batch(0))):
            with pytest.raises(RuntimeError, match=r"rank 0 is running \w*norm\(\) on the gradient of table 'items'"):
                others() if world.rank else model.items.weight.grad.norm()
        optimizer.step()
        (stock(batch(0)) / world.ranks).backward()
        stock_optimizer.step()
        close_models(model, stock)


@scenario(GLOO)
def sparse_state_moves_between_shards_and_stock(world):
    stock = nn.Embedding(11, 2, sparse=True, _weight=values(11, 2))
    table = te.convert(copy.deepcopy(stock), gradient_reduction="sum", **world.placement)
    optimizers = [torch.optim.SparseAdam(one.parameters(), 0.1) for one in (table, stock)]
    for step in range(4):
        ids = batch(step)[:, 0] % 11
        for module, optimizer, share in zip((table, stock), optimizers, (world.share(8), slice(None))):
            optimizer.zero_grad()
            module(ids[share]).sin().sum().backward()
            optimizer.step()
        states = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
        torch.testing.assert_close(*(state["state"] for state in states))
        for optimizer, state in zip(optimizers, reversed(states)):
            optimizer.load_state_dict(state)
    close_models(table, stock)


@scenario(GLOO)
def what_would_be_wrong_for_a_sparse_table_raises_and_changes_nothing(world):
    for placement, kind, message in [
        (world.placement, torch.optim.Adam, "over a process group.*torch_tpu_embed.Adam"),
        ({}, torch.optim.Adam, "would drift apart"),
        ({}, torch.optim.SGD, "would drift apart"),
    ]:
        ddp = DistributedDataParallel(model := te.convert(Model(), sparse=True, **placement))
        ddp(batch(0)[world.share(8)]).backward()
        with pytest.raises(RuntimeError, match=message):
            kind(model.parameters(), 0.1).step()
        close_models(model, Model())


@scenario(GLOO)
def the_first_ranks_values_count_in_a_conversion_and_in_a_write(world):
    table = te.convert(nn.Embedding(11, 2, sparse=True, _weight=values(11, 2, world.rank)), **world.placement)
    close(table.weight, values(11, 2))
    table.weight.data.add_(world.rank + 1)
    dist.all_reduce(table.weight.data)
    close(table.weight, world.ranks * (values(11, 2) + 1))


@scenario(GLOO)
def a_load_on_one_rank_raises_until_all_have_loaded(world):
    table, state = te.Embedding(11, 2, sparse=True, **world.placement), {"weight": values(11, 2)}
    if world.rank == 0:
        table.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="rank 0 .* after a load of .'Embedding'. that every rank must make"):
            table(torch.arange(11))
    table.load_state_dict(state)
    close(table(torch.arange(11)), values(11, 2))


@scenario(GLOO)
def an_update_by_hand_needs_a_group_too(world):
    table = te.Embedding(11, 2, sparse=True, _weight=values(11, 2))
    table(torch.tensor([world.rank])).sum().backward()
    with pytest.raises(RuntimeError, match="would drift apart"):
        table.weight.data.sub_(table.weight.grad)
    close(table.weight, values(11, 2))


@scenario(REPLICAS)
def torch_xlas_broadcast_leaves_the_shards_alone(world):
    import torch_xla.core.xla_model as xm

    sharded = te.Embedding(11, 2, sparse=True, _weight=values(11, 2), **world.placement)
    own = te.Embedding(11, 2, sparse=True, _weight=values(11, 2, world.rank), device="xla")
    world.sync()
    xm.collective_broadcast([sharded.weight, own.weight])
    world.sync()
    for table in (sharded, own):
        close(table.state_dict()["weight"], values(11, 2))


@scenario(MESH, sampled_in=["mesh2"])
def a_dense_step_on_a_mesh_is_one_graph(world):
    for kind in (torch.optim.SGD, torch.optim.Adam):
        stock = nn.Embedding(11, 4, _weight=values(11, 4))
        table = te.convert(copy.deepcopy(stock), sparse=True, **world.placement)
        optimizers = [kind(one.parameters(), 0.1) for one in (table, stock)]
        for step in range(5):
            counters = Counters()
            for one, optimizer in zip((table, stock), optimizers):
                optimizer.zero_grad()
                (one(batch(step)[:, 0] % 11) @ one.weight.T).logsumexp(1).mean().backward()
                optimizer.step()
            world.sync()
        assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 1, [])
        close_models(table, stock)


@scenario(GLOO)
def ddp_wraps_a_model_that_is_only_a_table(world):
    table = te.Embedding(11, 2, sparse=True, _weight=values(11, 2), gradient_reduction="sum", **world.placement)
    ddp, optimizer = DistributedDataParallel(table), torch.optim.SGD(table.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        ddp(torch.tensor([world.rank])).sum().backward()
        optimizer.step()
    close(table.weight, values(11, 2) - (torch.arange(11) < world.ranks).float()[:, None])


@scenario(GLOO)
def zeroing_in_place_discards_the_rows_under_ddp(world):
    for as_views in (False, True):
        model, optimizer, stock, stock_optimizer = sharded_and_stock(world)
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=as_views)
        for step in range(3):
            ddp(batch(9)[world.share(8)]).backward()
            model.zero_grad(set_to_none=False)
            ddp(batch(step)[world.share(8)]).backward()
            optimizer.step()
            model.zero_grad(set_to_none=False)
            (stock(batch(step)) / world.ranks).backward()
            stock_optimizer.step()
            stock.zero_grad()
        ddp(batch(9)[world.share(8)]).backward()
        model.zero_grad(set_to_none=False)
        with pytest.warns(UserWarning, match="discarded"):
            optimizer.step()
        close_models(model, stock)


@scenario(GLOO)
def max_grad_norm_clips_over_all_ranks(world):
    model, _, stock, stock_optimizer = sharded_and_stock(world)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1), max_grad_norm=0.5)
    ddp = DistributedDataParallel(model)
    for step in range(2):
        ddp(batch(step)[world.share(8)]).backward()
        (stock(batch(step)) / world.ranks).backward()
        assert nn.utils.clip_grad_norm_(stock.parameters(), 0.5) > 0.5
        for one in (optimizer, stock_optimizer):
            one.step()
            one.zero_grad()
    close_models(model, stock)


@scenario(MESH, sampled_in=["mesh2"])
def torchs_clipping_works_on_a_mesh(world):
    _clip_on_a_mesh(world, None)


@scenario(MESH, sampled_in=["mesh2"])
def torchs_optimizers_step_sparse_tables_on_a_mesh(world):
    _clip_on_a_mesh(world, torch.optim.Adagrad)
    _clip_on_a_mesh(world, torch.optim.Adam)


def _clip_on_a_mesh(world, sparse_under):
    model, optimizer, stock, stock_optimizer = sharded_and_stock(world, sparse_under)
    norms = []
    for one, its_optimizer in [(model, optimizer), (stock, stock_optimizer)]:
        one(batch(0)).backward()
        norms.append(nn.utils.clip_grad_norm_(one.parameters(), 0.5))
        nn.utils.clip_grad_value_(one.parameters(), 0.02)
        its_optimizer.step()
    world.sync()
    close(*norms)
    close_models(model, stock)
