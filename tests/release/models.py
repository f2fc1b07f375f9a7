"""The small models that the release stored, and their inputs.

The stored pickles name `Pair`, `Scaled`, `Model`, `Keyed`, `Sparse`, `rate`, `fill` and `rmsprop`, so those must
stay here.
"""

from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_tpu_embed as te

ROWS, DIM = 7, 3
IDS = torch.tensor([[0, 2], [6, 2], [1, 5]])
KEYS = torch.tensor([[2**40, -1], [7, 2**40], [-(2**63), 7], [0, 0]])
BAGS = te.Ragged.from_lists([[1, 2, 2], [], [0, 6]])
WEIGHTS = te.Ragged(torch.tensor([0.5, 2.0, 1.0, 3.0, 0.25]), BAGS.row_splits)

Pair = namedtuple("Pair", ["left", "right"])


def rate():
    return 0.07


def fill(tensor):
    tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) / 16)


def rmsprop(rows, slots, gradient, rate):
    squares = 0.9 * slots["squares"] + 0.1 * gradient**2
    return rows - rate * gradient / (squares.sqrt() + 0.01), {"squares": squares}


class Scaled(nn.Embedding):
    """A user's subclass, with a method and an attribute of its own."""

    def __init__(self, scale):
        super().__init__(ROWS, DIM)
        self.scale = scale

    def scaled(self, ids):
        return self.scale * self(ids)


class Model(nn.Module):
    """Looks `IDS` up in each of its embeddings, and gives each result to a dense head."""

    def __init__(self, **embeddings):
        super().__init__()
        self.embeddings = nn.ModuleDict(embeddings)
        self.head = nn.Linear(DIM, 2)

    def forward(self):
        outputs = []
        for embedding in self.embeddings.values():
            if hasattr(embedding, "tables"):
                outputs += embedding([IDS] * len(embedding.tables))
            else:
                outputs.append(getattr(embedding, "scaled", embedding)(IDS))
        return [self.head(output.float()) for output in outputs]


class Keyed(nn.Module):
    """Every kind of table with keys. Each call in training mode brings new keys, so that vocabularies evict."""

    def __init__(self):
        super().__init__()
        adam = te.Adam(0.05, bias_correction=True)
        self.many = listed(
            table("counted", adam, keys=te.Vocabulary(min_count=2)),
            table("hashed", te.RowwiseAdagrad(0.2), keys=te.Hashed(seed=3)),
            table("custom", te.CustomRule(rmsprop, {"squares": 0.5}, 0.05), rows=11, keys=te.Hashed()),
        )
        self.rows = te.Embedding(ROWS, DIM, padding_idx=-1, optimizer=te.Adagrad(0.2), keys=te.Vocabulary())
        self.bags = te.EmbeddingBag(ROWS, DIM, optimizer=te.SGD(0.1), keys=te.Hashed(seed=5))
        self.no_rule = te.Embedding(ROWS, DIM, keys=te.Vocabulary(evict=False))
        self.no_rule.write_rows([7, 0], torch.arange(2.0 * DIM).view(2, DIM))
        self.head = nn.Linear(DIM, 2)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self):
        self.calls += self.training
        keys = torch.cat([KEYS, torch.tensor([[100, 200]]) + self.calls])
        outputs = [*self.many([keys] * 3), self.rows(keys), self.bags(keys), self.no_rule(keys)]
        return [self.head(output.float()) for output in outputs]


def rules():
    """Every rule, with no argument at its default if another value is allowed."""
    shared = {"clip_weight_min": -0.9, "clip_weight_max": 0.8, "clipvalue": (-0.5, 0.75)}
    decay = {"weight_decay_factor": 0.1, "multiply_weight_decay_factor_by_learning_rate": True}
    return {
        "sgd": te.SGD(0.1, **shared, **decay),
        "adagrad": te.Adagrad(0.2, initial_accumulator_value=0.3, epsilon=0.01, clipvalue=0.4),
        "rowwise": te.RowwiseAdagrad(0.3, initial_accumulator_value=0.2, epsilon=0.02),
        "momentum": te.AdagradMomentum(0.05, momentum=0.5, use_nesterov=True, exponent=3, beta2=0.9, epsilon=0.03),
        "adam": te.Adam(0.02, beta_1=0.8, beta_2=0.9, epsilon=0.04, lazy_adam=False, sum_inside_sqrt=False),
        "ftrl": te.FTRL(
            0.4,
            learning_rate_power=-0.4,
            l1_regularization_strength=0.01,
            l2_regularization_strength=0.02,
            beta=0.1,
            initial_accumulator_value=0.4,
            multiply_linear_by_learning_rate=True,
            allow_zero_accumulator=True,
        ),
    }


def table(name, rule=None, rows=ROWS, initializer=None, **options):
    return te.TableConfig(rows, DIM, initializer, rule, name=name, **options)


def listed(*tables, **placement):
    return te.TPUEmbedding([te.FeatureConfig(one) for one in tables], **placement)


def every_rule():
    return Model(all=listed(*(table(name, rule) for name, rule in rules().items())))


def callable_rate():
    many = listed(table("called", te.Adagrad(rate)), table("fixed", te.Adagrad(0.3)))
    return Model(many=many, one=te.Embedding(ROWS, DIM, optimizer=te.SGD(rate)))


def kinds_of_table():
    rule = te.Adagrad(0.2)
    embedding = listed(
        table("first", rule),
        table("stacked.with/odd name", rule, rows=9),
        table(None, rule, dtype=torch.bfloat16),
        table("rounded", rule, quantization_config=te.QuantizationConfig(9, -1.0, 1.0)),
        table("frozen", rule, trainable=False),
        table("frozen_later", rule),
        table("thawed", rule, trainable=False),
        table("no_rule"),
        table("frozen_with_no_rule", trainable=False),
    )
    embedding.tables["frozen_later"].requires_grad_(False)
    embedding.tables["thawed"].requires_grad_(True)
    return Model(all=embedding)


def drop_ins():
    rule = te.Adagrad(0.2)
    return Model(
        rows=te.Embedding(ROWS, DIM, padding_idx=2, optimizer=rule),
        bags=te.EmbeddingBag(ROWS, DIM, padding_idx=-1, optimizer=te.Adam(0.05)),
        largest=te.EmbeddingBag(ROWS, DIM, mode="max", optimizer=rule),
        plain_rows=te.Embedding(ROWS, DIM, padding_idx=0),
        plain_bags=te.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True),
        pretrained=te.Embedding.from_pretrained(torch.randn(ROWS, DIM), optimizer=rule),
        narrow=te.Embedding(ROWS, DIM, dtype=torch.bfloat16, optimizer=rule),
    ).eval()


def tied_drop_ins():
    model = Model(
        rows=te.Embedding(ROWS, DIM, optimizer=te.Adagrad(0.2)),
        bags=te.EmbeddingBag(ROWS, DIM, optimizer=te.Adagrad(0.2)),
        plain_rows=te.Embedding(ROWS, DIM),
        plain_bags=te.EmbeddingBag(ROWS, DIM),
    )
    model.embeddings.bags.weight = model.embeddings.rows.weight
    model.embeddings.plain_bags.weight = model.embeddings.plain_rows.weight
    return model


def converted(rule):
    model = Model(
        rows=nn.Embedding(ROWS, DIM, padding_idx=1),
        tied=nn.EmbeddingBag(ROWS, DIM, mode="sum"),
        frozen=nn.Embedding(ROWS, DIM).requires_grad_(False),
        subclass=Scaled(1.5),
        skipped=nn.Embedding(ROWS, DIM),
    )
    model.embeddings.tied.weight = model.embeddings.rows.weight
    return te.convert(model, rule, skip=["embeddings.skipped"])


def mixed():
    """A converted model, beside a `TPUEmbedding` and tables with keys."""
    return nn.ModuleDict({"converted": converted(te.Adagrad(0.2)), "kinds": kinds_of_table(), "keyed": Keyed()})


def each_part(model):
    return [part() for part in model.values()]


def moved():
    """Its tables are no longer of the dtype that their configs give."""
    many = listed(table("a", te.Adagrad(0.2)), table("no_rule")).bfloat16()
    return Model(many=many, one=te.Embedding(ROWS, DIM).double())


def on_meta():
    embedding = listed(
        table("constant", te.Adagrad(0.2), initializer=partial(nn.init.constant_, val=0.25)),
        table("array", te.Adam(0.1), initializer=np.linspace(-1, 1, ROWS * DIM).reshape(ROWS, DIM)),
        table("function", te.SGD(0.1), initializer=fill),
        table("no_rule", initializer=fill),
        device="meta",
    )
    return nn.ModuleDict({"many": embedding, "one": te.Embedding(ROWS, DIM, 2, device="meta", optimizer=te.SGD(0.1))})


def on_xla():
    rule = te.Adagrad(0.2)
    many = listed(table("a", rule), table("b", rule, rows=9), table("no_rule"))
    return Model(many=many, one=te.Embedding(ROWS, DIM, padding_idx=2, optimizer=te.RowwiseAdagrad(0.1))).to("xla")


def two_tables(**placement):
    rule = te.Adagrad(0.2)
    return listed(table("b", rule, rows=9), table("a", rule), **placement)


def nested_configs():
    """Every option of a feature, in every kind of container."""
    mean, root = table("mean", rows=9), table("root", te.Adam(0.05), combiner="sqrtn")
    return {
        "pair": Pair(te.FeatureConfig(mean, name="named"), te.FeatureConfig(root, padding_id=-1)),
        "tuple": (te.FeatureConfig(table("sum", combiner="sum"), invalid_ids="drop"), [te.FeatureConfig(mean, 2)]),
        "ordered": OrderedDict(z=te.FeatureConfig(mean, output_shape=(1, 3)), a=te.FeatureConfig(root)),
    }


def nested_input():
    padded, invalid = torch.tensor([[0, -1], [3, 4], [-1, -1]]), torch.tensor([[0, 99], [3, 4], [-5, 1]])
    features = {"pair": Pair(BAGS, padded), "tuple": (invalid, [BAGS]), "ordered": OrderedDict(z=BAGS, a=IDS)}
    weights = {"pair": Pair(WEIGHTS, None), "tuple": (None, [None]), "ordered": OrderedDict(z=None, a=None)}
    return features, weights


def nested():
    embedding = te.TPUEmbedding(nested_configs(), te.Adagrad(0.2))
    embedding.build(16, max_ids_per_sample=4)
    return embedding


def loss_of(outputs):
    return sum((output.float() - 0.25).square().sum() for output in tree_leaves(outputs)) / 8


class Sparse(nn.Module):
    """A table, a subclass that is tied to a head, and a bare Parameter."""

    def __init__(self):
        super().__init__()
        self.bags, self.tied, self.head = nn.EmbeddingBag(ROWS, DIM), Scaled(1.5), nn.Linear(DIM, ROWS)
        self.head.weight, self.bare = self.tied.weight, nn.Parameter(torch.randn(ROWS, DIM))

    def forward(self):
        ids = torch.tensor([1, 4, 1])
        return self.head(self.bags(ids[:, None]) * self.bare[ids] + self.tied(ids))


def sparse_and_adagrad():
    model = te.convert(Sparse(), sparse=True, parameters=["bare", "head.weight"])
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    loss_of(model()).backward()
    optimizer.step()
    return model, optimizer
