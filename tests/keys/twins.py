"""Trains tables with keys beside plain ones that get the same ids renumbered."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import torch_tpu_embed as te
from tests.keys.model import splitmix64
from tests.keys.programs import ODD_KEYS

KEYS = np.array(ODD_KEYS + [splitmix64(n) - 2**63 for n in range(27)])
DIM, SAMPLES = 4, 8


def hashed_row(key, seed, size):
    return splitmix64(int(key) % 2**64 ^ splitmix64(seed)) % size


def embedding(keys, size, rule, placement):
    """Two stacked tables, and one that stands alone."""
    first = te.TableConfig(size, DIM, name="first", keys=keys)
    second = te.TableConfig(size, DIM, torch.nn.init.uniform_, combiner="sqrtn", name="second", keys=keys)
    third = te.TableConfig(size, DIM + 1, combiner="sum", name="third", keys=keys)
    features = [te.FeatureConfig(one) for one in (first, second, third)] + [te.FeatureConfig(first, 2)]
    return te.TPUEmbedding(features, rule, **placement, gradient_reduction="sum")


def batch(ids, seed, share=slice(None)):
    """The features and weights of some samples, with `ids[n]` for key number `n`."""
    random = np.random.default_rng(seed)
    numbers = random.integers(len(ids), size=(4, SAMPLES, 3))[:, share]
    lengths, weights = random.integers(4, size=SAMPLES)[share], random.random((SAMPLES, 3))[share]
    present = np.arange(3) < lengths[:, None]
    ragged = [te.Ragged.from_lengths(values[present], lengths) for values in (ids[numbers[1]], weights)]
    return [ids[numbers[0, :, 0]], ragged[0], ids[numbers[2]], ids[numbers[3]]], [None, ragged[1], None, None]


def step(module, optimizer, features):
    outputs = module(module.prepare(*features))
    sum((output - 0.5).square().sum() for output in tree_leaves(outputs)).backward()
    optimizer.step()


def check_against_plain(world, keys, rule, steps=4):
    size = 25 if isinstance(keys, te.Hashed) else 4 * len(KEYS)
    torch.manual_seed(1)
    keyed = embedding(keys, size, rule, world.placement)
    if isinstance(keys, te.Hashed):
        rows, plain = (
            np.array([hashed_row(key, keys.seed, size) for key in KEYS]),
            embedding(None, size, rule, world.alone),
        )
        plain.load_state_dict(keyed.state_dict())
    else:
        rows, plain = np.arange(len(KEYS)), embedding(None, size, rule, world.alone)
        alone = embedding(keys, size, rule, world.alone)
        alone.load_state_dict(keyed.state_dict())  # for the seeds: XLA's replicas are threads, and share a generator
        alone([KEYS, KEYS, KEYS, None])  # The first weights depend on nothing but the seed and the key.
        for name in plain.tables:
            plain.tables[name].write_rows(rows, alone.tables[name].read_rows(KEYS))
    optimizers = te.EmbeddingOptimizer(keyed), te.EmbeddingOptimizer(plain)
    for seed in range(steps):
        step(keyed, optimizers[0], batch(KEYS, seed, world.share(SAMPLES)))
        world.sync()
        step(plain, optimizers[1], batch(rows, seed))
    for name in plain.tables:
        table = keyed.tables[name]
        known = np.isin(KEYS, table.keys()) if isinstance(keys, te.Vocabulary) else slice(None)
        assert len(KEYS[known]) > len(KEYS) // 3
        for field in ("weight", *plain.slots(name)):
            torch.testing.assert_close(
                table.read_rows(KEYS[known], field), plain.tables[name].read_rows(rows[known], field)
            )
