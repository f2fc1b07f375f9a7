"""A stock model and its converted twin, on which the same tool is run."""

import contextlib
import copy
import warnings

import torch
from torch import nn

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


def close(actual, expected, **tolerances):
    tolerances = {"rtol": 1e-4, "atol": 1e-5} | tolerances
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


def same_weights(model, stock, device):
    sync(device)
    close(model.state_dict(), stock.state_dict())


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
