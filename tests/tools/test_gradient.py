"""A table's `.grad` gives the dense gradient's results, in any stack and at the cost of the batch."""

import copy
import gc
import math
import weakref

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, sync
from tests.support.small import flat
from tests.tools.twins import IDS, LargestResult, close, recorded_warnings, same_weights, stock_and_converted
from torch_tpu_embed._modules.table_module import table_ref

ONE = torch.tensor([1])


def lone(device="cpu", values=None, rule=small.SGD):
    values = small.values() if values is None else values
    table = te.Embedding.from_pretrained(values, freeze=False, optimizer=rule, device=device)
    return table, te.EmbeddingOptimizer(table), next(table.parameters())


def test_torchs_clipping_bounds_a_huge_step(device):
    table, optimizer, _ = lone(device, torch.zeros(6, 1))
    (1000 * table(ONE)).sum().backward()
    assert flat(nn.utils.clip_grad_norm_(table.parameters(), 1)) == [1000]
    optimizer.step()
    assert small.weights(table) == [0, -0.1, 0, 0, 0, 0]


def test_a_norm_a_guard_and_a_division(device):
    table, optimizer, weight = lone(device)
    table(ONE).square().sum().backward()
    assert flat(weight.grad.norm()) == [4] and torch.isfinite(weight.grad).all()
    weight.grad.div_(4)
    optimizer.step()
    assert small.weights(table) == [1, 1.9, 3, 4, 5, 6]
    (table(ONE) * math.inf).sum().backward()
    assert not torch.isfinite(weight.grad).all()


def test_zeros_count_only_while_some_row_has_no_gradient(device):
    table, _, weight = lone(device)
    table(torch.arange(5)).sum().backward()
    assert flat(weight.grad.min()) == [0] and not weight.grad.all()
    table(torch.tensor([5])).sum().backward()
    assert flat(weight.grad.min()) == [1] and weight.grad.all()


ACTIONS = {
    "clip": lambda ps: nn.utils.clip_grad_norm_(ps, 0.7),
    "clamp": lambda ps: nn.utils.clip_grad_value_(ps, 0.4),
    "scale": lambda ps: [p.grad.mul_(-3) for p in ps if p.grad is not None],
    "zero": lambda ps: [p.grad.zero_() for p in ps if p.grad is not None],
    "none": lambda ps: [setattr(p, "grad", None) for p in ps],
}
PROGRAMS = st.lists(st.tuples(st.sampled_from(["look", "look", "weight", *ACTIONS]), st.integers(0, 2)), max_size=8)


def follow(program, device, rule=small.SGD):
    """Runs a program on three stacked tables, and on dense Parameters."""
    torch.manual_seed(0)
    dense = [nn.Parameter(torch.randn(rows, 3)) for rows in (5, 2, 9)]
    configs = [te.TableConfig(*p.shape, p.detach(), combiner="sum", name=str(n)) for n, p in enumerate(dense)]
    embedding = te.TPUEmbedding([te.FeatureConfig(config) for config in configs], rule, device=device)
    optimizer, weights = te.EmbeddingOptimizer(embedding), list(embedding.parameters())
    for action, number in [("look", 0), *program]:
        if action == "look":
            ids = [torch.randint(len(p), (3, 2)) for p in dense]
            sum(one.sin().sum() for one in embedding(ids)).backward()
            sum(p[bags].sum(1).sin().sum() for p, bags in zip(dense, ids)).backward()
        elif action == "weight":
            for weight in (embedding.tables[str(number)].weight, dense[number]):
                weight.cos().sum().backward()
        else:
            for parameters in (weights, dense):
                ACTIONS[action](parameters[number : number + 2])
    assert [weight.grad is None for weight in weights] == [p.grad is None for p in dense]
    measures = (torch.norm, torch.mean, torch.max, lambda gradient: gradient.count_nonzero().float())
    ours, stock = ([f(p.grad) for p in one if p.grad is not None for f in measures] for one in (weights, dense))
    with recorded_warnings() as texts:
        optimizer.step()
    assert all("were discarded" in text for text in texts)
    torch.optim.SGD(dense, 0.1).step()
    sync(device)
    close(ours, stock)
    close(list(embedding.state_dict().values()), [p.detach() for p in dense])


@hypothesis.settings(max_examples=100)
@hypothesis.given(PROGRAMS)
def test_stacked_tables_each_have_their_own(program):
    follow(program, "cpu")


@pytest.mark.xla
def test_stacked_tables_on_xla():
    follow([("zero", 2), ("clip", 1), ("look", 0), ("weight", 1), ("scale", 0), ("clamp", 1)], "xla")


@pytest.mark.xla
@pytest.mark.exhaustive
@hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
@hypothesis.given(PROGRAMS)
def test_any_program_on_stacked_tables_on_xla(program):
    follow(program, "xla")


@pytest.mark.parametrize(
    ("rule", "dtype"), [(te.Adam(0.1, lazy_adam=False), torch.float32), (te.Adagrad(0.1), torch.bfloat16)]
)
def test_torchs_clipping_equals_ours_under_other_rules_and_dtypes(device, rule, dtype):
    weights = []
    for clip in (te.clip_grad_norm_, lambda table, norm: nn.utils.clip_grad_norm_(table.parameters(), norm)):
        table, optimizer, _ = lone(device, small.values().to(dtype), rule)
        table(IDS).square().sum().backward()
        close(clip(table, 0.5).float(), torch.tensor(132**0.5), rtol=0.01)
        optimizer.step()
        weights.append(table.state_dict()["weight"])
    close(*weights, rtol=0.01)


def test_max_grad_norm_clips_after_the_closure_and_survives_a_copy(device):
    (stock, stock_optimizer), (model, _) = stock_and_converted(device)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1), max_grad_norm=0.5)
    model, optimizer = copy.deepcopy((model, optimizer))
    optimizer.step(lambda: model(IDS).backward())
    stock(IDS).backward()
    assert nn.utils.clip_grad_norm_(stock.parameters(), 0.5) > 0.5
    stock_optimizer.step()
    same_weights(model, stock, device)


@pytest.mark.parametrize("norm", [-1, math.nan, "1", True])
def test_a_bad_max_grad_norm_is_refused(norm):
    with pytest.raises(ValueError, match="max_grad_norm must be"):
        te.EmbeddingOptimizer(lone()[0], max_grad_norm=norm)


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_a_table_is_freed_with_its_last_reference(rule):
    table = te.Embedding(6, 1, sparse=True, optimizer=rule)
    optimizer = te.EmbeddingOptimizer(table) if rule else torch.optim.Adagrad(table.parameters())
    for _ in range(2):
        optimizer.step()
        table(ONE).sum().backward()
    weight, store = table.weight, weakref.ref(table_ref(table).stored_table.rows.stack.store)
    gc.disable()
    try:
        del table, optimizer
        assert weight.grad.norm() > 0 and weight[ONE].shape == (1, 1)
        del weight
        assert store() is None
    finally:
        gc.enable()


def test_each_table_of_a_stack_costs_its_own_share_of_the_batch():
    embedding = te.TPUEmbedding([te.FeatureConfig(te.TableConfig(1000, 8)) for _ in range(4)], small.SGD)
    te.EmbeddingOptimizer(embedding)
    sum(embedding([torch.arange(10)] * 4)).sum().backward()
    next(embedding.parameters()).grad.norm()  # This merges.
    with LargestResult() as largest:
        nn.utils.clip_grad_norm_(embedding.parameters(), 1)
    assert largest.elements == 10 * 8


@pytest.mark.xla
def test_clipping_on_xla_stops_compiling_and_takes_no_fallback():
    features = [te.FeatureConfig(te.TableConfig(rows, 4)) for rows in (500, 90)]
    model = nn.ModuleList([te.TPUEmbedding(features, te.Adagrad(0.1)), nn.Linear(4, 1)]).to("xla")
    model[0].build(8, max_ids_per_sample=6)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    counters, compiles, kept = Counters(), [], []
    for _ in range(6):
        lengths = torch.randint(7, (8,))
        bags = te.Ragged.from_lengths(torch.randint(90, (int(lengths.sum()),)), lengths)
        optimizer.zero_grad()
        model[1](sum(model[0]([bags, bags]))).square().sum().backward()
        kept[:] = [torch.isfinite(p.grad).all() for p in model[0].parameters()]
        kept.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))  # torch-xla's
        kept.append(nn.utils.clip_grad.clip_grad_norm_(model.parameters(), 0.3))
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimizer.step()
        sync()
        compiles.append(counters.compiles)
    assert (compiles, counters.executions, counters.fallbacks) == ([1] * 6, 6, [])


@pytest.mark.xla
def test_clipping_in_eager_mode_and_in_one_graph():
    import torch_xla

    (stock, stock_optimizer), (model, optimizer) = stock_and_converted("xla")

    def step(model, optimizer):
        optimizer.zero_grad()
        model(IDS).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    with torch_xla.experimental.eager_mode_context(True):
        torch_xla.compile(step, full_graph=True)(model, optimizer)
        step(model, optimizer)
    for _ in range(2):
        step(stock, stock_optimizer)
    same_weights(model, stock, "xla")


def test_a_compiled_step_may_clip():
    (stock, stock_optimizer), (model, optimizer) = stock_and_converted("cpu")

    def step(model, optimizer):
        model.zero_grad()
        model(IDS.to(next(model.parameters()).device)).backward()
        norm = nn.utils.clip_grad.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return norm

    compiled = torch.compile(step, backend="eager")
    for _ in range(2):
        close(compiled(model, optimizer), step(stock, stock_optimizer))
    same_weights(model, stock, "cpu")
