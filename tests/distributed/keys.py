"""Scenarios for tables with keys."""

import copy
import warnings

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.checkpoint.support import assert_same
from tests.checkpoint.test_ranks import shared_folder
from tests.distributed.programs import DIM, Programs
from tests.distributed.worlds import EVERYWHERE, GLOO, MESH, scenario
from tests.keys import twins
from tests.keys.programs import Program
from tests.support.devices import Counters


@scenario(GLOO + MESH)
def random_programs_agree_with_the_dictionary_model(world):
    with shared_folder() as folder:
        for seed in range(2):
            Program(world, seed, folder).run(60)


@scenario(EVERYWHERE, sampled_in=["gloo4", "mesh2"])
def a_vocabulary_trains_as_a_plain_table(world):
    twins.check_against_plain(world, te.Vocabulary(), te.Adagrad(0.1), steps=3)


@scenario(EVERYWHERE)
def a_hashed_table_trains_as_a_plain_table(world):
    twins.check_against_plain(world, te.Hashed(5), te.Adagrad(0.1), steps=3)


def _by_key(module):
    table = module.tables["first"]
    keys = table.keys()
    return [keys, *(table.read_rows(keys, field) for field in ("weight", "momenta", "velocities"))]


@scenario(GLOO + MESH)
def a_vocabulary_loads_on_another_number_of_shards(world):
    def make(placement, size=160):
        return twins.embedding(te.Vocabulary(min_count=3), size, te.Adam(0.1), placement)

    def train(module, seeds, share):
        for seed in seeds:
            twins.step(module, te.EmbeddingOptimizer(module), twins.batch(twins.KEYS, seed, share))
            world.sync()

    sharded, alone, again = make(world.placement), make(world.alone, 41), make(world.placement, 200)
    train(sharded, range(2), world.share(twins.SAMPLES))
    assert len(sharded.state_dict()["tables.first.vocabulary_waiting"])
    with shared_folder() as folder:
        te.save(sharded, folder)
        te.load(alone, folder)
        assert_same(_by_key(alone), _by_key(sharded))
        te.EmbeddingOptimizer(again).load_state_dict(te.EmbeddingOptimizer(alone).state_dict())
        again.load_state_dict(alone.state_dict())
        assert_same(_by_key(again), _by_key(sharded))
    train(alone, range(2, 4), slice(None))
    for module in (sharded, again):
        train(module, range(2, 4), world.share(twins.SAMPLES))
        torch.testing.assert_close(_by_key(module), _by_key(alone))


@scenario(["gloo2"])
def every_sharding_forgets_the_same_counts(world):
    tables = [
        te.Embedding(64, 1, keys=te.Vocabulary(2), optimizer=te.SGD(), **one) for one in (world.placement, world.alone)
    ]
    for step in range(7):
        keys = torch.arange(30_000) + 30_000 * step
        tables[0](keys[world.share(len(keys))]), tables[1](keys)
        assert_same(*(table.state_dict()["vocabulary_waiting"] for table in tables))


@scenario(["gloo2"])
def ranks_raise_together_about_keys(world):
    table = te.Embedding(8, 2, keys=te.Vocabulary(), optimizer=te.SGD(), **world.placement)
    with pytest.raises(ValueError, match="ids must be integers|must be integers"):
        table(torch.tensor([1.5] if world.rank else [1]))
    with pytest.raises(RuntimeError, match="out of step"):
        table.train(bool(world.rank))(torch.tensor([1]))
    with pytest.raises(ValueError, match="Key 7 of table 'Embedding' is written twice"):
        table.write_rows([7], torch.ones(1, 2))
    with pytest.raises(ValueError, match="has no row for"):
        table.write_rows(torch.arange(9 * world.rank), torch.ones(9 * world.rank, 2))
    assert not len(table.keys())


@scenario(["gloo2"])
def a_vocabulary_with_no_rule_is_whole_on_every_rank(world):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        table = te.Embedding(8, 1, keys=te.Vocabulary(), **world.placement)
    table.write_rows([world.rank, 10 + world.rank], [[1.0 + world.rank], [3.0]])
    table.reset_rows([10] * world.rank)
    with shared_folder() as folder:
        te.save(copy.deepcopy(table), folder)
        table.reset_parameters()
        te.load(table, folder)
    assert table.keys().tolist() == [0, 1, 11]
    assert table(torch.tensor([0, 1, 10, 11])).view(-1).tolist() == [1, 2, 0, 3]


@scenario(MESH, sampled_in=["mesh2"])
def new_keys_copy_no_shard_and_stop_compiling_programs(world):
    rows, random = 160_000, np.random.default_rng(0)
    table = te.EmbeddingBag(rows, DIM, keys=te.Vocabulary(), optimizer=te.Adagrad(0.1), **world.placement)
    optimizer, programs, counters = te.EmbeddingOptimizer(table), Programs(), Counters()
    for step, spread in enumerate([2**62, 2**62, 50, 50, 1, 2**62, 500]):
        if step == 2:
            assert counters.fallbacks == []
            counters = Counters()
        table(torch.from_numpy(random.integers(spread, size=(64, 4)))).sum().backward()
        optimizer.step()
        world.sync()
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 5, [])
    assert programs.largest("copy") < rows * DIM * 2 * 4 // world.shards
    assert {name for name, _ in programs.collectives()} == {"all-to-all"}
