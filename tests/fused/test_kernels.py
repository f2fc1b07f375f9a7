"""The fused kernels against torch ops, and against callers who do what compiled code must survive."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_tpu_embed as te
from tests.backends.test_against_reference import RULES
from tests.fused.support import compare, kernels_of, make, threads, torch_ops, train
from torch_tpu_embed._compiled import memory
from torch_tpu_embed._fused import rule as compiler

CASES = {
    "rule": st.sampled_from(RULES),
    "dim": st.integers(1, 70),
    "sizes": st.lists(st.sampled_from([1, 4, 300]), min_size=1, max_size=3),
    "combiner": st.sampled_from(["sum", "mean", "sqrtn"]),
    "dtype": st.sampled_from([torch.float32, torch.float32, torch.bfloat16]),
    "seed": st.integers(0, 1000),
    "longest": st.sampled_from([0, 1, 9]),  # Long bags in large tables keep their gradients by bag.
    "backwards": st.integers(1, 2),
    "weighted": st.booleans(),
    "spoil": st.sampled_from([None, None, math.inf, -math.inf, math.nan]),
    "clip": st.sampled_from([None, None, 0.5]),
}


@settings(max_examples=120)
@given(**CASES)
def test_they_equal_torch_ops(**case):
    assert kernels_of(compare(**case)) == "fused"


@pytest.mark.exhaustive
@settings(max_examples=3000)
@given(**CASES)
def test_they_equal_torch_ops_in_many_more_cases(**case):
    compare(**case)


@pytest.mark.parametrize("sizes", [[50_000], [3, 20_000, 70]])
@pytest.mark.parametrize("longest", [1, 30])
def test_the_number_of_threads_changes_no_bit(sizes, longest):
    def run(count):
        with threads(count):
            return train(make(te.RowwiseAdagrad(0.1), 20, sizes), sizes, bags=30_000 // longest, longest=longest)

    alone = run(1)
    for count in (2, 5):
        torch.testing.assert_close(run(count), alone, rtol=0, atol=0)
    with torch_ops():
        torch.testing.assert_close(alone, run(1), rtol=1e-3, atol=1e-3)


def test_models_train_on_several_threads_at_once():
    def run(seed):
        return train(make(te.Adagrad(0.1), 16, [5000]), [5000], seed=seed, bags=1000, longest=20, steps=4)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, range(4))), list(map(run, range(4))), rtol=0, atol=0)


@pytest.mark.parametrize("bag_size", [1, 8])
def test_the_caller_may_overwrite_ids_weights_and_gradients(bag_size):
    def run(overwrite):
        model = make(te.Adagrad(0.1), 4, [500])
        optimizer, splits = te.EmbeddingOptimizer(model), torch.arange(11) * bag_size
        ids, weights, gradient = torch.arange(10 * bag_size), torch.full([10 * bag_size], 0.5), torch.ones(10, 4)
        outputs = model([te.Ragged(ids, splits)] * 2, [te.Ragged(weights, splits)] * 2)
        if overwrite:
            ids.fill_(2**40), splits.fill_(2**30), weights.fill_(math.nan)
        torch.autograd.backward(outputs, [gradient, gradient])
        if overwrite:
            gradient.fill_(math.nan)
        optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


GRADIENTS = {
    "columns of a wider matrix": lambda: torch.randn(6, 11)[:, 3:7],
    "transposed": lambda: torch.randn(4, 6).T,
    "one row": lambda: torch.randn(4).expand(6, 4),
    "one number": lambda: torch.tensor(2.0).expand(6, 4),
    "negated lazily": lambda: torch.randn(6, 4, dtype=torch.complex64).conj().imag,
    "sparse": lambda: torch.randn(6, 4).to_sparse(),
}


@pytest.mark.parametrize("bag_size", [1, 8])
@pytest.mark.parametrize("layout", GRADIENTS)
def test_a_gradient_may_have_any_layout(layout, bag_size):
    table = te.EmbeddingBag.from_pretrained(torch.zeros(48, 4), False, mode="sum", optimizer=te.SGD(1.0))
    optimizer, gradient = te.EmbeddingOptimizer(table), GRADIENTS[layout]()
    table(torch.arange(6 * bag_size).view(6, -1)).backward(gradient)
    optimizer.step()
    assert torch.equal(table.weight[: 6 * bag_size], -gradient.to_dense().repeat_interleave(bag_size, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", ["backward", "apply_gradients", "no rule"])
@pytest.mark.parametrize("kept_elements", [0, 11])
def test_a_gradient_whose_memory_was_freed_is_refused(route, dtype, kept_elements):
    model = make(None if route == "no rule" else te.SGD(1.0), 4, [10], dtype=dtype)
    optimizer = te.EmbeddingOptimizer(model) if route == "backward" else None
    ids, before = [torch.tensor([1, 2])] * 2, {name: one.clone() for name, one in model.state_dict().items()}
    gradients = [torch.ones(2, 4, dtype=dtype), torch.ones(3, 4, dtype=dtype)[1:]]
    gradients[1].untyped_storage().resize_(kept_elements * dtype.itemsize)
    with pytest.raises(RuntimeError, match=r"gradient of shape \[2, 4\] has lost its memory"):
        if route == "apply_gradients":
            model.enqueue(ids)
            model.dequeue()
            model.apply_gradients(gradients)
        else:
            torch.autograd.backward(model(ids), gradients)
    if optimizer:
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_batch_for_other_tables_or_a_damaged_one_is_refused():
    small, large = make(te.SGD(), 4, [10]), make(te.SGD(), 4, [10_000])
    with pytest.raises(ValueError, match="another configuration"):
        small(large.prepare([torch.tensor([9999])] * 2))
    for field, message in (("splits", "damaged"), ("order", "damaged"), ("addresses", "out of range")):
        batch = small.prepare([te.Ragged.from_lists([[1, 2], [3]])] * 2)
        getattr(batch._stacks[0].parts[0], field)[1] = 2**30
        with pytest.raises((ValueError, IndexError), match=message):
            small(pickle.loads(pickle.dumps(batch)))


def test_a_table_whose_memory_moves_still_trains():
    table = te.Embedding.from_pretrained(torch.zeros(3, 2), False, optimizer=te.SGD(1.0))
    optimizer = te.EmbeddingOptimizer(table)
    for _ in range(2):
        table(torch.tensor([1])).sum().backward()
        table.state_dict()["weight"].share_memory_()
        optimizer.step()
    assert table.weight[:, 0].tolist() == [0, -2, 0]


def test_autograd_notices_a_step():
    table, factor = te.Embedding(3, 2, optimizer=te.SGD(1.0)), torch.ones(2, requires_grad=True)
    optimizer = te.EmbeddingOptimizer(table)
    stale = (table.state_dict()["weight"] * factor).sum()
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_rates_widths_and_a_rules_numbers_compile_nothing():
    train(make(te.Adam(0.1, weight_decay_factor=0.1), 4, [9]), [9])
    compiles = compiler._compile.cache_info().misses
    for dim in (1, 17, 64):
        compare(te.Adam(0.01 * dim, beta_1=0.5, epsilon=0.01 * dim, weight_decay_factor=0.01), dim, [9])
    assert compiler._compile.cache_info().misses == compiles


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    first = memory.empty((50_000,), np.float32)
    address, view = first.ctypes.data, torch.from_numpy(first[100:200])[:5]
    del first
    second = memory.empty((50_000,), np.float32)
    assert second.ctypes.data != address
    del view
    assert memory.empty((49_999,), np.int32).ctypes.data == address
