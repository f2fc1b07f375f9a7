"""Scenarios for `top_k`, `cross_entropy` and skipped features on sharded tables."""

import pytest
import torch
import torch.nn.functional as F

import torch_tpu_embed as te
from tests.distributed.programs import Programs
from tests.distributed.worlds import EVERYWHERE, GLOO, MESH, scenario
from tests.retrieval import dense
from tests.retrieval.dense import close, equal, whole_numbers
from tests.support.devices import Counters

ROWS = 37


def _own(world, count):
    """This rank's queries. Where ranks may differ, rank 0 has none."""
    if world.kind != "gloo":
        return world.share(count)
    return slice(*(count * max(rank, 0) // (world.ranks - 1) for rank in (world.rank - 1, world.rank)))


def _check_search(world, table, values, queries, k, hidden=()):
    own = _own(world, len(queries))
    exclude = dense.some_exclusions(len(queries), len(values))[own]
    found = table.top_k(queries[own].to(world.device), k, exclude=te.Ragged.from_lists(exclude))
    world.sync()
    equal(found, dense.top_k(values, queries[own], k, exclude, hidden))


@scenario(EVERYWHERE, sampled_in=["gloo4", "mesh4", "replicas4"])
def top_k_with_ties_exclusions_and_nan(world):
    values = whole_numbers(ROWS, 10)
    values[[0, 13]] = torch.nan
    table = dense.stacked(values, **world.placement).tables["items"]
    k = 12 + world.rank * (world.kind == "gloo")
    _check_search(world, table, values, whole_numbers(world.batch_size(7), 10, 1), k)


@scenario(EVERYWHERE)
def top_k_of_negative_scores_in_fewer_rows_than_k_or_shards(world):
    values = whole_numbers(3, 3, low=1).bfloat16()
    table = te.Embedding(3, 3, 1, _weight=values, optimizer=te.SGD(), **world.placement)
    _check_search(world, table, values, -whole_numbers(world.batch_size(5), 3, 1, low=1), 11, hidden=[1])


@scenario(GLOO + MESH)
def top_k_in_a_vocabulary_with_free_rows(world):
    """Rank 0 of a group has no queries. With no rule, each rank has a copy of the vocabulary."""
    count = 5 if world.kind == "mesh" else 2 * world.rank
    for rule in [te.SGD(), None] if world.kind == "gloo" else [te.SGD()]:
        dense.check_vocabulary(*dense.vocabulary_with_free_rows(world.rank, rule, **world.placement), count, 140)


def _check_loss(world, values, targets_on="cpu", max_norm=1e9):
    count, (rows, dim) = world.batch_size(7), values.shape
    queries, targets, ids = whole_numbers(count, dim, 1) / 4, torch.arange(count) * 5 % rows, torch.arange(count) % 3
    targets[2], own = -100, _own(world, count)
    embedding = dense.stacked(values, **world.placement)
    optimizer, own_queries = te.EmbeddingOptimizer(embedding), queries[own].to(world.device).requires_grad_()
    losses = embedding.tables["items"].cross_entropy(own_queries, targets[own].to(targets_on), reduction="none")
    (losses.square().sum() + dense.look_up(embedding, ids[own]).sum()).backward()
    norm = te.clip_grad_norm_(embedding, max_norm)
    optimizer.step()
    world.sync()

    weight = values.float().requires_grad_()
    wanted = F.cross_entropy(queries.requires_grad_() @ weight.T, targets, reduction="none")
    (wanted.square().sum() + weight[ids].sum()).backward()
    weight.grad /= world.ranks
    wanted_norm = torch.nn.utils.clip_grad_norm_(weight, max_norm)
    close([losses, own_queries.grad, norm], [wanted[own], queries.grad[own], wanted_norm], 1e-4)
    close(embedding.state_dict()["tables.items.weight"], dense.adagrad_step(values.detach(), weight.grad), 1e-3)


@scenario(EVERYWHERE, sampled_in=["mesh4"])
def cross_entropy_merges_with_a_lookup(world):
    _check_loss(world, whole_numbers(ROWS, 10), max_norm=1.0)


@scenario(EVERYWHERE)
def cross_entropy_of_device_targets_in_fewer_rows_than_shards(world):
    _check_loss(world, whole_numbers(3, 5).bfloat16(), world.device)


@scenario(EVERYWHERE)
def one_shards_nan_row_reaches_every_loss(world):
    values, count = whole_numbers(ROWS, 3), world.batch_size(4)
    values[13] = torch.nan
    queries, targets, own = whole_numbers(count, 3, 1), torch.tensor([0, 13, -100, 6]), _own(world, count)
    table = dense.stacked(values, **world.placement).tables["items"]
    with torch.no_grad():
        losses = table.cross_entropy(queries[own].to(world.device), targets[own], reduction="none")
    world.sync()
    close(losses, F.cross_entropy(queries @ values.T, targets, reduction="none")[own])


@scenario(EVERYWHERE)
def sampled_softmax_takes_its_negatives_from_each_ranks_own_batch(world):
    values, ids = whole_numbers(ROWS, 10), torch.tensor([3, 3, 8, 36, 8, 0, 21, 3, 5, 14, 5, 5, 9, 30, 2, 8])
    queries, log_q, own = whole_numbers(16, 10, 1) / 4, -torch.arange(16.0) / 8, world.share(16)
    embedding = dense.stacked(values, **world.placement)
    optimizer, own_queries = te.EmbeddingOptimizer(embedding), queries[own].to(world.device).requires_grad_()
    candidates = dense.look_up(embedding, ids[own])
    losses = te.sampled_softmax(own_queries, candidates, ids[own], log_q=log_q[own], reduction="none")
    losses.sum().backward()
    optimizer.step()
    world.sync()

    weight, ranks = values.clone().requires_grad_(), torch.arange(16) * world.ranks // 16
    masked = (ranks[:, None] != ranks) | (ids[:, None] == ids).fill_diagonal_(False)
    scores = (queries.requires_grad_() @ weight[ids].T - log_q).masked_fill(masked, -torch.inf)
    wanted = F.cross_entropy(scores, torch.arange(16), reduction="none")
    wanted.sum().backward()
    close([losses, own_queries.grad], [wanted[own], queries.grad[own]])
    close(embedding.state_dict()["tables.items.weight"], dense.adagrad_step(values, weight.grad / world.ranks))


@scenario(GLOO)
def a_frozen_table_gives_gradients_to_the_one_rank_that_needs_them(world):
    values, queries = whole_numbers(ROWS, 3), torch.ones(1, 3, requires_grad=world.rank == 1)
    table = te.Embedding.from_pretrained(values, optimizer=te.SGD(), **world.placement)
    table.cross_entropy(queries, [4]).backward()
    if world.rank == 1:
        close(queries.grad[0], values.sum(1).softmax(0) @ values - values[4])


@scenario(GLOO)
def one_ranks_bad_search_raises_on_all(world):
    table, queries = dense.stacked(whole_numbers(ROWS, 3), **world.placement).tables["items"], torch.ones(1, 3)
    bad = ROWS if world.rank == 1 else 0
    with pytest.raises(te.InvalidIdError, match="excluded id 37"):
        table.top_k(queries, 1, exclude=te.Ragged.from_lists([[bad]]))
    with pytest.raises(te.InvalidIdError, match="target 37"):
        table.cross_entropy(queries, [bad])
    with pytest.raises(RuntimeError, match="out of step"):
        table.top_k(queries, 1) if world.rank else table.cross_entropy(queries, [0])
    _check_search(world, table, whole_numbers(ROWS, 3), whole_numbers(4, 3), 2)


@scenario(GLOO)
def ranks_must_skip_the_same_features(world):
    embedding, ids = dense.stacked(whole_numbers(ROWS, 3), **world.placement), torch.tensor([1])
    with pytest.raises(RuntimeError, match=r"rank 0 is looking up, with None for \['before', 'later'\]"):
        embedding({"before": ids if world.rank else None, "items": ids, "later": None})


@scenario(MESH)
def search_programs_move_only_queries_and_winners_and_stop_compiling(world):
    from torch_xla.distributed.spmd import mark_sharding

    rows, dim = 1_000_000, 16
    table = te.Embedding(rows, dim, optimizer=te.Adagrad(), **world.placement)
    optimizer, programs = te.EmbeddingOptimizer(table), Programs()
    for step in range(4):
        if step == 2:
            counters = Counters()
        queries = mark_sharding(torch.randn(8, dim).to("xla"), world.placement["mesh"], ("data", None)).global_tensor
        _, ids = table.top_k(queries, 5, exclude=te.Ragged.from_lists([range(step)] * 8))
        table.cross_entropy(queries, torch.randint(rows, (8,))).backward()
        optimizer.step()
        world.sync()
        assert ids.cpu().min() >= step
    assert (counters.compiles, counters.fallbacks) == (0, [])
    assert 0 < max(size for _, size in programs.collectives()) <= 8 * world.shards * dim * 4
