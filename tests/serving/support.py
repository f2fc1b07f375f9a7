"""A model with every kind of feature, and batches for it in the forms of training and of serving."""

import numpy as np
import torch
from torch import nn
from torch.export import Dim

import torch_tpu_embed as te
from tests.distributed.twins import table, values

ROWS, DIM = 23, 6
RAGGED = ("sum", "mean", "sqrtn", "weighted sum", "weighted mean", "weighted sqrtn", "rounded", "sequence", "dropping")
ALL = (*RAGGED, "one each", "matrix", "dense sequence")
FEW = ("weighted mean", "sequence", "one each")  # Exports are slow.


def features(**options):
    """The tables have dots in their names, which `torch.export` could take for paths."""
    tables = {name: table(f"t.{name}", ROWS, DIM, combiner=name, **options) for name in ("sum", "mean", "sqrtn")}
    rounded = table("rounded", ROWS, DIM, quantization_config=te.QuantizationConfig(9, 0.5, 2.0), **options)
    return {
        **{name: te.FeatureConfig(one) for name, one in tables.items()},
        **{f"weighted {name}": te.FeatureConfig(one, padding_id=-1) for name, one in tables.items()},
        "rounded": te.FeatureConfig(rounded, padding_id=-1),
        "sequence": te.FeatureConfig(tables["mean"], 3, padding_id=-1),
        "dropping": te.FeatureConfig(tables["sqrtn"], invalid_ids="drop"),
        "one each": te.FeatureConfig(tables["mean"], padding_id=-1),
        "matrix": te.FeatureConfig(tables["mean"], padding_id=-1),
        "dense sequence": te.FeatureConfig(tables["sum"], 3, padding_id=-1),
    }


class Model(nn.Module):
    def __init__(self, rule=None, table_options=None, names=ALL, **placement):
        super().__init__()
        configs = features(**table_options or {})
        self.embedding = te.TPUEmbedding({name: configs[name] for name in names}, rule, **placement)
        options = {"optimizer": rule, **placement, **(table_options or {})}
        self.items = te.Embedding(ROWS, DIM, padding_idx=2, _weight=values(ROWS, DIM, 1), **options)
        self.tags = te.EmbeddingBag(ROWS, DIM, padding_idx=2, _weight=values(ROWS, DIM, 2), **options)
        self.head = nn.Linear(DIM, 2, device=placement.get("device"))

    def forward(self, ids, weights, items, tags):
        outputs = {**self.embedding(ids, weights), "items": self.items(items), "tags": self.tags(*tags)}
        return {**outputs, "score": self.head(outputs["one each"] * outputs["items"] + outputs["tags"])}


KEYS = torch.tensor([0, -1, 2**63 - 1, -(2**63), 2**32, 7, 3 * 2**61, -(2**40)])


class Keyed(nn.Module):
    """Tables with keys, which have trained on the first five of `KEYS`. The key -1 is padding in some."""

    def __init__(self, device="cpu"):
        super().__init__()
        options = {"optimizer": te.SGD(0.1), "device": device}
        known = te.TableConfig(6, DIM, keys=te.Vocabulary(), name="known")
        hashed = te.TableConfig(ROWS, DIM, keys=te.Hashed(2**64 - 3), name="hashed")
        self.embedding = te.TPUEmbedding([te.FeatureConfig(known), te.FeatureConfig(hashed, padding_id=-1)], **options)
        self.users = te.Embedding(6, DIM, padding_idx=-1, keys=te.Vocabulary(), **options)
        optimizer = te.EmbeddingOptimizer(self)
        sum(one.sum() for one in self(te.Ragged(KEYS[:5], [0, 5]), KEYS[:5])).backward()
        optimizer.step()
        self.eval()

    def forward(self, bags, keys):
        return [*self.embedding([bags, bags]), self.users(keys)]


def keyed_batch(size, longest):
    """The arguments of a served `Keyed`, and those of the model itself."""
    random = np.random.default_rng([size, longest])
    lengths = random.integers(0, longest + 1, size)
    values, keys = (KEYS[random.integers(len(KEYS), size=count)] for count in (lengths.sum(), size))
    bags = te.Ragged.from_lengths(values, torch.from_numpy(lengths))
    return ((values, bags.row_splits[:-1].clone()), keys), (bags, keys)


def batch(size, longest=4, seed=0, names=ALL):
    """The arguments of a served `Model`. Bags have up to `longest` ids, and a matrix has that many."""
    random = np.random.default_rng([size, longest, seed])

    def draw(name, *shape):
        low, high = (-5, ROWS + 5) if name == "dropping" else (0, ROWS)
        ids = random.integers(low, high, shape)
        if name not in ("sum", "mean", "sqrtn", "dropping", "items", "tags"):
            ids[random.random(shape) < 0.3] = -1
        return torch.from_numpy(ids)

    def pair(name):
        lengths = random.integers(0, longest + 1, size)
        return draw(name, lengths.sum()), torch.from_numpy(lengths.cumsum() - lengths)

    ids = {name: pair(name) for name in RAGGED}
    ids |= {"one each": draw("one each", size)} | {n: draw(n, size, longest) for n in ("matrix", "dense sequence")}
    weights = dict.fromkeys(ids)
    for name in (name for name in RAGGED if name.startswith("weighted")):
        weights[name] = torch.from_numpy(random.choice(np.float32([0, 0.5, 2, -0.5]), len(ids[name][0])))
    ids, weights = ({name: one[name] for name in names} for one in (ids, weights))
    return ids, weights, draw("items", size), pair("tags")


def for_training(ids, weights, *rest):
    """A batch with a `Ragged` in place of each pair."""

    def ragged(values, offsets):
        return te.Ragged(values, torch.cat([offsets, torch.tensor([len(values)])]))

    return (
        {name: ragged(*one) if name in RAGGED else one for name, one in ids.items()},
        {name: None if one is None else ragged(one, ids[name][1]) for name, one in weights.items()},
        *rest,
    )


def dynamic_shapes(value):
    """Lets every axis of every tensor vary."""
    if isinstance(value, dict):
        return {name: dynamic_shapes(one) for name, one in value.items()}
    if isinstance(value, tuple):
        return tuple(map(dynamic_shapes, value))
    return None if value is None else dict.fromkeys(range(value.ndim), Dim.DYNAMIC)


def export(module, arguments):
    return torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes(arguments))


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)
