"""One model on the fused kernels and on torch ops, which are their reference."""

import contextlib
from unittest import mock

import numpy as np
import torch

import torch_tpu_embed as te
from torch_tpu_embed import _devices


def torch_ops():
    """Tables that are made in this context use torch ops on the CPU."""
    return mock.patch.dict(_devices.BY_DEVICE_TYPE, cpu=_devices.PLAIN)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def kernels_of(model):
    (name,) = {table["kernels"] for table in te.summary(model).tables.values()}
    return name


def make(rule, dim, sizes, combiner="sum", dtype=torch.float32):
    """Two features read the first table, and -1 is padding."""
    rng = np.random.default_rng(0)
    tables = [te.TableConfig(size, dim, rng.normal(size=(size, dim)), combiner=combiner, dtype=dtype) for size in sizes]
    return te.TPUEmbedding([te.FeatureConfig(table, padding_id=-1) for table in [*tables, tables[0]]], rule)


def train(model, sizes, *, seed=0, bags=6, longest=5, steps=2, backwards=1, weighted=False, spoil=None, clip=None):
    """Every output, and then every field. `spoil` is a value for one element of each gradient."""
    rng, optimizer, results = np.random.default_rng(seed), te.EmbeddingOptimizer(model), []
    for _ in range(steps):
        for _ in range(backwards):
            lengths = [rng.integers(longest + 1, size=bags) for _ in [*sizes, sizes[0]]]
            ids = [te.Ragged.from_lengths(rng.integers(-1, n, k.sum()), k) for n, k in zip([*sizes, sizes[0]], lengths)]
            weights = [te.Ragged(rng.uniform(0.5, 2, len(one.values)), one.row_splits) for one in ids]
            outputs = model(ids, weights if weighted else None)
            gradients = [torch.from_numpy(rng.uniform(0.1, 1, out.shape)).to(out.dtype) for out in outputs]
            if spoil is not None:
                gradients[0][0, 0] = spoil
            torch.autograd.backward(outputs, gradients)
            results += [output.detach() for output in outputs]
        if clip:
            te.clip_grad_norm_(model, clip)
        optimizer.step()
    slots = [slot for name in model.tables for slot in model.slots(name).values()]
    return [*results, *model.state_dict().values(), *slots]


def compare(rule, dim, sizes, combiner="sum", dtype=torch.float32, **options):
    fused = make(rule, dim, sizes, combiner, dtype)
    with torch_ops():
        reference = make(rule, dim, sizes, combiner, dtype)
    assert kernels_of(reference) == "torch"
    # A bfloat16 value that lies between two others may round either way, and later steps carry that on.
    tolerance = 2e-5 if dtype == torch.float32 else 3e-2
    expected, actual = train(reference, sizes, **options), train(fused, sizes, **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return fused
