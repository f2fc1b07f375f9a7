"""Scenarios for a mesh: torch-xla's ways of running a step, and the habits that could abort a manual region."""

import copy
import io
import pickle

import pytest
import torch

import torch_tpu_embed as te
from tests.distributed.groups import batch, close_models, sharded_and_stock
from tests.distributed.twins import Twins, close, stacked_features, table, values
from tests.distributed.worlds import MESH, make_mesh, scenario


def _train_model(world, wrap=lambda step: step, place=lambda ids: ids):
    model, optimizer, stock, stock_optimizer = sharded_and_stock(world)

    def step(ids):
        optimizer.zero_grad()
        loss = model(ids)
        loss.backward()
        optimizer.step()
        return loss.detach()

    wrapped = wrap(step)
    for number in range(3):
        loss = wrapped(place(batch(number)))
        world.sync()
        stock_optimizer.zero_grad()
        expected = stock(batch(number))
        expected.backward()
        stock_optimizer.step()
        close(loss, expected)
    close_models(model, stock)


@scenario(MESH, sampled_in=["mesh4"])
def dense_head_with_ids_sharded_by_batch(world):
    from torch_xla.distributed.spmd import mark_sharding

    mesh = world.placement["mesh"]
    _train_model(world, place=lambda ids: mark_sharding(ids.to("xla"), mesh, ("data", None)).global_tensor)


@scenario(MESH)
def flat_ids_and_gradients_keep_their_own_sharding(world):
    from torch_xla.distributed.spmd import mark_sharding

    mesh = world.placement["mesh"]
    module = te.Embedding(11, 4, _weight=values(11, 4), optimizer=te.SGD(1.0), mesh=mesh)
    optimizer = te.EmbeddingOptimizer(module)
    output = module(mark_sharding(torch.arange(8, dtype=torch.int32).to("xla"), mesh, ("data",)).global_tensor)
    mark_sharding(output, mesh, ("data", None))
    output.backward(mark_sharding(torch.ones(8, 4).to("xla"), mesh, (None, "data")).global_tensor)
    optimizer.step()
    close(module.state_dict()["weight"], values(11, 4) - (torch.arange(11) < 8).float()[:, None])


@scenario(MESH)
def compiled_step(world):
    import torch_xla

    _train_model(world, wrap=lambda step: torch_xla.compile(step, full_graph=True))


@scenario(MESH)
def eager_mode(world):
    import torch_xla.experimental

    with torch_xla.experimental.eager_mode_context(True):
        _train_model(world)
        _train_model(world, wrap=torch_xla.compile)
        twins = Twins(world, stacked_features(), te.Adagrad(0.1))
        twins.backward(twins.bags(3))
        close(*(te.clip_grad_norm_(module, 0.1) for module in (twins.sharded, twins.plain)))
        twins.step()
        twins.check()


@scenario(MESH)
def unsharded_tables_under_spmd(world):
    unsharded = copy.copy(world)
    unsharded.placement = {"device": "xla"}
    _train_model(unsharded)


@scenario(MESH)
def mesh_in_another_device_order(world):
    from torch_xla.distributed.spmd import Mesh

    permuted = copy.copy(world)
    permuted.placement = {"device": "xla", "mesh": Mesh(list(range(world.shards))[::-1], (world.shards,), ("x",))}
    _train_model(permuted)


@scenario(MESH)
def device_loader(world):
    from torch_xla.distributed.parallel_loader import MpDeviceLoader
    from torch_xla.distributed.spmd import ShardingSpec

    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    batches = [twins.bags(8), twins.bags(8), {**twins.bags(8), "tags": [[3]] * 8}]
    source = [(twins.sharded.prepare(*twins.inputs(bags)), values(8, 4)) for bags in batches]
    loader = MpDeviceLoader(source, "xla", input_sharding=ShardingSpec(make_mesh(world.shards), ("data", None)))
    with pytest.raises(te.InvalidIdError):
        for bags, (prepared, labels) in zip(batches, loader):
            (twins.sharded(prepared)["weighted"] - labels).square().mean().backward()
            (twins.plain(*twins.inputs(bags))["weighted"] - values(8, 4)).square().mean().backward()
            for optimizer in twins.optimizers:
                optimizer.step()
    twins.check()


@scenario(MESH)
def reading_in_the_middle_of_a_step(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    bags = twins.bags(8)
    outputs = [module(*twins.inputs(bags)) for module in (twins.sharded, twins.plain)]
    print(outputs[0]["weighted"], file=io.StringIO())
    losses = [sum(one.square().sum() for one in output.values()) for output in outputs]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-4)
    twins.check()  # reads the tables, and syncs, between a lookup and its backward
    for loss in losses:
        loss.backward()
    twins.check()
    twins.step([outputs])
    twins.train(bags)
    twins.check_activations([outputs])
    twins.check()


@scenario(MESH)
def steps_with_no_sync_between_them(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    for _ in range(2):
        twins.backward(twins.bags(8))
        for optimizer in twins.optimizers:
            optimizer.step()
    twins.check()


@scenario(MESH, sampled_in=["mesh4"])
def errors_that_are_kept_across_a_sync(world):
    """A traceback holds the frames that it passed, and so would hold their manually sharded tensors."""
    from torch_tpu_embed._xla import ops

    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    features, weights = twins.inputs(twins.bags(8))
    kept = []

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(ops, "pool", interrupt)
        twins.sharded(features, weights)
    kept.append(caught)
    twins.sharded.enqueue(features, weights)
    activations = twins.sharded.dequeue()
    with pytest.raises(ValueError, match="Found gradient of shape") as caught:
        twins.sharded.apply_gradients({name: one[:1] for name, one in activations.items()})
    kept.append(caught)
    world.sync()
    twins.train(twins.bags(8))
    twins.check()


@scenario(MESH, sampled_in=["mesh4"])
def outputs_can_be_changed_in_place(world):
    module = te.EmbeddingBag(11, 4, _weight=values(11, 4), optimizer=te.SGD(1.0), **world.placement)
    optimizer = te.EmbeddingOptimizer(module)
    for size in (8, 3):
        output = module(torch.arange(size)[:, None]).mul_(0)
        output.sum().backward()
        optimizer.step()
        world.sync()
        close(output, torch.zeros(size, 4))
    close(module.state_dict()["weight"], values(11, 4))


@scenario(MESH)
def tables_stay_on_their_mesh(world):
    embedding = te.TPUEmbedding(te.FeatureConfig(table("t", 9)), te.SGD(), mesh=world.placement["mesh"])
    with pytest.raises(ValueError, match="Tables on a mesh live on 'xla'"):
        embedding.cpu()
    for module in (embedding.to("xla"), pickle.loads(pickle.dumps(embedding))):
        close(module(torch.arange(9)), values(9, 4))
