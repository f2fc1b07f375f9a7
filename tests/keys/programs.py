"""Seeded random programs, run on the library and on the dictionary model side by side. Every rank runs the same."""

import copy
import functools
import random
import warnings
from collections import deque

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.keys.model import ACCUMULATOR, DIM, RATE, Model, NoRoom

ODD_KEYS = [0, -1, 1, -(2**63), 2**63 - 1, -(2**63) + 1, 2**31 - 1, *(n << 32 for n in (1, 2, 3, -1, -2, 2**30))]
BAGS = 4


def make(capacity, keys, placement, **options):
    table = te.TableConfig(capacity, DIM, name="items", keys=keys)
    rule = te.Adagrad(RATE, initial_accumulator_value=ACCUMULATOR, epsilon=0.0)
    return te.TPUEmbedding([te.FeatureConfig(table), te.FeatureConfig(table)], rule, **placement, **options)


def close(actual, expected):
    np.testing.assert_allclose(actual.detach().cpu().numpy(), expected, rtol=1e-4, atol=1e-5)


class Program:
    def __init__(self, world, seed, folder):
        self.world, self.folder, self.random = world, folder, random.Random(seed)
        self.pool = ODD_KEYS + [self.random.randrange(-(2**63), 2**63) for _ in range(14 * world.shards)]
        self.policy = te.Vocabulary(self.random.choice([1, 1, 2, 3]), self.random.random() < 0.85)
        torch.manual_seed(seed)
        roomy = make(len(self.pool), te.Vocabulary(), {})
        first = dict(zip(self.pool, roomy([torch.tensor(self.pool), None])[0].detach().double().numpy()))
        torch.manual_seed(seed)
        capacity = self.capacity()
        model = Model(capacity, world.shards, self.policy.min_count, self.policy.evict, first.__getitem__)
        self.use(self.new(capacity), model)

    def capacity(self):
        return self.random.choice([11, 14]) * self.world.shards + 1

    def new(self, capacity):
        return make(capacity, self.policy, self.world.placement, gradient_reduction="sum")

    def use(self, module, model):
        self.module, self.table, self.model = module, module.tables["items"], model
        self.optimizer = te.EmbeddingOptimizer(module)
        self.forwards, self.enqueued, self.dequeued, self.has_gradients = [], deque(), deque(), False

    def run(self, length):
        weights = {"train": 8, "forward": 3, "backward": 3, "drop": 1, "evaluate": 2, "step": 3, "zero": 1}
        weights |= {"enqueue": 2, "dequeue": 2, "apply": 2, "write": 2, "reset": 2, "reload": 2}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Table 'items' is full|The row gradients of")
            for action in self.random.choices(list(weights), list(weights.values()), k=length):
                getattr(self, action)()
                self.world.sync()
                assert self.table.keys().tolist() == self.model.keys(), action
            self.compare("weight", "accumulators", "gradient")

    def compare(self, *fields):
        keys = self.own(self.pool)
        for field in fields:
            close(self.table.read_rows(keys, field), self.model.read(keys, field))

    # Lookups. The first feature has ragged bags, and the second one key for each sample.

    def own(self, samples):
        return samples[self.world.share(len(samples))]

    def own_of_both(self, samples):
        return [self.own(samples[: len(samples) // 2]), self.own(samples[len(samples) // 2 :])]

    def batch(self):
        pick, count = functools.partial(self.random.choices, self.pool), BAGS * self.world.shards // 2
        bags = [pick(k=self.random.randrange(4)) for _ in range(count)] + [pick() for _ in range(count)]
        ragged, single = self.own_of_both(bags)
        return bags, [te.Ragged.from_lists(ragged), torch.tensor(single, dtype=torch.int64).view(-1)]

    def check(self, outputs, lookup):
        self.world.sync()
        for output, expected in zip(outputs, self.own_of_both(lookup.read())):
            close(output, expected)

    def gradients(self, lookup):
        values = np.array([[self.random.uniform(-1, 1) for _ in range(DIM)] for _ in lookup.bags])
        self.model.backward(lookup, values)
        return [torch.tensor(own).float().to(self.world.device) for own in self.own_of_both(values)]

    def forward(self, training=None):
        training = self.random.random() < 0.8 if training is None else training
        bags, features = self.batch()
        outputs, lookup = self.module.train(training)(features), self.model.look_up(bags, training)
        self.check(outputs, lookup)
        self.forwards.append((outputs, lookup))
        self.model.open.append(lookup)

    def backward(self, index=None):
        if self.forwards:
            index = self.random.randrange(len(self.forwards)) if index is None else index
            (outputs, lookup), retain = self.forwards[index], self.random.random() < 0.1
            torch.autograd.backward(outputs, self.gradients(lookup), retain_graph=retain)
            self.has_gradients = True
            if not retain:
                self.spent = outputs  # A loop keeps its last loss too.
                self.drop(index)

    def drop(self, index=0):
        if self.forwards:
            self.model.open.remove(self.forwards.pop(index)[1])

    def train(self):
        self.forward(training=True)
        self.backward(-1)
        self.step()

    def evaluate(self):
        bags, features = self.batch()
        with self.random.choice([torch.no_grad, torch.inference_mode])():
            outputs = self.module.train()(self.module.prepare(features))
        self.check(outputs, self.model.look_up(bags, False))

    def step(self):
        self.optimizer.step()
        self.model.step()
        self.has_gradients = False

    def zero(self):
        """A module's zero_grad reaches only a table that has gradients."""
        (self.module if self.has_gradients and self.random.random() < 0.5 else self.optimizer).zero_grad()
        self.model.zero()
        self.has_gradients = False

    def enqueue(self):
        if len(self.enqueued) + len(self.dequeued) < 2:
            (bags, features), training = self.batch(), self.random.random() < 0.7
            self.module.enqueue(features, training=training)
            self.enqueued.append((self.model.look_up(bags, training), training))
            self.model.open.append(self.enqueued[-1][0])

    def dequeue(self):
        if self.enqueued:
            lookup, training = self.enqueued.popleft()
            self.check(self.module.dequeue(), lookup)
            if training:
                self.dequeued.append(lookup)
            else:
                self.model.open.remove(lookup)

    def apply(self):
        if self.dequeued and not self.has_gradients:
            lookup = self.dequeued.popleft()
            self.module.apply_gradients(self.gradients(lookup))
            self.model.open.remove(lookup)
            self.model.step()

    # Rows

    def write(self):
        keys = self.random.sample(self.pool, self.random.randrange(5))
        values = np.array([self.random.uniform(0.5, 2) for _ in range(len(keys) * DIM)]).reshape(-1, DIM)
        field = self.random.choice(["weight", "accumulators"])
        try:
            self.model.write(keys, values, field)
        except NoRoom:
            with pytest.raises(ValueError, match="has no row for"):
                self.table.write_rows(self.own(keys), self.own(values), field)
        else:
            self.table.write_rows(self.own(keys), self.own(values), field)
        self.compare("weight", "accumulators")

    def reset(self):
        keys = self.random.choices(self.pool, k=self.random.randrange(6))
        self.table.reset_rows(self.own(keys))
        self.model.reset(keys)

    # Saving

    def reload(self):
        self.step()
        way = self.random.choice(["copy", "model first", "optimizer first", "checkpoint"])
        capacity = self.table.weight.shape[0] if way == "copy" else self.capacity()
        module = copy.deepcopy(self.module) if way == "copy" else self.new(capacity)
        try:
            model, lost = self.model.loaded(capacity)
        except NoRoom:
            with pytest.raises((ValueError, RuntimeError), match="they fit in a vocabulary_size of"):
                self.load(module, way)
            assert not len(module.tables["items"].keys())
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.load(module, way)
        told = [str(one.message) for one in caught if "evicts the oldest" in str(one.message)]
        assert len(told) == bool(lost) and all(f"no room for {lost} of" in text for text in told)
        self.use(module, model)
        self.compare("weight", "accumulators")

    def load(self, module, way):
        pairs = [(self.module, module), (self.optimizer, te.EmbeddingOptimizer(module))]
        if way == "checkpoint":
            te.save(self.module, self.folder)
            te.load(module, self.folder)
        for old, new in {"model first": pairs, "optimizer first": pairs[::-1]}.get(way, []):
            new.load_state_dict(old.state_dict())
