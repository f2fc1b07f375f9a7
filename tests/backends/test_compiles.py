"""On XLA a step is one execution, compiles stop, and nothing falls back to the host."""

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support.devices import Counters, sync

pytestmark = pytest.mark.xla


def random_bags(rng, size, batch, longest):
    lengths = rng.integers(longest + 1, size=batch)
    return te.Ragged.from_lengths(rng.integers(size, size=lengths.sum()), lengths)


def compiles_per_step(step, count):
    counters, totals = Counters(), [0]
    for index in range(count):
        step(index)
        sync()
        totals.append(counters.compiles)
    assert counters.executions == count
    assert counters.fallbacks == []
    return np.diff(totals).tolist()


@pytest.mark.parametrize("way", ["autograd", "queue"])
def test_a_hundred_ragged_steps_with_a_changing_rate(way):
    rng = np.random.default_rng(0)
    rates = iter([0.1, 0.0, 1.0, 0.5] * 5 + rng.random(80).tolist())
    first, second = te.TableConfig(5000, 8), te.TableConfig(300, 8, combiner="sqrtn")
    features = [te.FeatureConfig(first), te.FeatureConfig(second), te.FeatureConfig(first, max_sequence_length=3)]
    embedding = te.TPUEmbedding(features, te.Adagrad(lambda: next(rates)), device="xla")
    optimizer = te.EmbeddingOptimizer(embedding)

    def step(_):
        batch = [random_bags(rng, feature.table.vocabulary_size, 32, 30) for feature in features]
        if way == "autograd":
            sum(output.square().sum() for output in embedding(batch)).backward()
            optimizer.step()
        else:
            embedding.enqueue(batch)
            embedding.apply_gradients([2 * output.detach() for output in embedding.dequeue()])

    assert sum(compiles_per_step(step, 100)[1:]) == 0


def sum_step(embedding, batch_of):
    optimizer = te.EmbeddingOptimizer(embedding)

    def step(index):
        embedding(*batch_of(index)).sum().backward()
        optimizer.step()

    return step


def test_capacity_only_grows_and_drops_nothing():
    table = te.TableConfig(4000, 1, nn.init.zeros_, combiner="sum", name="t")
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.SGD(1.0), device="xla")
    sizes = [100, 3000, 100, 3000, 2000, 0]
    step = sum_step(embedding, lambda index: [te.Ragged(torch.arange(sizes[index]), [0, 0, sizes[index]])])
    assert compiles_per_step(step, len(sizes)) == [1, 1, 0, 0, 0, 0]
    assert embedding.state_dict()["tables.t.weight"].sum() == -sum(sizes)


def test_build_reserves_capacity():
    embedding = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(9000, 2)), te.SGD(), device="xla")
    embedding.build(64, max_ids_per_sample=100)
    step = sum_step(embedding, lambda n: [te.Ragged.from_lengths(torch.arange(64 * 25 * n), [25 * n] * 64)])
    assert compiles_per_step(step, 5) == [1, 0, 0, 0, 0]


def test_padding_and_dropped_ids_do_not_change_the_graph():
    feature = te.FeatureConfig(te.TableConfig(9, 2), padding_id=-1, invalid_ids="drop")
    embedding = te.TPUEmbedding(feature, te.SGD(), device="xla")
    batches = torch.tensor([[1, 2], [1, -1], [99, -1]])
    assert compiles_per_step(sum_step(embedding, lambda index: [batches[index]]), 3) == [1, 0, 0]


def test_schedulers_and_rates_that_part_do_not_compile():
    tables = [te.TableConfig(9, 2, optimizer=te.SGD(rate)) for rate in (0.5, 1.0)]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], device="xla")
    optimizer = te.EmbeddingOptimizer(embedding)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)

    def step(_):
        sum(embedding([torch.tensor([1, 2])] * 2)).sum().backward()
        optimizer.step()
        scheduler.step()

    assert compiles_per_step(step, 5) == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_host_ids_of_any_length(mode):
    rng, module = np.random.default_rng(0), te.EmbeddingBag(500, 4, mode=mode, optimizer=te.SGD(), device="xla")

    def batch_of(_):
        bags = random_bags(rng, 500, 16, 12)
        return bags.values, bags.row_splits[:-1]

    assert sum(compiles_per_step(sum_step(module, batch_of), 20)[1:]) == 0


def test_a_converted_model_of_26_tables_with_device_ids():
    tables = nn.ModuleList(nn.EmbeddingBag(100, 4, mode="sum") if i % 2 else nn.Embedding(100, 4) for i in range(26))
    model = te.convert(nn.ModuleList([tables, nn.Linear(4, 1)]), te.Adagrad(0.1)).to("xla")
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.01))

    def step(_):
        ids, offsets = torch.randint(100, (26, 8)).to("xla"), torch.arange(8).to("xla")
        pooled = sum(table(ids[i], offsets) if i % 2 else table(ids[i]) for i, table in enumerate(model[0]))
        optimizer.zero_grad()
        model[1](pooled).square().mean().backward()
        te.clip_grad_norm_(model, 1.0)
        optimizer.step()

    assert compiles_per_step(step, 5)[2:] == [0, 0, 0]
