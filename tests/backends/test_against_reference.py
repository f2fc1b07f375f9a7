"""Both backends against the float64 reference."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import torch_tpu_embed as te
from tests.support.devices import sync
from tests.support.reference import ReferenceTable

RULES = [
    te.SGD(0.3),
    te.SGD(0.3, clipvalue=0.5, weight_decay_factor=0.1),
    te.SGD(0.3, clipvalue=(None, 0.2), clip_weight_min=-0.5, clip_weight_max=0.7),
    te.Adagrad(0.3),
    te.Adagrad(0.3, initial_accumulator_value=0, epsilon=0.01),
    te.Adagrad(0.3, weight_decay_factor=0.2, multiply_weight_decay_factor_by_learning_rate=True),
    te.RowwiseAdagrad(0.3, epsilon=0.01),
    te.AdagradMomentum(0.1, epsilon=1e-3),
    te.AdagradMomentum(0.1, momentum=0.8, use_nesterov=True, exponent=3, beta2=0.9, epsilon=1e-3),
    te.Adam(0.1, epsilon=1e-2),
    te.Adam(0.1, epsilon=1e-2, sum_inside_sqrt=False, weight_decay_factor=0.1),
    te.Adam(0.1, epsilon=1e-2, lazy_adam=False, weight_decay_factor=0.1),
    te.FTRL(0.3, l1_regularization_strength=0.2, l2_regularization_strength=0.1, beta=0.5),
    te.FTRL(0.3, l1_regularization_strength=0.2, multiply_linear_by_learning_rate=True, clip_weight_max=0.1),
]


def close(actual, expected):
    np.testing.assert_allclose(actual.detach().cpu().numpy(), expected, rtol=2e-4, atol=2e-5)


def train_both(device, rule, dim, sizes, combiners, seed, backwards=1):
    """Tables this small have neighbouring rows, which share a line on XLA, touched in every step."""
    rng = np.random.default_rng(seed)
    references = [ReferenceTable(rng.normal(size=(size, dim)), rule, c) for size, c in zip(sizes, combiners)]
    tables = [te.TableConfig(len(r.values), dim, r.values, combiner=r.combiner) for r in references]
    readers = [*range(len(tables)), 0]
    embedding = te.TPUEmbedding([te.FeatureConfig(tables[index]) for index in readers], rule, device=device)
    optimizer = te.EmbeddingOptimizer(embedding)
    for _ in range(3):
        for _ in range(backwards):
            ids = [[rng.integers(sizes[i], size=rng.integers(4)).tolist() for _ in range(3 + i)] for i in readers]
            weights = [[rng.uniform(0.5, 2, len(bag)).tolist() for bag in ids[0]]] + [None] * len(tables)
            outputs = embedding(
                [te.Ragged.from_lists(x) for x in ids], [w and te.Ragged.from_lists(w) for w in weights]
            )
            gradients = [rng.normal(size=output.shape).astype(np.float32) for output in outputs]
            torch.autograd.backward(outputs, [torch.from_numpy(gradient).to(device) for gradient in gradients])
            expected = [references[i].lookup(x, w) for i, x, w in zip(readers, ids, weights)]
            for index, x, gradient, w in zip(readers, ids, gradients, weights):
                references[index].backward(x, gradient, w)
        optimizer.step()
        sync(device)
        for output, wanted in zip(outputs, expected):
            close(output, wanted)
        for reference in references:
            reference.step()
    for index, reference in enumerate(references):
        close(embedding.state_dict()[f"tables.table_{index}.weight"], reference.values)
        slots = embedding.slots(f"table_{index}")
        assert slots.keys() == reference.slots.keys()
        for name, values in reference.slots.items():
            close(slots[name], values)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_rules(device, rule):
    train_both(device, rule, 5, [9, 4], ["mean", "sqrtn"], seed=0)


@settings(max_examples=16, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rule=st.sampled_from(RULES),
    dim=st.integers(1, 300),
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    combiners=st.permutations(["sum", "mean", "sqrtn"]),
    seed=st.integers(0, 1000),
    backwards=st.integers(1, 2),
)
@example(RULES[3], 1, [200], ["sum"], 0, 1)
@example(RULES[3], 64, [7, 7], ["sum", "mean"], 0, 2)
@example(RULES[0], 128, [7], ["sum"], 0, 1)
@example(RULES[6], 129, [7], ["sum"], 0, 1)
@example(RULES[9], 300, [7], ["sum"], 0, 1)
def test_any_width(device, rule, dim, sizes, combiners, seed, backwards):
    train_both(device, rule, dim, sizes, combiners, seed, backwards)


@pytest.mark.parametrize("dim", [1, 3, 64])
def test_neighbours_keep_their_bits_beside_an_infinite_gradient(device, dim):
    values = torch.randn(12, dim)
    values[5] = torch.nan
    embedding = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(12, dim, values)), te.Adagrad(0.1), device=device)
    embedding.enqueue(te.Ragged.from_lists([[2], [], [4]]))
    assert embedding.dequeue().isfinite().all()
    embedding.apply_gradients(torch.tensor([torch.inf, torch.nan, 1.0])[:, None].expand(3, dim).to(device))
    after, untouched = embedding.state_dict()["tables.table_0.weight"], [0, 1, 3, *range(5, 12)]
    assert torch.equal(after[untouched].view(torch.int32), values[untouched].view(torch.int32))
    assert after[2].isnan().all()
    torch.testing.assert_close(after[4], values[4] - 0.1 / 1.1**0.5)


@pytest.mark.parametrize("dim", [1, 7, 64, 257])
def test_bfloat16_rows_step_in_float32_and_round_once(device, dim):
    values, gradient = torch.randn(9, dim).bfloat16(), torch.randn(3, dim).bfloat16()
    table = te.TableConfig(9, dim, values, name="t", dtype=torch.bfloat16)
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.Adagrad(0.5), device=device)
    optimizer = te.EmbeddingOptimizer(embedding)
    output = embedding(torch.tensor([3, 4, 8]))
    output.backward(gradient.to(device))
    optimizer.step()
    sync(device)
    assert torch.equal(output.cpu(), values[[3, 4, 8]])
    expected, total = values.float(), 0.1 + gradient.float() ** 2
    expected[[3, 4, 8]] -= 0.5 * gradient.float() / total.sqrt()
    torch.testing.assert_close(embedding.state_dict()["tables.t.weight"], expected.bfloat16(), rtol=0, atol=0)
    torch.testing.assert_close(embedding.slots("t")["accumulators"][[3, 4, 8]], total)


def test_bfloat16_gradients_are_summed_in_float32(device):
    table = te.TableConfig(2, 1, [[0.0], [0.0]], name="t", dtype=torch.bfloat16)
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.SGD(1.0), device=device)
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.ones(1000, dtype=torch.int64)).sum().backward()
    optimizer.step()
    assert embedding.state_dict()["tables.t.weight"].flatten().tolist() == [0, -1000]


def test_quantization_rounds_lookups_and_leaves_gradients_and_storage(device):
    values = [[-3.0], [-0.25], [0.2], [0.25], [9.0]]
    table = te.TableConfig(5, 1, values, name="t", quantization_config=te.QuantizationConfig(5, -1, 1))
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.SGD(1.0), device=device)
    embedding.enqueue(torch.arange(5))
    assert embedding.dequeue().flatten().tolist() == [-1, 0, 0, 0.5, 1]
    embedding.apply_gradients(torch.ones(5, 1, device=device))
    torch.testing.assert_close(embedding.state_dict()["tables.t.weight"], torch.tensor(values) - 1)
