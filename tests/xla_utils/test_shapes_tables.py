"""This library's tables under `shape_checked`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_tpu_embed as te
from tests.support.devices import sync
from tests.xla_utils.test_shapes_traced import ROWS, check_steps_settle
from xla_utils import shape_checked


@pytest.mark.parametrize("rule", [None, te.SGD(0.1)], ids=["no rule", "SGD"])
def test_this_librarys_embedding_trains_as_stock_does(rule, device):
    stock = nn.Embedding(6, 3)
    table = te.Embedding.from_pretrained(stock.weight.detach().clone(), freeze=False, optimizer=rule).to(device)
    optimizers = [torch.optim.SGD(stock.parameters(), 0.1)]
    optimizers.append(te.EmbeddingOptimizer(table) if rule else torch.optim.SGD(table.parameters(), 0.1))

    def loss(table, ids):
        return table(ids[ids >= 0]).square().sum() + table(ids.abs())[ids < 0].sum()

    def step(mask):
        ids = torch.where(mask, torch.randint(6, (ROWS,)), -1)
        losses = [loss(stock, ids), shape_checked(loss)(table, ids.to(device))]
        for value, optimizer in zip(losses, optimizers):
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        sync(device)
        assert_close(losses[1].cpu(), losses[0])

    check_steps_settle(step, device)
    assert_close(table.weight.detach().cpu(), stock.weight.detach())


def test_this_librarys_bags_pool_a_selection(device):
    stock = nn.EmbeddingBag(6, 3, mode="sum")
    bags = te.EmbeddingBag.from_pretrained(stock.weight.detach(), False, mode="sum", optimizer=te.SGD()).to(device)
    ids, weights, mask = torch.randint(6, (ROWS, 2)), torch.randn(ROWS, 2), torch.arange(ROWS) % 3 == 1

    def pooled(bags, ids, weights, mask):
        return bags(ids[mask], per_sample_weights=weights[mask]) * weights[mask, :1]

    result = shape_checked(pooled)(bags, ids.to(device), weights.to(device), mask.to(device))
    assert_close(result, pooled(stock, ids, weights, mask))


@pytest.mark.parametrize("rule", [te.SGD(0.1, weight_decay_factor=0.5), te.Adam(0.1)], ids=["decay", "momentum"])
@pytest.mark.parametrize("kind", [te.Embedding, te.EmbeddingBag])
def test_an_empty_selection_steps_no_row(kind, rule, device):
    table = kind(6, 3, optimizer=rule).to(device)
    optimizer, ids = te.EmbeddingOptimizer(table), torch.tensor([[0, 1], [2, 3], [4, 5]]).to(device)
    loss = shape_checked(lambda mask: table(ids[mask]).sum())

    def rows_stepped(*mask):
        before = table.weight.detach().cpu().clone()
        loss(torch.tensor(mask).to(device)).backward()
        optimizer.step()
        sync(device)
        return (table.weight.detach().cpu() != before).any(1).nonzero().flatten().tolist()

    assert rows_stepped(True, True, True) == [0, 1, 2, 3, 4, 5]
    assert rows_stepped(False, False, False) == []
    assert rows_stepped(False, True, False) == [2, 3]
