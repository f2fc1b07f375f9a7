"""Scenarios for reading and writing rows by id, in which each rank names rows of its own."""

import warnings

import pytest
import torch

import torch_tpu_embed as te
from tests.checkpoint.test_ranks import shared_folder
from tests.distributed.twins import Twins, close, stacked_features, values
from tests.distributed.worlds import GLOO, MESH, scenario


def _own(world, ids):
    """This rank's share of the ids. The last of several ranks has none."""
    return ids if world.ranks == 1 else ids[world.rank :: world.ranks - 1] * (world.rank < world.ranks - 1)


@scenario(GLOO + MESH, sampled_in=["mesh4"])
def rows_are_read_written_and_reset(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    sharded, plain = twins.sharded.tables["items"], twins.plain.tables["items"]
    ids, new = [36, 4, 0, 8, 13, 12], values(37, 4, seed=5)
    pairs = twins.backward(twins.bags(9))
    asked = [world.rank, *_own(world, ids) * 2, *range(37)]
    close(sharded.read_rows(asked, "gradient"), plain.read_rows(asked, "gradient"))
    twins.step(pairs)
    for table, own in ((sharded, _own(world, ids)), (plain, ids)):
        table.write_rows(own, new[own])
        table.write_rows(own, new[own].abs(), "accumulators")
    close(sharded.read_rows(_own(world, ids * 2)), new[_own(world, ids * 2)])
    for table, own in ((sharded, _own(world, [4, 7, 4])), (plain, [4, 7])):
        torch.manual_seed(3)
        table.reset_rows(own)
    twins.check()


@scenario(GLOO)
def a_write_reaches_every_copy_of_a_table_with_no_rule(world):
    with pytest.warns(UserWarning, match="no update rule"):
        items = te.Embedding(9, 2, _weight=torch.zeros(9, 2), **world.placement)
    items.write_rows([world.rank], torch.ones(1, 2))
    assert items.weight[:, 0].tolist() == [1] * world.ranks + [0] * (9 - world.ranks)
    torch.manual_seed(world.rank)
    items.reset_rows(range(9))
    copies = [torch.empty(9, 2) for _ in range(world.ranks)]
    torch.distributed.all_gather(copies, items.weight.detach())
    assert all(torch.equal(one, copies[0]) for one in copies)


@scenario(GLOO)
def bad_rows_on_one_rank_raise_on_all(world):
    items = te.Embedding(9, 2, _weight=torch.zeros(9, 2), optimizer=te.SGD(), **world.placement)
    with pytest.raises(te.InvalidIdError, match="is 9"):
        items.write_rows([9 if world.rank == 1 else world.rank], torch.ones(1, 2))
    with pytest.raises(ValueError, match="Row 3 .* written twice.* on only one rank"):
        items.write_rows([3, 4 + world.rank], torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="out of step"):
        items.read_rows([1], "gradient" if world.rank else "weight")
    assert not items.read_rows(range(9)).any()


@scenario(GLOO + MESH, sampled_in=["mesh4"])
def every_rank_is_told_all_changed_rows_and_gets_a_whole_served_model(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    sharded, plain = twins.sharded.tables["items"], twins.plain.tables["items"]
    trackers = sharded.track_changes(), plain.track_changes()
    twins.train(twins.bags(3))
    for table, own in ((sharded, _own(world, [36, 1])), (plain, [36, 1])):
        table.write_rows(own, torch.ones(len(own), 4))
    actual, expected = (tracker.take().tolist() for tracker in trackers)
    assert actual == expected and 2 < len(expected) < 37
    close(te.unconvert(twins.sharded).tables["items"].weight, plain.weight)


@scenario(GLOO + MESH)
def a_sharded_table_grows_in_a_warm_start(world):
    def make(rows, seed):
        table = te.TableConfig(rows, 4, values(rows, 4, seed), name="items")
        return te.TPUEmbedding(te.FeatureConfig(table), te.Adagrad(0.1), **world.placement).tables["items"]

    old, new = make(37, 0), make(50, 1)
    for table, ids in ((old, [0, 36]), (new, [1, 37, 38, 49])):
        own = _own(world, ids)
        table.write_rows(own, 2.0 + torch.tensor(own)[:, None].expand(-1, 4), "accumulators")
    fields = "weight", "accumulators"
    expected = [torch.cat([old.read_rows(range(37), name), new.read_rows(range(37, 50), name)]) for name in fields]
    with shared_folder() as folder:
        te.save(old, folder)
        assert te.warm_start(new, folder) == {"weight": "grown"}
    assert all(torch.equal(new.read_rows(range(50), name), one) for name, one in zip(fields, expected))


@scenario(GLOO + MESH)
def a_sharded_vocabulary_is_served_whole_and_reports_its_evictions(world):
    table = te.Embedding(8, 2, keys=te.Vocabulary(), optimizer=te.SGD(0.1), **world.placement)
    replica, tracker, keys = te.unconvert(table), table.track_changes(), torch.arange(24) * 2**40
    for key in keys.split(1):
        own = _own(world, key.tolist())
        table.write_rows(own, torch.full((len(own), 2), float(key >> 40)))
        changed = tracker.take()
        is_held = torch.isin(changed, table.keys())
        replica.reset_rows(changed[~is_held])
        replica.write_rows(changed[is_held], table.read_rows(changed[is_held]))
    assert torch.equal(replica(keys), table.read_rows(keys)) and torch.equal(te.unconvert(table)(keys), replica(keys))


@scenario(MESH)
def a_tracker_sees_the_rows_that_sparsecore_steps(world):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This dev")
        feature = te.FeatureConfig(te.TableConfig(99, 8, name="items"))
        model = te.TPUEmbedding(feature, te.SGD(0.1), backend="sparsecore", **world.placement)
    tracker, ids = model.tables["items"].track_changes(), torch.tensor([[0, 98], [17, 5], [5, 64], [3, 3]])
    optimizer = te.EmbeddingOptimizer(model)
    model(ids).sum().backward()
    optimizer.step()
    assert torch.equal(tracker.take(), ids.unique())
