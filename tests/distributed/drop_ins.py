"""Scenarios for every world: the sharded drop-ins train as `torch.nn`'s modules do on the global batch."""

import copy

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.distributed.twins import close, values
from tests.distributed.worlds import EVERYWHERE, MESH, REPLICAS, scenario

ROWS, DIM, RATE = 11, 3, 0.1


def _compare(world, stock, arguments, where):
    """Two SGD steps. `arguments(samples)` gives the inputs of a slice of the batch; they are moved to `where`."""
    sharded = te.convert(copy.deepcopy(stock), te.SGD(RATE), gradient_reduction="sum", **world.placement)
    optimizers = te.EmbeddingOptimizer(sharded), torch.optim.SGD(stock.parameters(), RATE)
    for _ in range(2):
        whole, own = arguments(slice(None)), [one if one is None else one.to(where) for one in arguments(None)]
        learned = [given[2].requires_grad_() for given in (own, whole) if len(given) == 3]
        actual, expected = sharded(*own), stock(*whole)
        for output, optimizer in zip((actual, expected), optimizers):
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()
        world.sync()
        share = world.share(len(expected))
        close(actual, expected[share])
        if learned:
            close(learned[0].grad, learned[1].grad[share])
    close(sharded.state_dict()["weight"], stock.weight)


def _grid(world, size):
    """`[size, 3]` ids, and a function that takes a slice of them, by default this rank's."""
    ids = (torch.arange(world.batch_size(size) * 3) ** 2 % ROWS).view(-1, 3)
    return lambda samples: ids[samples or world.share(len(ids))]


def _embedding(world, where, size=7):
    take = _grid(world, size)
    _compare(world, nn.Embedding(ROWS, DIM, 4, _weight=values(ROWS, DIM)), lambda samples: [take(samples)], where)


def _bag(**keywords):
    return nn.EmbeddingBag(ROWS, DIM, _weight=values(ROWS, DIM), **keywords)


def _offset_bags(world, where, mode, size=7):
    take = _grid(world, size)

    def arguments(samples):
        ids = take(samples)
        return [ids.reshape(-1), torch.arange(len(ids)) * 3]

    _compare(world, _bag(mode=mode, padding_idx=4), arguments, where)


def _weighted_bags(world, where, size=7):
    # A gradient for the host runs a graph inside backward, where threaded replicas cannot be kept in lock step.
    where = world.device if world.kind == "replicas" else where
    take = _grid(world, size)
    _compare(world, _bag(mode="sum"), lambda samples: [take(samples), None, take(samples) / 4 - 1], where)


@scenario(EVERYWHERE, sampled_in=["gloo4", "mesh4"])
def host_ids(world):
    _embedding(world, "cpu")
    _offset_bags(world, "cpu", "mean")


@scenario(EVERYWHERE)
def host_ids_with_max_and_learned_weights(world):
    _offset_bags(world, "cpu", "max")
    _weighted_bags(world, "cpu")


@scenario(MESH + REPLICAS)
def device_ids(world):
    _embedding(world, world.device)
    _offset_bags(world, world.device, "mean")


@scenario(MESH + REPLICAS)
def device_ids_with_max_and_learned_weights(world):
    _offset_bags(world, world.device, "max")
    _weighted_bags(world, world.device)


def _tiny_batches(world, where):
    for size in (1, 0):
        _embedding(world, where, size)
        _weighted_bags(world, where, size)
    _offset_bags(world, where, "max", 1)


@scenario(EVERYWHERE)
def tiny_batches_of_host_ids(world):
    _tiny_batches(world, "cpu")


@scenario(MESH + REPLICAS)
def tiny_batches_of_device_ids(world):
    _tiny_batches(world, world.device)


@scenario(MESH + REPLICAS, sampled_in=["mesh4"])
def empty_device_ids(world):
    _embedding(world, world.device, 0)


@scenario(EVERYWHERE)
def bad_ids_on_one_rank_raise_on_all(world):
    ids = torch.tensor([[1, ROWS if world.rank == world.ranks - 1 else 2]])
    for mode in ("sum", "max"):
        bag = te.convert(_bag(mode=mode), te.SGD(), **world.placement)
        with pytest.raises(te.InvalidIdError):
            bag(ids)
        with pytest.raises(ValueError, match="offsets"):
            bag(torch.tensor([1, 2]), torch.tensor([0, 1 if world.rank else 5]))


@scenario(MESH + REPLICAS)
def bad_device_id_on_one_rank_raises_on_all(world):
    module = te.Embedding(ROWS, DIM, _weight=values(ROWS, DIM), optimizer=te.SGD(), **world.placement)
    is_bad = world.rank == world.ranks - 1
    output = module(torch.tensor([1, ROWS if is_bad else 2]).to(world.device))
    world.sync()
    close(output[1], torch.zeros(DIM) if is_bad else values(ROWS, DIM)[2])
    with pytest.raises(te.InvalidIdError, match="earlier lookup"):
        module.state_dict()
    close(module.state_dict()["weight"], values(ROWS, DIM))


@scenario(EVERYWHERE)
def padding_row_starts_at_zero(world):
    weight = te.Embedding(ROWS, DIM, padding_idx=5, optimizer=te.SGD(), **world.placement).state_dict()["weight"]
    assert (weight == 0).all(1).tolist() == [row == 5 for row in range(ROWS)]
