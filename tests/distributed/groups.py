"""Scenarios for process groups: a whole model, with its dense layers reduced by DDP or by torch-xla."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.distributed.twins import close, table, values


class Model(nn.Module):
    """Dense layers on both sides of its tables in the order of `backward`, one of which a call may skip."""

    def __init__(self):
        super().__init__()
        self.early, self.late = nn.Parameter(values(1, 4)), nn.Parameter(values(4, 1))
        self.optional = nn.Parameter(values(1, 4, seed=1))
        self.items = nn.EmbeddingBag(37, 4, _weight=values(37, 4))
        self.users = nn.Embedding(3, 4, _weight=values(3, 4))

    def forward(self, ids, use_optional=True):
        early = self.early.tanh()
        hidden = self.items(ids) * self.users(ids[:, 0] % 3) + early
        return ((hidden + self.optional if use_optional else hidden) @ self.late).sin().sum()


def batch(number, size=8):
    return (torch.arange(size * 3) * (2 * number + 5) % 37).view(size, 3)


def sharded_and_stock(world):
    stock = Model()
    model = te.convert(copy.deepcopy(stock), te.SGD(0.1), **world.placement).to(world.device)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    return model, optimizer, stock, torch.optim.SGD(stock.parameters(), 0.1)


def close_models(model, stock):
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5, check_device=False)


def _train(world, *, sizes=(8, 8, 8), backwards=1, uses_optional=lambda rank: True, max_norm=None, **options):
    model, optimizer, stock, stock_optimizer = sharded_and_stock(world)
    ddp = DistributedDataParallel(model, **options)
    close_models(model, stock)  # DDP's broadcast has left the shards alone
    for step, size in enumerate(sizes):
        for number in range(backwards):
            shares = [
                batch(step + number, size)[size * r // world.ranks : size * (r + 1) // world.ranks]
                for r in range(world.ranks)
            ]
            with ddp.no_sync() if number < backwards - 1 else contextlib.nullcontext():
                ddp(shares[world.rank], uses_optional(world.rank)).backward()
            (sum(stock(ids, uses_optional(rank)) for rank, ids in enumerate(shares)) / world.ranks).backward()
        if max_norm:
            close(te.clip_grad_norm_(ddp, max_norm), nn.utils.clip_grad_norm_(stock.parameters(), max_norm))
        for one in (optimizer, stock_optimizer):
            one.step()
            one.zero_grad()
    close_models(model, stock)


def ddp(world):
    _train(world)


def ddp_with_a_rank_that_has_no_samples(world):
    _train(world, sizes=(8, world.ranks - 1, 1))


def ddp_with_parameters_that_one_rank_leaves_unused(world):
    _train(world, uses_optional=lambda rank: rank > 0, find_unused_parameters=True, bucket_cap_mb=1e-6)


def ddp_with_gradients_as_bucket_views(world):
    _train(world, gradient_as_bucket_view=True, max_norm=0.5)


def ddp_with_a_static_graph(world):
    _train(world, static_graph=True)


def ddp_accumulating_under_no_sync(world):
    _train(world, backwards=3, max_norm=0.5)
    _train(world, backwards=2, find_unused_parameters=True, gradient_as_bucket_view=True)


def xm_optimizer_step(world):
    import torch_xla.core.xla_model as xm

    model, optimizer, stock, stock_optimizer = sharded_and_stock(world)
    for step in range(3):
        for one in (optimizer, stock_optimizer):
            one.zero_grad()
        model(batch(step)[world.share(8)]).backward()
        xm.optimizer_step(optimizer)
        world.sync()
        (stock(batch(step)) / world.ranks).backward()
        stock_optimizer.step()
    close_models(model, stock)


def xm_reduce_gradients_and_clip(world):
    import torch_xla.core.xla_model as xm

    model, optimizer, stock, stock_optimizer = sharded_and_stock(world)
    model(batch(0)[world.share(8)]).backward()
    xm.reduce_gradients(optimizer)
    norm = te.clip_grad_norm_(model, 0.5)
    optimizer.step()
    world.sync()
    (stock(batch(0)) / world.ranks).backward()
    close(norm, nn.utils.clip_grad_norm_(stock.parameters(), 0.5))
    stock_optimizer.step()
    close_models(model, stock)


def _lone_table(rows=6, **placement):
    return te.TPUEmbedding(te.FeatureConfig(table("t", rows)), te.SGD(1.0), **placement)


def tables_with_no_group_refuse_to_drift_apart(world):
    embedding = _lone_table(device=world.device)
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="would drift apart"):
        optimizer.step()
    close(embedding.state_dict()["tables.t.weight"], values(6, 4))


def a_group_of_one_rank_keeps_separate_tables(world):
    embedding = _lone_table(device=world.device, **world.alone)
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([world.rank])).sum().backward()
    optimizer.step()
    close(embedding.state_dict()["tables.t.weight"], values(6, 4) - torch.eye(6)[:, world.rank, None])


def ranks_must_make_the_same_tables(world):
    with pytest.raises(ValueError, match="made other tables"):
        _lone_table(6 + (world.rank == 1), **world.placement)
    with pytest.raises(ValueError, match="made other tables"):
        _lone_table(gradient_reduction="sum" if world.rank else "mean", **world.placement)


def sharded_tables_refuse_pickling(world):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(_lone_table(**world.placement))


def subgroups_shard_separately(world):
    group, _ = dist.new_subgroups(2)
    embedding = _lone_table(process_group=group, gradient_reduction="sum")
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([world.rank])).sum().backward()
    optimizer.step()
    stepped = torch.arange(6)[:, None] // 2 == world.rank // 2
    close(embedding.state_dict()["tables.t.weight"], values(6, 4) - stepped.float())


ANY_GROUP = [
    tables_with_no_group_refuse_to_drift_apart,
    a_group_of_one_rank_keeps_separate_tables,
    ranks_must_make_the_same_tables,
    sharded_tables_refuse_pickling,
]
GLOO = [
    ddp,
    ddp_with_a_rank_that_has_no_samples,
    ddp_with_parameters_that_one_rank_leaves_unused,
    ddp_with_gradients_as_bucket_views,
    ddp_with_a_static_graph,
    ddp_accumulating_under_no_sync,
    subgroups_shard_separately,
]
