"""Scenarios for every world: sharded training equals one device's."""

import copy
import itertools

import pytest
import torch

import torch_tpu_embed as te
from tests.distributed.twins import COMBINERS, RULES, Twins, close, close_state, stacked_features, table, values
from tests.distributed.worlds import EVERYWHERE, GLOO, MESH, scenario


def _features(pairs):
    tables = [table(f"t{i}", (37, 3, 10)[i % 3], 3, rule, combiner) for i, (rule, combiner) in enumerate(pairs)]
    return {one.name: te.FeatureConfig(one) for one in tables}


@scenario(EVERYWHERE, sampled_in=["mesh4"])
def every_rule(world):
    twins = Twins(world, _features(zip(RULES, itertools.cycle(COMBINERS))))
    twins.train(twins.bags(8), twins.bags(8))
    twins.check()


@scenario(EVERYWHERE)
def every_rule_combiner_way_and_reduction(world):
    for rule, reduction in itertools.product(RULES, ["mean", "sum"]):
        twins = Twins(world, stacked_features(), rule, reduction)
        twins.train(twins.bags(16), twins.bags(16))
        twins.train_by_queue(twins.bags(3), twins.bags(3))
        twins.check()


@scenario(EVERYWHERE, sampled_in=["gloo4", "mesh4", "replicas4"])
def short_last_batch(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    twins.train(twins.bags(8), twins.bags(8), twins.bags(3))
    twins.check()


@scenario(EVERYWHERE)
def tensorflow_way_with_summed_gradients(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1), "sum")
    twins.train_by_queue(twins.bags(8), twins.bags(8))
    twins.check()


@scenario(EVERYWHERE, sampled_in=["mesh2"])
def hot_id_and_empty_bags(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    hot = {name: [[feature.table.vocabulary_size - 1] * 3] * 8 for name, feature in twins.features.items()}
    one_sample = {name: bags[:1] + [[]] * 7 for name, bags in hot.items()}
    twins.train(hot, one_sample, twins.bags(8, longest=0))
    twins.check()


@scenario(EVERYWHERE)
def no_samples(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    twins.train(twins.bags(0), twins.bags(1), {**twins.bags(8), "flag": []})
    twins.check()


@scenario(EVERYWHERE)
def dense_ids(world):
    items = table("items", 37)
    twins = Twins(world, [te.FeatureConfig(items), te.FeatureConfig(items)], te.Adagrad(0.1), "sum")
    for size in (8, world.batch_size(3), 0):
        ids = torch.arange(size) * 5 % 37
        sum(one.square().sum() for one in twins.plain([ids, ids.flip(0)])).backward()
        own = [one[world.share(size)] for one in (ids, ids.flip(0))]
        sum(one.square().sum() for one in twins.sharded(own)).backward()
        twins.step()
    twins.check()


@scenario(EVERYWHERE)
def bfloat16(world):
    twins = Twins(world, stacked_features(dtype=torch.bfloat16), te.Adagrad(0.1), tolerance=2e-3)
    twins.train(twins.bags(8), twins.bags(8))
    twins.check()


@scenario(EVERYWHERE, sampled_in=["mesh4"])
def two_lookups_and_two_backwards_in_a_step(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    for _ in range(2):
        pairs = twins.backward(twins.bags(8), twins.bags(8))
        world.sync()  # the row gradients now wait on the device
        twins.step(pairs + twins.backward(twins.bags(8)))
    twins.check()


@scenario(EVERYWHERE)
def one_frozen_table_of_a_stack(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1, weight_decay_factor=0.1))
    for module in (twins.sharded, twins.plain):
        module.tables["tags"].requires_grad_(False)
    twins.train(twins.bags(8))
    twins.check()
    assert torch.equal(twins.sharded.state_dict()["tables.tags.weight"], values(3, 4))


@scenario(EVERYWHERE)
def clipped_norm(world):
    twins = Twins(world, stacked_features(), te.SGD(0.5))
    for sync in (lambda: None, world.sync):
        twins.backward(twins.bags(8))
        norms = [te.clip_grad_norm_(module, 0.1) for module in (twins.sharded, twins.plain)]
        sync()
        twins.step()
        close(*norms)
        assert norms[1] > 0.1
    twins.check()


@scenario(EVERYWHERE, sampled_in=["replicas4"])
def infinite_gradient_reaches_only_its_rows(world):
    embedding = te.TPUEmbedding(te.FeatureConfig(table("t", 8, 1)), te.SGD(1.0), **world.placement)
    own = world.share(8)
    embedding.enqueue(torch.arange(8)[own])
    embedding.dequeue()
    embedding.apply_gradients(torch.tensor([torch.inf] + [0.0] * 7)[own, None].to(world.device))
    after = embedding(torch.arange(8).flip(0)[own])
    world.sync()
    close(after, torch.cat([torch.tensor([[-torch.inf]]), values(8, 1)[1:]]).flip(0)[own])


@scenario(EVERYWHERE, sampled_in=["mesh2"])
def mean_of_a_bag_that_spans_shards(world):
    config = te.TableConfig(6, 1, torch.full((6, 1), 2.0))
    output = te.TPUEmbedding(te.FeatureConfig(config), te.SGD(), **world.placement)(torch.tensor([[0, 1]]))
    world.sync()
    assert output.tolist() == [[2.0]]


@scenario(EVERYWHERE, sampled_in=["gloo4"])
def state_dicts_move_between_shardings(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    twins.plain(*twins.inputs(twins.bags(8), True))["weighted"].sum().backward()
    twins.optimizers[1].step()
    twins.sharded.load_state_dict(twins.plain.state_dict())
    twins.optimizers[0].load_state_dict(twins.optimizers[1].state_dict())
    twins.train(twins.bags(8))
    twins.check()


@scenario(EVERYWHERE)
def deepcopy_is_independent(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    twins.train(twins.bags(8))
    before = twins.sharded, twins.plain
    twins.sharded, twins.plain, twins.optimizers = copy.deepcopy((*before, twins.optimizers))
    twins.train(twins.bags(8))
    twins.check()
    close_state(*before)
    assert not torch.equal(*(module.state_dict()["tables.items.weight"] for module in (before[0], twins.sharded)))


@scenario(EVERYWHERE)
def meta_construction_and_casting(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1), tolerance=2e-3)
    twins.sharded = te.TPUEmbedding(twins.features, te.Adagrad(0.1), **{**world.placement, "device": "meta"})
    twins.sharded.to_empty(device=world.device)
    twins.check()
    twins.optimizers = [te.EmbeddingOptimizer(module.bfloat16()) for module in (twins.sharded, twins.plain)]
    twins.train(twins.bags(8))
    twins.check()


@scenario(GLOO + MESH)  # Replicas that are threads share the random generator and the warning filters.
def same_seed_gives_the_same_table(world):
    def make(**placement):
        torch.manual_seed(1)
        configs = [te.TableConfig(70_001, 3), te.TableConfig(5, 3, torch.nn.init.normal_)]
        return te.TPUEmbedding([te.FeatureConfig(config) for config in configs], te.SGD(), **placement)

    close_state(make(**world.placement), make(**world.alone), tolerance=0)


@scenario(EVERYWHERE)
def weight_reads_writes_and_trains(world):
    module = te.Embedding(11, 4, _weight=values(11, 4), optimizer=te.SGD(0.25), **world.placement)
    close(module.weight.clone(), values(11, 4))
    module.weight.data.copy_(values(11, 4, seed=1))
    module.weight.data[3].zero_()
    close(module.state_dict()["weight"], values(11, 4, seed=1).index_fill(0, torch.tensor(3), 0))
    torch.nn.init.ones_(module.weight)
    close(module.state_dict()["weight"], torch.ones(11, 4))
    (module.weight * values(11, 4, seed=world.rank).to(world.device)).sum().backward()
    te.EmbeddingOptimizer(module).step()
    world.sync()
    mean = sum(values(11, 4, seed=rank) for rank in range(world.ranks)) / world.ranks
    close(module.state_dict()["weight"], 1 - 0.25 * mean)


@scenario(EVERYWHERE, sampled_in=["gloo4", "replicas4"])
def bad_input_on_one_rank_raises_on_all(world):
    twins = Twins(world, stacked_features(), te.Adagrad(0.1))
    bad = twins.bags(8)
    bad["tags"][-1] = [3]
    for call in (twins.sharded, twins.sharded.enqueue, lambda *given: twins.sharded(twins.sharded.prepare(*given))):
        with pytest.raises(te.InvalidIdError, match="'tags'"):
            call(*twins.inputs(bad))
    features, weights = twins.inputs(twins.bags(8))
    with pytest.raises(ValueError, match="must be integers"):
        twins.sharded({**features, "flag": torch.ones(2)} if world.rank == 0 else features, weights)
    twins.train(twins.bags(8))
    twins.check()


@scenario(GLOO + MESH)  # Replicas that are threads share the random generator and the warning filters.
def table_with_no_rule_warns_and_stays_whole(world):
    features = [te.FeatureConfig(table("dense", 5)), te.FeatureConfig(table("sharded", 9, rule=te.SGD()))]
    with pytest.warns(UserWarning, match=r"\['dense'\] have no update rule"):
        embedding = te.TPUEmbedding(features, **world.placement)
    optimizer = te.EmbeddingOptimizer(embedding, dense=False)
    sum(one.sum() for one in embedding([torch.tensor([1, 1, 3])] * 2)).backward()
    optimizer.step()
    world.sync()
    close(embedding.tables["dense"].weight.grad, torch.tensor([0.0, 2, 0, 1, 0])[:, None].expand(5, 4))
