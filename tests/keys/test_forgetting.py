"""A gradient that is on its way to a key goes with the key."""

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support.devices import sync

KEYS = torch.tensor([[5, 6], [6, 7]])


def check_a_forgotten_key_takes_its_gradient_along(placement, rule, moment, sync):
    """The result must be that of a twin whose loss never had key 6."""

    def make():
        torch.manual_seed(0)
        tables = [te.TableConfig(16, 2, nn.init.ones_, name=name, keys=te.Vocabulary()) for name in "ab"]
        module = te.TPUEmbedding([te.FeatureConfig(table, 2) for table in tables], rule, **placement)
        return module, te.EmbeddingOptimizer(module)

    def forget(when):
        if when == moment:
            module.tables["b"].reset_rows([6])

    (module, optimizer), (twin, twin_optimizer) = make(), make()
    outputs = module([KEYS, KEYS])
    forget("before backward")
    sum(output.sum() for output in outputs).backward()
    forget("before step")
    first, second = twin([KEYS, KEYS])
    (first.sum() + (second * (KEYS != 6)[..., None].to(second.device)).sum()).backward()
    norms = [te.clip_grad_norm_(one, 1.0) for one in (module, twin)]
    optimizer.step()
    twin_optimizer.step()
    sync()
    twin.tables["b"].reset_rows([6])
    assert module.tables["b"].keys().tolist() == [5, 7]
    torch.testing.assert_close(*(norm.cpu() for norm in norms))
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    torch.testing.assert_close(module.slots("b"), twin.slots("b"))


@pytest.mark.parametrize("moment", ["before backward", "before step"])
@pytest.mark.parametrize("rule", [te.Adagrad(0.1), te.Adam(0.1, lazy_adam=False)], ids=["by row", "every row"])
def test_a_forgotten_key_takes_its_gradient_along(rule, moment, device):
    check_a_forgotten_key_takes_its_gradient_along({"device": device}, rule, moment, lambda: sync(device))


def test_the_gradient_of_the_whole_weight_goes_too():
    table = te.Embedding(2, 1, optimizer=te.SGD(1.0), keys=te.Vocabulary())
    optimizer = te.EmbeddingOptimizer(table)
    table.write_rows([5, 6], [[10.0], [20.0]])
    table.weight.sum().backward()
    table.reset_rows([6])
    optimizer.step()
    assert table.weight.flatten().tolist() == [9, 0]


def test_a_queued_batch_does_not_step_a_forgotten_key():
    config = te.TableConfig(2, 1, nn.init.ones_, name="t", keys=te.Vocabulary())
    module = te.TPUEmbedding(te.FeatureConfig(config), te.SGD(0.25))
    module.enqueue(torch.tensor([5, 6]))
    activations = module.dequeue()
    module.tables["t"].reset_rows([6])
    module.apply_gradients(torch.ones_like(activations))
    assert module.tables["t"].weight.flatten().tolist() == [0.75, 0]


@pytest.mark.parametrize("how", ["reset before backward", "reset before step", "evicted before step"])
def test_a_table_with_no_rule_drops_the_gradient_too(how, device):
    table = te.Embedding(2, 1, keys=te.Vocabulary(), device=device)
    table.write_rows([5, 6], [[10.0], [20.0]])
    loss = table(torch.tensor([5, 6])).sum()
    if how == "reset before backward":
        table.reset_rows([5])
    loss.backward()
    if how == "reset before step":
        table.reset_rows([5])
    if how == "evicted before step":
        table.write_rows([7], [[0.0]])
    torch.optim.SGD(table.parameters(), 1.0).step()
    assert table.weight.cpu().flatten().tolist() == [0, 19]
