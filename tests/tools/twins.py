"""A stock model and its converted twin, on which the same tool is run."""

import contextlib
import copy
import warnings

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tpu_embed as te
from tests.support.devices import sync

IDS = torch.tensor([1, 1, 3, 0])
RATE = 0.1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.m, self.head = nn.Embedding(6, 2, padding_idx=0), nn.Linear(2, 1)

    def forward(self, ids):
        return self.head(self.m(ids)).square().sum()


def stock_and_converted(device):
    """Two pairs of a model and its optimizer. The stock one is on the CPU."""
    torch.manual_seed(0)
    stock = Model()
    model = te.convert(copy.deepcopy(stock), te.SGD(RATE)).to(device)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), RATE))
    return (stock, torch.optim.SGD(stock.parameters(), RATE)), (model, optimizer)


class TwoTables(nn.Module):
    """`m` is the second table, so that in a stack its rows do not start at 0."""

    def __init__(self):
        super().__init__()
        self.first, self.m, self.head = nn.Embedding(5, 2), nn.Embedding(6, 2), nn.Linear(2, 1)

    def forward(self, ids):
        return self.head(self.m(ids) * self.first(ids)).square().sum()


class Stacked(nn.Module):
    """`TwoTables` in a `TPUEmbedding`."""

    def __init__(self, stock):
        super().__init__()
        weights = {name: stock.get_parameter(f"{name}.weight").detach() for name in ("first", "m")}
        features = {name: te.FeatureConfig(te.TableConfig(*one.shape, one, name=name)) for name, one in weights.items()}
        self.embedding, self.head = te.TPUEmbedding(features, te.SGD(RATE)), stock.head

    @property
    def m(self):
        return self.embedding.tables["m"]

    def forward(self, ids):
        rows = self.embedding({"first": ids, "m": ids})
        return self.head(rows["m"] * rows["first"]).square().sum()


def twins(kind, device):
    """As `stock_and_converted`, with two tables that are "sparse", have a "rule", or have one and are "stacked"."""
    torch.manual_seed(0)
    stock = TwoTables()
    if kind == "stacked":
        model = Stacked(copy.deepcopy(stock)).to(device)
    else:
        stock.m.padding_idx = 0
        model = te.convert(copy.deepcopy(stock), te.SGD(RATE) if kind == "rule" else None, sparse=True).to(device)
    dense = torch.optim.SGD(model.parameters(), RATE)
    optimizer = dense if kind == "sparse" else te.EmbeddingOptimizer(model, dense=dense)
    return (stock, torch.optim.SGD(stock.parameters(), RATE)), (model, optimizer)


def close(actual, expected, **tolerances):
    tolerances = {"rtol": 1e-4, "atol": 1e-5} | tolerances
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


def same_weights(model, stock, device):
    sync(device)
    close(list(model.state_dict().values()), list(stock.state_dict().values()))


@contextlib.contextmanager
def recorded_warnings():
    """Yields a list, which at the end holds the text of each `UserWarning`."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield texts
        finally:
            texts += [str(warning.message) for warning in caught if warning.category is UserWarning]


class LargestResult(TorchDispatchMode):
    """The most elements that an op has given in an ordinary tensor. It also sees the ops that a subclass runs."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result
