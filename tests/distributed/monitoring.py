"""Scenarios for what users see of sharded tables, and for Adam's count of steps."""

import torch

import torch_tpu_embed as te
from tests.distributed.twins import close, values
from tests.distributed.worlds import GLOO, scenario
from tests.test_summary import spans_of


@scenario(["gloo2", "mesh2"], sampled_in=["mesh2"])
def a_summary_shows_the_busiest_shard(world):
    table = te.EmbeddingBag(4000, 4, optimizer=te.SGD(), **world.placement)
    table(torch.tensor([[0, 2, 2], [4, 1, 1]]))
    if world.rank == 0:  # It takes no collective.
        figures = te.summary(table).tables["EmbeddingBag"]
        assert figures.items() >= {"shards": 2, "ids": 6, "distinct_rows": 4, "busiest_shard": 0.75}.items()
        assert 32000 <= figures["bytes"] < 64000 and "75%" in str(te.summary(table))


@scenario(["gloo2"])
def the_profiler_shows_exchanges_and_waits(world):
    table = te.Embedding(8, 4, optimizer=te.SGD(), **world.placement)
    with torch.profiler.profile() as profile:
        table(torch.tensor([0, 1]))
    assert spans_of(profile) == ["prepare", "agree", "lookup", "exchange", "exchange"]


@scenario([*GLOO, "mesh2"])
def bias_correction_and_its_decay_are_one_devices(world):
    rule = te.Adam(
        0.1, bias_correction=True, weight_decay_factor=0.5, multiply_weight_decay_factor_by_learning_rate=True
    )
    sharded = te.Embedding.from_pretrained(
        values(11, 4), False, optimizer=rule, gradient_reduction="sum", **world.placement
    )
    alone = te.Embedding.from_pretrained(values(11, 4), False, optimizer=rule, **world.alone)
    optimizers = te.EmbeddingOptimizer(sharded), te.EmbeddingOptimizer(alone)
    for step in range(3):
        ids = torch.arange(4) * (step + 2) % 11
        sharded(ids[world.share(4)]).sin().sum().backward()
        alone(ids).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        world.sync()
    close(sharded.state_dict()["weight"], alone.state_dict()["weight"])
