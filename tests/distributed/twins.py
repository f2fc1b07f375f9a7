"""A sharded `TPUEmbedding` beside an unsharded one on the CPU, which gets the global batch."""

import numpy as np
import torch

import torch_tpu_embed as te

RULES = [
    te.SGD(0.1, weight_decay_factor=0.01),
    te.Adagrad(0.1, clipvalue=1.0),
    te.RowwiseAdagrad(0.1),
    te.AdagradMomentum(0.1, momentum=0.5),
    te.Adam(0.05, epsilon=1e-3),
    te.Adam(0.05, epsilon=1e-3, lazy_adam=False),
    te.FTRL(0.1, l1_regularization_strength=0.01),
]
COMBINERS = ["sum", "mean", "sqrtn"]


def values(rows, dim, seed=0):
    """Replicas may be threads, so nothing here draws from torch's global generator."""
    return torch.from_numpy(np.random.default_rng([seed, rows, dim]).normal(size=(rows, dim)).astype(np.float32))


def table(name, rows, dim=4, rule=None, combiner="mean", **keywords):
    return te.TableConfig(rows, dim, values(rows, dim), rule, combiner, name, **keywords)


def stacked_features(**keywords):
    """One stack: a shared table whose rows do not divide, one with a single row, and every combiner."""
    items, flag = table("items", 37, **keywords), table("flag", 1, combiner="sum", **keywords)
    return {
        "weighted": te.FeatureConfig(items),
        "sequence": te.FeatureConfig(items, max_sequence_length=2),
        "flag": te.FeatureConfig(flag),
        "tags": te.FeatureConfig(table("tags", 3, combiner="sqrtn", **keywords)),
    }


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), rtol=10 * tolerance, atol=tolerance)


class Twins:
    def __init__(self, world, features, rule=None, reduction="mean", tolerance=1e-5):
        self.world, self.features, self.tolerance = world, features, tolerance
        self.sharded = te.TPUEmbedding(features, rule, gradient_reduction=reduction, **world.placement)
        self.plain = te.TPUEmbedding(features, rule, **world.alone)
        self.optimizers = [te.EmbeddingOptimizer(self.sharded), te.EmbeddingOptimizer(self.plain)]
        self.scale = 1 / world.ranks if reduction == "mean" else 1
        self._random = np.random.default_rng(0)

    def bags(self, size, longest=4):
        """A global batch, as lists of ids by feature."""
        return {
            name: [
                self._random.integers(feature.table.vocabulary_size, size=self._random.integers(longest + 1)).tolist()
                for _ in range(self.world.batch_size(size))
            ]
            for name, feature in self.features.items()
        }

    def inputs(self, bags, whole=False):
        """Features and weights: the global batch, or this rank's share."""
        rows = {name: one if whole else one[self.world.share(len(one))] for name, one in bags.items()}
        weights = dict.fromkeys(rows)
        if "weighted" in rows:
            weights["weighted"] = te.Ragged.from_lists([[1.0 + i % 3 for i in bag] for bag in rows["weighted"]])
        return {name: te.Ragged.from_lists(one) for name, one in rows.items()}, weights

    def _gradients(self, expected):
        whole = {name: values(one.numel(), 1, 1).view(one.shape).to(one.dtype) for name, one in expected.items()}
        own = {name: one[self.world.share(len(one))].to(self.world.device) for name, one in whole.items()}
        return own, {name: one * self.scale for name, one in whole.items()}

    def backward(self, *batches):
        """One backward through a lookup of each batch. Returns the pairs of activations."""
        pairs = [(self.sharded(*self.inputs(bags)), self.plain(*self.inputs(bags, True))) for bags in batches]
        gradients = [self._gradients(expected) for _, expected in pairs]
        for side in range(2):
            both = [(pair[side], given[side]) for pair, given in zip(pairs, gradients)]
            sum((outputs[name] * given[name]).sum() for outputs, given in both for name in outputs).backward()
        return pairs

    def step(self, pairs=()):
        for optimizer in self.optimizers:
            optimizer.step()
        self.check_activations(pairs)

    def train(self, *batches):
        for bags in batches:
            self.step(self.backward(bags))

    def train_by_queue(self, *batches):
        for bags in batches:
            self.sharded.enqueue(*self.inputs(bags))
            self.plain.enqueue(*self.inputs(bags, True))
            pair = self.sharded.dequeue(), self.plain.dequeue()
            for module, gradients in zip((self.sharded, self.plain), self._gradients(pair[1])):
                module.apply_gradients(gradients)
            self.check_activations([pair])

    def check_activations(self, pairs):
        self.world.sync()
        for actual, expected in pairs:
            for name, whole in expected.items():
                close(actual[name], whole[self.world.share(len(whole))], self.tolerance)

    def check(self):
        self.world.sync()
        close_state(self.sharded, self.plain, self.tolerance)


def close_state(actual, expected, tolerance=1e-5):
    """Compares the weights and slots of two `TPUEmbedding`s."""
    for read in (lambda module: module.state_dict(), lambda module: {n: module.slots(n) for n in module.tables}):
        torch.testing.assert_close(
            read(actual), read(expected), rtol=10 * tolerance, atol=tolerance, check_device=False
        )
