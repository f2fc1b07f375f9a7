"""What was meant for the tables but given to a torch optimizer is warned about, once. Right use is silent."""

import copy
import io

import pytest
import torch
from torch.optim import lr_scheduler

import torch_tpu_embed as te
from tests.support.devices import sync
from tests.tools.twins import IDS, Model, recorded_warnings, same_weights, stock_and_converted


def converted(device="cpu", rule=None):
    return te.convert(Model(), rule or te.SGD(0.1)).to(device)


def train(model, optimizer, steps=3, after_step=lambda: None):
    """Returns the warnings."""
    with recorded_warnings() as texts:
        for _ in range(steps):
            optimizer.zero_grad()
            model(IDS).backward()
            optimizer.step()
            after_step()
            sync(model.head.weight.device)
    return texts


@pytest.mark.parametrize("holds_tables", [True, False])
def test_a_loop_that_still_steps_the_dense_optimizer(device, holds_tables):
    model = converted(device)
    dense = torch.optim.SGD((model if holds_tables else model.head).parameters(), 0.01)
    _unused = te.EmbeddingOptimizer(model, dense=dense)
    (text,) = train(model, dense, 10)
    assert "table 'm' does not train" in text and "of the EmbeddingOptimizer" in text


def test_a_loop_that_forgets_the_tables_own_optimizer():
    model = converted()
    _unused = te.EmbeddingOptimizer(model, dense=False)
    (text,) = train(model, torch.optim.SGD(model.parameters(), 0.01), 10)
    assert "table 'm' does not train" in text


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"maximize": True},
    "AdamW": {"fused": True},
    "Adagrad": {"foreach": True, "weight_decay": 0.1},
    "RMSprop": {},
    "Adafactor": {},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_another_optimizer_skips_the_tables(name):
    stock, model = (one for one, _ in stock_and_converted("cpu"))
    make = getattr(torch.optim, name)
    dense, stock_dense = (make(one.parameters(), 0.01, **OPTIMIZERS[name]) for one in (model, stock.head))
    assert train(model, dense, 10, te.EmbeddingOptimizer(model, dense=False).step) == []
    rows = torch.optim.SGD(stock.m.parameters(), 0.1)
    train(stock, stock_dense, 10, lambda: (rows.step(), rows.zero_grad()))
    same_weights(model, stock, "cpu")
    assert not any(entry.numel() > 1 for entry in dense.state.get(model.m.weight, {}).values())
    with recorded_warnings() as texts:
        torch.save(dense.state_dict(), file := io.BytesIO())
    assert texts == [] and torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Shrinking(torch.optim.Optimizer):
    """It wraps an optimizer, as Lookahead does."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

    def step(self):
        self.param_groups[0]["params"][0].grad.add_(0.1)
        self.inner.step()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.mul_(0.5)


def test_a_wrapper_reaches_the_table(device):
    pairs = stock_and_converted(device)
    assert [train(model, Shrinking(optimizer)) for model, optimizer in pairs] == [[], []]
    same_weights(pairs[1][0], pairs[0][0], device)


@pytest.mark.parametrize(
    ("change", "way"),
    [
        (lambda optimizer: optimizer.param_groups.pop(0), "requires_grad_(False)"),
        (lambda optimizer: optimizer.param_groups[0].update(params=[]), "requires_grad_(False)"),
        (lambda optimizer: optimizer.param_groups.append({"params": []}), "add_param_group()"),
        (lambda optimizer: optimizer.state.clear(), "load_state_dict()"),
        (lambda optimizer: optimizer.state.pop(optimizer.param_groups[0]["params"][0]), "load_state_dict()"),
    ],
)
def test_a_change_to_the_groups_or_the_state_that_is_lost(change, way):
    model = converted(rule=te.Adagrad(0.1))
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.Adam(model.parameters()))
    (text,) = train(model, optimizer, after_step=lambda: change(optimizer))
    assert way in text


SCHEDULES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 0).step,
    "plateau": lambda optimizer: lambda one=lr_scheduler.ReduceLROnPlateau(optimizer, patience=0): one.step(1.0),  # noqa: B008
    "loop": lambda optimizer: lambda: [group.update(lr=group["lr"] / 2) for group in optimizer.param_groups],
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_on_the_dense_optimizer_alone(device, schedule):
    for is_moved in (False, True):
        model = converted(device)
        optimizer = te.EmbeddingOptimizer(model, dense=(dense := torch.optim.SGD(model.parameters(), 0.1)))
        texts = train(model, optimizer, 4, SCHEDULES[schedule](optimizer if is_moved else dense))
        assert ["Move the scheduler" in text for text in texts] == ([] if is_moved else [True])


def test_a_table_whose_rate_is_a_function_needs_no_scheduler():
    model = converted(rule=te.SGD(lambda: 0.1))
    optimizer = te.EmbeddingOptimizer(model, dense=(dense := torch.optim.SGD(model.parameters(), 0.1)))
    assert train(model, optimizer, 3, lr_scheduler.StepLR(dense, 1).step) == []


@pytest.mark.parametrize(
    ("options", "ignored"), [({"lr": 1.0}, "lr=1.0"), ({"lr": 0.1}, None), ({"lr": 0.1, "weight_decay": 1}, "decay=1")]
)
def test_a_dense_group_of_the_tables_own(device, options, ignored):
    model = converted(device)
    dense = torch.optim.SGD([{"params": model.m.parameters(), **options}, {"params": model.head.parameters()}], 0.01)
    optimizer = te.EmbeddingOptimizer(model, dense=dense)
    texts = train(model, optimizer, 3, lr_scheduler.StepLR(optimizer, 1).step)
    assert [ignored in text for text in texts] == ([True] if ignored else [])


@pytest.mark.parametrize("option", ["weight_decay", "momentum"])
def test_an_option_in_a_tables_group(device, option):
    model = converted(device)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.01))
    for group in optimizer.param_groups:
        group[option] = 0
    assert train(model, optimizer, 1) == []
    optimizer.param_groups[0][option] = 1
    (text,) = train(model, optimizer, 2)
    assert f"{option}=1" in text and "its rule" in text


def test_the_state_of_a_running_job(device):
    stock = Model()
    train(stock, running := torch.optim.Adagrad(stock.parameters()))
    model = te.convert(copy.deepcopy(stock), te.Adagrad(0.01)).to(device)
    optimizer = te.EmbeddingOptimizer(model, dense=(dense := torch.optim.Adagrad(model.parameters())))
    assert train(model, optimizer, 1) == []
    dense.load_state_dict(running.state_dict())
    (text,) = train(model, optimizer, 2)
    assert "['sum'] of table 'm'" in text and "load_state_dict" in text


@pytest.mark.xla
@pytest.mark.parametrize("made_before", ["both", "dense", "neither"])
def test_optimizers_that_were_made_before_a_move(made_before):
    model = converted("xla" if made_before == "neither" else "cpu")
    dense = torch.optim.SGD(model.parameters(), 0.01)
    if made_before == "both":
        optimizer = te.EmbeddingOptimizer(model, dense=dense)
        assert train(model, optimizer, 1) == []
        optimizer.zero_grad()
        model.to("xla")
    else:
        optimizer = te.EmbeddingOptimizer(model.to("xla"), dense=dense)
    texts = train(model, optimizer, 2)
    assert ["'head.weight'" in text and "after .to(" in text for text in texts] == [True] * (made_before != "neither")
