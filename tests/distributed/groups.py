"""Scenarios for process groups: a whole model, with its dense layers reduced by DDP or by torch-xla."""

import contextlib
import copy
import pickle
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.distributed.twins import close, table, values
from tests.distributed.worlds import GLOO, REPLICAS, scenario
from torch_tpu_embed._runtime import Runtime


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


def sharded_and_stock(world, sparse_under=None):
    """The tables have a rule, unless they are to be `sparse_under` a class of torch optimizer."""
    stock, kind = Model(), sparse_under or torch.optim.SGD
    rule = None if sparse_under else te.SGD(0.1)
    model = te.convert(copy.deepcopy(stock), rule, sparse=True, **world.placement).to(world.device)
    optimizer = kind(model.parameters(), 0.1)
    if rule:
        optimizer = te.EmbeddingOptimizer(model, dense=optimizer)
    return model, optimizer, stock, kind(stock.parameters(), 0.1)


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


@scenario(GLOO, sampled_in=["gloo4"])
def ddp(world):
    _train(world)


@scenario(GLOO)
def ddp_with_a_rank_that_has_no_samples(world):
    _train(world, sizes=(8, world.ranks - 1, 1))


@scenario(GLOO)
def ddp_with_parameters_that_one_rank_leaves_unused(world):
    _train(world, uses_optional=lambda rank: rank > 0, find_unused_parameters=True, bucket_cap_mb=1e-6)


@scenario(GLOO)
def cuda_tables_on_gloo_allow_that_too(world):
    """The tensors stay on the CPU, but take the route that CUDA's would."""
    with mock.patch.object(Runtime, "connect", Runtime(torch.device("cuda")).connect):
        ddp_with_parameters_that_one_rank_leaves_unused(world)


@scenario(GLOO)
def tables_that_share_ddps_group_train_and_warn_of_unused_parameters(world):
    """NCCL's route, taken on gloo."""
    for find_unused in (False, True):
        on_ddps_group = mock.patch.object(Runtime, "exchanges_over_gloo", return_value=False)
        with on_ddps_group, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _train(world, find_unused_parameters=find_unused)
        assert sum("use the same layers" in str(one.message) for one in caught) == (2 if find_unused else 0)


@scenario(GLOO)
def ddp_with_gradients_as_bucket_views(world):
    _train(world, gradient_as_bucket_view=True, max_norm=0.5)


@scenario(GLOO)
def ddp_with_a_static_graph(world):
    _train(world, static_graph=True)


@scenario(GLOO)
def ddp_accumulating_under_no_sync(world):
    _train(world, backwards=3, max_norm=0.5)
    _train(world, backwards=2, find_unused_parameters=True, gradient_as_bucket_view=True)


@scenario(REPLICAS)
def xm_optimizer_step(world):
    _train_on_replicas(world, None)


@scenario(REPLICAS, sampled_in=["replicas4"])
def xm_optimizer_step_leaves_sparse_tables_alone(world):
    _train_on_replicas(world, torch.optim.SGD)


def _train_on_replicas(world, sparse_under):
    import torch_xla.core.xla_model as xm

    model, optimizer, stock, stock_optimizer = sharded_and_stock(world, sparse_under)
    for step in range(3):
        for one in (optimizer, stock_optimizer):
            one.zero_grad()
        model(batch(step)[world.share(8)]).backward()
        xm.optimizer_step(optimizer)
        world.sync()
        (stock(batch(step)) / world.ranks).backward()
        stock_optimizer.step()
    close_models(model, stock)


@scenario(REPLICAS)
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


@scenario(GLOO + REPLICAS, sampled_in=["replicas4"])
def tables_with_no_group_refuse_to_drift_apart(world):
    embedding = _lone_table(device=world.device)
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="would drift apart"):
        optimizer.step()
    close(embedding.state_dict()["tables.t.weight"], values(6, 4))


@scenario(GLOO + REPLICAS)
def a_group_of_one_rank_keeps_separate_tables(world):
    embedding = _lone_table(device=world.device, **world.alone)
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([world.rank])).sum().backward()
    optimizer.step()
    close(embedding.state_dict()["tables.t.weight"], values(6, 4) - torch.eye(6)[:, world.rank, None])


@scenario(GLOO + REPLICAS)
def ranks_must_make_the_same_tables(world):
    with pytest.raises(ValueError, match="made other tables"):
        _lone_table(6 + (world.rank == 1), **world.placement)
    with pytest.raises(ValueError, match="made other tables"):
        _lone_table(gradient_reduction="sum" if world.rank else "mean", **world.placement)


@scenario(GLOO + REPLICAS)
def sharded_tables_refuse_pickling(world):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(_lone_table(**world.placement))


@scenario(GLOO, sampled_in=["gloo4"])
def subgroups_shard_separately(world):
    group, _ = dist.new_subgroups(2)
    embedding = _lone_table(process_group=group, gradient_reduction="sum")
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([world.rank])).sum().backward()
    optimizer.step()
    stepped = torch.arange(6)[:, None] // 2 == world.rank // 2
    close(embedding.state_dict()["tables.t.weight"], values(6, 4) - stepped.float())


def _two_tables(world, names):
    stock = nn.ModuleDict({"user": nn.Embedding(6, 1), "item": nn.Embedding(6, 1)})
    if names:
        model = te.convert(stock, te.SGD(0.1), **world.placement)
    else:
        model = nn.ModuleDict({name: te.Embedding(6, 1, optimizer=te.SGD(0.1), **world.placement) for name in stock})
    tables = [model.user, model.item]
    return te.EmbeddingOptimizer(model), tables, tables[::-1] if world.rank == 1 else tables


@scenario(GLOO)
def lookups_in_another_order_raise_on_all(world):
    _, _, in_own_order = _two_tables(world, names=True)
    with pytest.raises(RuntimeError, match="rank 0 is looking up table 'user'.* rank 1 is looking up table 'item'"):
        in_own_order[0](torch.tensor([1]))


@scenario(GLOO)
def tables_of_one_name_are_told_apart_by_their_creation(world):
    _, _, in_own_order = _two_tables(world, names=False)
    with pytest.raises(RuntimeError, match="out of step") as raised:
        in_own_order[0](torch.tensor([1]))
    first, second = map(int, re.findall(r"'Embedding' \(number (\d+)", str(raised.value)))
    assert second == first + 1


@scenario(GLOO)
def backwards_in_another_order_raise_on_all_and_train_nothing(world):
    optimizer, tables, in_own_order = _two_tables(world, names=True)
    before = [one.state_dict()["weight"].clone() for one in tables]
    losses = {one: one(torch.tensor([1])).sum() for one in tables}
    with pytest.raises(RuntimeError, match="backward through table 'user'.* backward through table 'item'"):
        losses[in_own_order[0]].backward()
    optimizer.step()
    for one, old in zip(tables, before):
        close(one.state_dict()["weight"], old)


@scenario(GLOO)
def backwards_through_one_table_in_another_order_raise_on_all(world):
    optimizer, (user, _), _ = _two_tables(world, names=True)
    before = user.state_dict()["weight"].clone()
    for read in (lambda row: user(torch.tensor([row])), lambda row: user.cross_entropy(torch.ones(1, 1), [row])):
        losses = [read(row).sum() for row in (0, 2)]
        with pytest.raises(RuntimeError, match="out of step.* backward through .*'user'"):
            losses[world.rank == 1].backward()
    optimizer.step()
    close(user.state_dict()["weight"], before)


@scenario(GLOO)
def copying_and_clipping_in_another_order_raise_on_all(world):
    _, tables, in_own_order = _two_tables(world, names=True)
    with pytest.raises(RuntimeError, match="copying table 'user'.* copying table 'item'"):
        copy.deepcopy(in_own_order[0])
    sum(one(torch.tensor([1])).sum() for one in tables).backward()
    with pytest.raises(RuntimeError, match="gradient of table 'user'.* gradient of table 'item'"):
        te.clip_grad_norm_(in_own_order[0], 0.5)
    close(te.clip_grad_norm_(tables[0], 0.5), torch.tensor(1.0))


@scenario(GLOO)
def many_tables_in_another_order_raise_on_all(world):
    names = [*"abcdefgh", *(["item", "user"] if world.rank == 1 else ["user", "item"])]
    features = [te.FeatureConfig(te.TableConfig(6, 1, name=name)) for name in names]
    with pytest.raises(RuntimeError, match="out of step"):
        te.TPUEmbedding(features, te.SGD(), **world.placement)([torch.tensor([1])] * len(names))


@scenario(GLOO)
def one_rank_that_pickles_is_refused_at_once(world):
    embedding = _lone_table(**world.placement)
    if world.rank == 0:
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(embedding)
    close(embedding(torch.tensor([1])), values(6, 4)[1:2])
