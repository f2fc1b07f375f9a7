"""A sparse table under the user's own torch optimizer gives stock's numbers, and stock's state."""

import copy
import io
import tracemalloc

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch import nn, optim

import torch_tpu_embed as te
from tests.support.devices import Counters, sync
from tests.tools.twins import LargestResult, close, recorded_warnings, same_weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Sparse invariant checks")

BY_ROW = {
    "SGD": lambda ps: optim.SGD(ps, 0.1),
    "SGD maximize": lambda ps: optim.SGD(ps, torch.tensor(0.1), maximize=True),
    "Adagrad": lambda ps: optim.Adagrad(ps, 0.1),
    "Adagrad options": lambda ps: optim.Adagrad(ps, 0.1, 0.5, initial_accumulator_value=0.3, eps=0.01, maximize=True),
    "SparseAdam": lambda ps: optim.SparseAdam(ps, 0.1),
    "SparseAdam options": lambda ps: optim.SparseAdam(ps, 0.1, (0.5, 0.75), 0.01, maximize=True),
}
WHOLE = {
    "momentum": lambda ps: optim.SGD(ps, 0.1, 0.9, weight_decay=0.1, nesterov=True),
    "Adagrad decay": lambda ps: optim.Adagrad(ps, 0.1, weight_decay=0.1, foreach=True),
    "Adam": lambda ps: optim.Adam(ps, 0.1, eps=1e-3),
    "AdamW fused": lambda ps: optim.AdamW(ps, 0.1, eps=1e-3, fused=ps[0].is_cpu),
    "RMSprop": lambda ps: optim.RMSprop(ps, 0.1, eps=1e-3, centered=True, foreach=True),
    "Adafactor": lambda ps: optim.Adafactor(ps, 0.1),
    "LBFGS": lambda ps: optim.LBFGS(ps, 0.1, max_iter=2),
}
KINDS = BY_ROW | WHOLE
BASIC = ["SGD", "Adagrad", "SparseAdam"]


class Model(nn.Module):
    def __init__(self, sparse, rows=12):
        super().__init__()
        self.rows = nn.Embedding(rows, 3, padding_idx=0, sparse=sparse)
        self.bags = nn.EmbeddingBag(rows, 3, mode="sum", sparse=sparse)

    def forward(self, ids):
        return (self.rows(ids[:, 0]) * self.bags(ids)).sin().sum()


def batch(step):
    return (torch.arange(6) ** 2 * (step + 1) + step).remainder(12).view(3, 2)


def twins(kind, device="cpu"):
    """Stock's gradients are sparse only for the optimizers that can take that."""
    torch.manual_seed(0)
    stock = Model(sparse=kind in BY_ROW)
    model = te.convert(copy.deepcopy(stock), sparse=kind not in BY_ROW).to(device)
    return [(one, KINDS[kind](list(one.parameters()))) for one in (stock, model)]


def train(model, optimizer, steps):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            (loss := model(batch(step))).backward()
            return loss

        if step % 2 or isinstance(optimizer, optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        sync(model.rows.weight.device)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def on_devices(kinds, sampled):
    for kind in kinds:
        yield "cpu", kind
        yield pytest.param("xla", kind, marks=[pytest.mark.xla] + [pytest.mark.exhaustive] * (kind not in sampled))


@pytest.mark.parametrize(("where", "kind"), list(on_devices(KINDS, [*BASIC, "Adam"])))
def test_an_optimizer_and_its_scheduler_reach_stocks_weights(where, kind, dense_ops):
    pairs = twins(kind, where)
    for model, optimizer in pairs:
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(4):
            train(model, optimizer, [step])
            scheduler.step()
        assert model.rows.weight.grad is not None
    assert dense_ops == [] or kind in WHOLE
    same_weights(pairs[1][0], pairs[0][0], where)


@pytest.mark.parametrize(
    ("where", "kind"), list(on_devices(["Adagrad options", "SparseAdam options", "Adam"], ["SparseAdam options"]))
)
def test_state_resumes_in_both_directions(where, kind):
    expected = twins(kind)[0]
    train(*expected, range(6))
    stock, ours = twins(kind, where)
    train(*stock, range(2))
    for (source, target), steps in {(stock, ours): range(2, 4), (ours, stock): range(4, 6)}.items():
        for saved, loaded in zip(source, target):
            loaded.load_state_dict(stored(saved.state_dict()))
        train(*target, steps)
    same_weights(stock[0], expected[0], where)
    close(stock[1].state_dict()["state"], expected[1].state_dict()["state"])


@pytest.mark.parametrize("kind", ["Adagrad", "SparseAdam"])
@pytest.mark.parametrize("optimizer_comes", ["before the load", "after the load", "trained"])
def test_a_checkpoint_gives_the_state_back(kind, optimizer_comes, tmp_path):
    stock, saved = twins(kind)
    train(*stock, range(4))
    train(*saved, range(2))
    te.save(saved[0], tmp_path)
    model, optimizer = twins(kind)[1]
    train(model, optimizer, range(5) if optimizer_comes == "trained" else [])
    te.load(model, tmp_path)
    if optimizer_comes == "after the load":
        optimizer = KINDS[kind](model.parameters())
    train(model, optimizer, range(2, 4))
    same_weights(model, stock[0], "cpu")
    close(optimizer.state_dict()["state"], stock[1].state_dict()["state"])


@pytest.mark.parametrize(("where", "kind"), list(on_devices(["Adagrad", "SparseAdam"], ["Adagrad"])))
def test_a_checkpoint_has_the_state_that_the_optimizer_has_before_its_next_step(where, kind, tmp_path):
    stock, (model, optimizer) = twins(kind, where)

    def assert_saves(expected):
        te.save(model, tmp_path)
        other, its_optimizer = twins(kind)[1]
        train(other, its_optimizer, range(3))
        te.load(other.to(where).cpu(), tmp_path)
        for number, state in its_optimizer.state_dict()["state"].items():
            close(state, expected.get(number) or {key: 0 * value for key, value in state.items()})

    assert_saves({})
    train(*stock, range(2))
    optimizer.load_state_dict(stored(stock[1].state_dict()))
    assert_saves(stock[1].state_dict()["state"])
    te.load(fresh := twins(kind, where)[1][0], tmp_path)
    close(stored(KINDS[kind](fresh.parameters()).state_dict())["state"], stock[1].state_dict()["state"])
    train(model, optimizer, [2])
    optimizer = KINDS[kind](model.parameters())
    assert_saves({})


def test_the_sparse_momentum_of_a_stock_run_resumes():
    stock = Model(sparse=True)
    train(stock, running := optim.SGD(stock.parameters(), 0.1, 0.9), range(2))
    model = te.convert(copy.deepcopy(stock))
    (optimizer := optim.SGD(model.parameters(), 0.1, 0.9)).load_state_dict(copy.deepcopy(running.state_dict()))
    for pair in [(stock, running), (model, optimizer)]:
        train(*pair, range(2, 4))
    same_weights(model, stock, "cpu")


def test_shared_state_stays_shared():
    model, optimizer = twins("Adagrad")[1]
    optimizer.share_memory()
    shared = optimizer.state[model.bags.weight]["sum"]
    train(model, optimizer, [0])
    assert shared.is_shared() and shared.any() and torch.equal(optimizer.state[model.bags.weight]["sum"], shared)


def test_sparse_adam_takes_a_mask_of_rows_and_refuses_a_dense_gradient(device):
    pairs = twins("SparseAdam", device)
    for model, optimizer in pairs:
        mask = (torch.arange(12.0)[:, None] % 3).to(model.bags.weight.device)
        model.bags.weight.register_hook(mask.mul)
        train(model, optimizer, range(3))
    model.rows.weight.sum().backward()
    with pytest.raises(RuntimeError, match=r"sum\(\) has given table 'rows' a gradient of all rows"):
        optimizer.step()
    same_weights(model, pairs[0][0], device)


def test_a_step_that_raises_leaves_the_tables_and_their_gradients():
    model = te.convert(nn.Sequential(nn.Embedding(3, 1), nn.Linear(1, 1)), sparse=True)
    optimizer, before = optim.SparseAdam(model.parameters()), copy.deepcopy(model.state_dict())
    for _ in range(2):
        model(torch.tensor(1)).backward()
        with pytest.raises(RuntimeError, match="does not support dense gradients"):
            optimizer.step()
    close(model[0].weight.grad[1], 2 * model[1].weight[0].detach())
    optimizer.zero_grad()
    optimizer.step()
    close(model.state_dict(), before)


@pytest.mark.xla
@pytest.mark.parametrize("kind", ["Adagrad", "Adam"])
def test_the_first_step_can_be_one_graph(kind):
    import torch_xla

    stock, (model, optimizer) = twins(kind, "xla")

    def step(ids):
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()

    for number in range(3):
        torch_xla.compile(step, full_graph=True)(batch(number))
    train(*stock, range(3))
    same_weights(model, stock[0], "xla")


def _set(option, value):
    def act(model, optimizers):
        group = optimizers[0].param_groups[0]
        if option in group:
            group[option] = value

    return act


def _step(model, optimizers):
    optimizers[0].step()


def _reload(model, optimizers):
    optimizers[0].load_state_dict(stored(optimizers[0].state_dict()))


def _copy_state(model, optimizers):
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[0]).state_dict())


def _edit_state(model, optimizers):
    for entry in optimizers[0].state.get(model.rows.weight, {}).values():
        if isinstance(entry, torch.Tensor) and entry.ndim:
            entry[1:3].mul_(0.5)


ACTIONS = {
    "backward": lambda model, _: model(batch(1)).backward(),
    "other backward": lambda model, _: model(batch(2)).backward(),
    "step": _step,
    "zero": lambda _, optimizers: optimizers[0].zero_grad(),
    "swap": lambda _, optimizers: optimizers.reverse(),
    "clear": lambda _, optimizers: isinstance(optimizers[0], optim.SparseAdam) and optimizers[0].state.clear(),
    "rate": _set("lr", 0.03),
    "eps": _set("eps", 0.1),
    "betas": _set("betas", (0.3, 0.6)),
    "reload": _reload,
    "copy state": _copy_state,
    "edit state": _edit_state,
    "freeze": lambda model, _: model.bags.requires_grad_(not model.bags.weight.requires_grad),
    "assign": lambda model, _: setattr(model.rows.weight, "data", model.rows.weight.data * 0.5),
}
KIND = st.sampled_from(["SGD", "Adagrad options", "SparseAdam options"])
PROGRAMS = st.lists(st.sampled_from(["backward", "step", "step", *ACTIONS]), min_size=4, max_size=16)


def follow(first, second, program, device):
    """Two optimizers take turns on the same tables, and each has a state of its own."""
    results = []
    for model, optimizer in twins(first, device):
        optimizers = [optimizer, KINDS[second](model.parameters())]
        for action in ["backward", *program, "backward", "step"]:
            ACTIONS[action](model, optimizers)
            sync(device)
        results.append([dict(model.state_dict()), [stored(one.state_dict())["state"] for one in optimizers]])
    close(results[1], results[0])


@hypothesis.settings(max_examples=150)
@hypothesis.given(KIND, KIND, PROGRAMS)
def test_any_program_gives_stocks_weights_and_state(first, second, program):
    follow(first, second, program, "cpu")


@pytest.mark.xla
@pytest.mark.exhaustive
@hypothesis.settings(max_examples=10, phases=[hypothesis.Phase.generate])
@hypothesis.given(KIND, KIND, PROGRAMS)
def test_any_program_on_xla(first, second, program):
    follow(first, second, program, "xla")


def test_each_group_has_its_own_options_and_hooks_see_the_step():
    results = []
    for model, _ in twins("Adam"):
        groups = [{"params": [model.rows.weight], "lr": 0.3}, {"params": [model.bags.weight], "weight_decay": 0.1}]
        optimizer, seen = optim.Adagrad(groups, 0.1), []
        optimizer.register_step_pre_hook(lambda *_, model=model: nn.utils.clip_grad_value_(model.parameters(), 0.1))
        optimizer.register_step_post_hook(lambda *_, seen=seen, model=model: seen.append(model.rows.weight.grad.sum()))
        train(model, optimizer, [0, 2])
        results.append([dict(model.state_dict()), seen])
    close(*results)


def test_an_embedding_optimizer_leaves_sparse_tables_to_dense(device):
    (stock, stock_optimizer), (model, _) = twins("Adagrad", device)
    rule = te.Adagrad(0.1, initial_accumulator_value=0, epsilon=1e-10)
    te.convert(model, rule, skip=["bags"])
    optimizer = te.EmbeddingOptimizer(model, dense=optim.Adagrad(model.parameters(), 0.1))
    train(stock, stock_optimizer, range(3))
    train(model, optimizer, range(3))
    same_weights(model, stock, device)


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.slow = inner, [p.detach().clone() for p in inner.param_groups[0]["params"]]

    def step(self, closure=None):
        self.inner.step(closure)
        for p, slow in zip(self.param_groups[0]["params"], self.slow):
            p.data.copy_(slow.lerp_(p.data, 0.5))


@pytest.mark.parametrize("kind", ["SparseAdam", "Adam"])
def test_a_wrapper_leaves_the_step_to_its_inner_optimizer(kind, device):
    pairs = twins(kind, device)
    for model, optimizer in pairs:
        train(model, Lookahead(optimizer), range(4))
    same_weights(pairs[1][0], pairs[0][0], device)


def test_a_compiled_step_gives_stocks_weights():
    pairs = twins("Adagrad")
    pairs[1][1].step = torch.compile(pairs[1][1].step, backend="eager")
    for pair in pairs:
        train(*pair, range(3))
    same_weights(pairs[1][0], pairs[0][0], "cpu")


@pytest.mark.parametrize("kind", BASIC)
def test_a_step_builds_nothing_table_sized(kind):
    rows = 1 << 20
    model = te.convert(Model(sparse=True, rows=rows))
    with LargestResult() as largest:
        optimizer = KINDS[kind](model.parameters())
    assert largest.elements < 100
    train(model, optimizer, [0])  # It makes the slots.
    tracemalloc.start()  # This sees NumPy's arrays.
    with LargestResult() as largest:
        train(model, optimizer, range(1, 4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < largest.elements < 100 and peak < rows


@pytest.mark.xla
@pytest.mark.parametrize("kind", ["SGD", "Adagrad options", "SparseAdam"])
def test_compiles_stop_and_nothing_falls_back(kind):
    table = te.convert(nn.EmbeddingBag(5000, 4, sparse=True)).to("xla")
    optimizer = KINDS[kind](table.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(8):
        if step == 2:
            counters = Counters()
        lengths = torch.randint(4, (8,)) if step else torch.full((8,), 4)
        optimizer.zero_grad()
        table(torch.randperm(5000)[: lengths.sum()], lengths.cumsum(0) - lengths).square().sum().backward()
        nn.utils.clip_grad_norm_(table.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        sync()
    assert (counters.compiles, counters.executions, counters.fallbacks) == (0, 6, [])


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("momentum", lambda weight: None, ["Because of SGD", "torch_tpu_embed.SGD"]),
        ("SGD", lambda weight: weight.grad.add_(weight.data), ["Because of add_()"]),
        ("SGD", lambda weight: (weight.sum() + weight.isnan().any()).backward(), ["Because of sum()"]),
    ],
)
def test_a_dense_step_of_a_large_table_warns_once(kind, change, words):
    table = te.Embedding.from_pretrained(torch.zeros(17 << 16, 16), freeze=False, sparse=True)
    optimizer = KINDS[kind](table.parameters())
    with recorded_warnings() as texts:
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.tensor([1])).sum().backward()
            change(table.weight)
            optimizer.step()
    assert [all(word in text for word in [*words, "68 MB"]) for text in texts] == [True]
