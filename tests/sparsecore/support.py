"""Trains one model on the SparseCore backend and on plain PyTorch, to compare the two."""

import contextlib
import warnings

import numpy as np
import torch

import torch_tpu_embed as te
from tests.support.devices import sync

SIZES = {"big": 203, "small": 5, "third": 40}
QUIET = "ignore:This device has no SparseCore"


def mesh_of_all_devices(order=None):
    """Turns SPMD on, so it is for child processes."""
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    warnings.filterwarnings("ignore", "This device has no SparseCore")
    xr.use_spmd()
    count = xr.global_runtime_device_count()
    return xs.Mesh(np.arange(count) if order is None else np.array(order), (count,), ("data",))


def make_model(rule, dim=10, sizes=SIZES, **placement):
    """Tables that stack, each with a feature of its name. "again" shares the first table."""
    random = np.random.default_rng(0)
    tables = {
        name: te.TableConfig(size, dim, random.normal(size=(size, dim)), name=name) for name, size in sizes.items()
    }
    features = {name: te.FeatureConfig(table) for name, table in tables.items()}
    features["again"] = te.FeatureConfig(next(iter(tables.values())))
    return te.TPUEmbedding(features, rule, **placement)


def make_batch(seed, samples=13, longest=4, sizes=SIZES):
    random, features, weights = np.random.default_rng(seed), {}, {}
    for name, size in {**sizes, "again": next(iter(sizes.values()))}.items():
        lengths = random.integers(0, longest + 1, samples)
        features[name] = te.Ragged.from_lengths(random.integers(0, size, lengths.sum()), lengths)
        weights[name] = te.Ragged.from_lengths(random.choice([0.0, 0.5, 2.0], lengths.sum()), lengths)
    return features, weights


def loss_of(model, batch):
    return sum((output + 0.5).square().sum() for output in model(*batch).values())


def one_step(model, optimizer, seed, **batch):
    loss = loss_of(model, make_batch(seed, **batch))
    loss.backward()
    optimizer.step()
    return loss


def state_of(model):
    slots = {f"{table}.{name}": one for table in model.tables for name, one in model.slots(table).items()}
    return {name: values.cpu().clone() for name, values in {**model.state_dict(), **slots}.items()}


def assert_same_state(actual, expected):
    torch.testing.assert_close(state_of(actual), state_of(expected), rtol=1e-4, atol=1e-5)


def compare(step, rule=None, steps=2, model=None, **placement):
    """Runs `step(model, optimizer, seed)` on both backends. What it returns must agree too."""
    models, results = [], []
    for where in ({"backend": "sparsecore", **placement}, {"device": "cpu"}):
        models.append(make_model(rule or te.Adagrad(0.1), **(model or {}), **where))
        optimizer = te.EmbeddingOptimizer(models[-1])
        results.append([])
        for seed in range(steps):
            result = step(models[-1], optimizer, seed)
            sync()
            results[-1].append(None if result is None else result.detach().cpu())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert_same_state(*models)


@contextlib.contextmanager
def small_hardware(distinct):
    """Emulates a two-core chip that takes only so many distinct rows in a partition."""
    from torch_tpu_embed._xla.sparsecore import choice, generations

    token = choice._target.set(generations.V6E._replace(narrow_distinct=distinct))
    try:
        yield
    finally:
        choice._target.reset(token)


# Steps that the fused op cannot take as they come.


def several_backwards(model, optimizer, seed):
    (loss_of(model, make_batch(seed)) + loss_of(model, make_batch(seed + 10, samples=5))).backward()
    sync()
    loss_of(model, make_batch(seed + 20)).backward()
    optimizer.step()


def different_rates(model, optimizer, seed):
    for group, rate in zip(optimizer.param_groups, [(0.1, 0.02, 0.0), (0.3, 0.3, 0.3)][seed % 2]):
        group["lr"] = rate
    return one_step(model, optimizer, seed)


def frozen_table(model, optimizer, seed):
    model.tables["small"].requires_grad_(seed > 0)
    loss_of(model, make_batch(seed)).backward()
    model.tables["third"].zero_grad()
    loss_of(model, make_batch(seed + 10)).backward()
    optimizer.step()


def clipped(model, optimizer, seed):
    loss_of(model, make_batch(seed)).backward()
    loss_of(model, make_batch(seed + 10)).backward()
    norm = te.clip_grad_norm_(model, 0.5)
    loss_of(model, make_batch(seed + 20)).backward()
    optimizer.step()
    return norm


def clipped_by_torch(model, optimizer, seed):
    loss_of(model, make_batch(seed)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return norm


def empty_batches(model, optimizer, seed):
    return one_step(model, optimizer, seed, **[{"longest": 0}, {"samples": 0}][seed % 2])


AWKWARD_STEPS = [several_backwards, different_rates, frozen_table, clipped, clipped_by_torch, empty_batches]

# With decay, a row that steps with a zero gradient differs from one that does not step.
EVERY_OPTION = {"clipvalue": (-0.5, 1.0), "weight_decay_factor": 0.1, "clip_weight_min": -1.5, "clip_weight_max": 2.0}
RULES = [
    te.SGD(0.1),
    te.SGD(0.1, multiply_weight_decay_factor_by_learning_rate=True, **EVERY_OPTION),
    te.Adagrad(0.1),
    te.Adagrad(0.1, initial_accumulator_value=0, epsilon=1e-3, **EVERY_OPTION),
]
