"""Scenarios for what tools do to the handles' `.grad` when the tables are sharded."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_tpu_embed as te
from tests.distributed.groups import batch, close_models, sharded_and_stock
from tests.distributed.twins import close
from tests.distributed.worlds import GLOO, MESH, scenario
from tests.tools.twins import recorded_warnings


@scenario(GLOO)
def one_rank_alone_may_use_a_gradient_and_is_told_once(world):
    model, optimizer, stock, stock_optimizer = sharded_and_stock(world)
    ddp = DistributedDataParallel(model)
    with recorded_warnings() as texts:
        for step in range(2):
            ddp(batch(step)[world.share(8)]).backward()
            if world.rank == 0:
                for table in (model.items, model.users):
                    nn.utils.clip_grad_norm_(table.parameters(), 1e-3)
                    nn.utils.clip_grad_value_(table.parameters(), 1e-3)
                    table.handle.grad.div_(4)
            (stock(batch(step)) / world.ranks).backward()
            for one in (optimizer, stock_optimizer):
                one.step()
                one.zero_grad()
    assert ["te.clip_grad_norm_" in text and "max_grad_norm=" in text for text in texts] == [True] * (world.rank == 0)
    close_models(model, stock)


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
    model, optimizer, stock, stock_optimizer = sharded_and_stock(world)
    norms = []
    for one, its_optimizer in [(model, optimizer), (stock, stock_optimizer)]:
        one(batch(0)).backward()
        norms.append(nn.utils.clip_grad_norm_(one.parameters(), 0.5))
        nn.utils.clip_grad_value_(one.parameters(), 0.02)
        its_optimizer.step()
    world.sync()
    close(*norms)
    close_models(model, stock)
