"""The contract of `Exchange`. To test a new exchange, add a world that uses it to `worlds.EVERYWHERE`."""

import numpy as np
import pytest

from tests.distributed.worlds import EVERYWHERE, scenario
from torch_tpu_embed._devices import place

contract = scenario(EVERYWHERE, sampled_in=["mesh2", "replicas4"])


def _exchange(world):
    keywords = {"mesh": None, "process_group": None, **world.placement}
    return place(**keywords, gradient_reduction="mean", backend="auto").exchange


def _own_shards(exchange):
    return np.arange(exchange.first_shard, exchange.first_shard + exchange.parts)


def _through(world, exchange, array, function):
    """`function` on each shard's row of a `[parts, n]` array."""
    with exchange.runtime.tracing():
        whole = exchange.replicate(function(*exchange.upload([array])))
    world.sync()
    return whole.cpu().view(exchange.parts, -1).numpy()


@contract
def each_shard_is_driven_by_one_process(world):
    exchange = _exchange(world)
    by_rank = exchange.ranks.gather(_own_shards(exchange).tolist())
    assert [shard for shards in by_rank for shard in shards] == list(range(world.shards))
    assert (exchange.shards, exchange.gradient_scale) == (world.shards, 1 / world.ranks)


@contract
def a_tensor_survives_becoming_global_and_local(world):
    exchange = _exchange(world)
    array = _own_shards(exchange)[:, None] + np.array([0.5, np.inf, -3], np.float32)
    assert np.array_equal(
        _through(world, exchange, array, lambda one: exchange.to_local(exchange.to_global(one))), array
    )


@contract
def all_to_all_sends_each_run_to_its_shard(world):
    exchange = _exchange(world)
    own, others = _own_shards(exchange)[:, None], np.repeat(np.arange(exchange.shards), 2)
    received = _through(world, exchange, (100 * own + others).astype(np.int32), exchange.all_to_all)
    assert np.array_equal(received, 100 * others + own)


@contract
def total_sums_over_all_shards(world):
    exchange = _exchange(world)
    array = np.repeat(_own_shards(exchange)[:, None] + 1, 3, 1).astype(np.float32)
    total = exchange.total(exchange.to_global(*exchange.upload([array])))
    world.sync()
    # torch-xla may crash when several threads call their first item() on a device tensor at once.
    assert total.cpu().item() == 3 * sum(range(world.shards + 1))


@contract
def ranks_agree_on_the_largest_sizes_and_share_errors(world):
    ranks = _exchange(world).ranks
    for count in (1, 100):
        assert ranks.agree([ranks.rank, -ranks.rank] * count, None) == [world.ranks - 1, 0] * count
    with pytest.raises(ValueError, match="the last rank's"):
        ranks.agree([], ValueError("the last rank's") if ranks.rank == ranks.size - 1 else None)
    assert ranks.differing_from(0, str(ranks.rank == 1)) == [1] * (ranks.size > 1)
