"""`.weight` of a table with a rule reads, trains and writes the table."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import sync
from tests.support.small import flat


def make(device, rule=small.SGD, **options):
    return te.Embedding.from_pretrained(small.values(), freeze=False, optimizer=rule, device=device, **options)


def test_it_describes_the_logical_table(device):
    weight = make(device).weight
    assert (weight.shape, weight.size(0), len(weight), weight.dtype) == ((6, 1), 6, 6, torch.float32)
    assert weight.device.type == device and weight.requires_grad and weight.grad is None
    assert weight.tolist() == small.values().tolist() and "6." in repr(weight)
    assert weight.detach().cpu().numpy().shape == (6, 1)
    assert flat(copy.deepcopy(weight)) == small.ROWS


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


USES = {
    "matmul": lambda w, h: h @ w.T,
    "linear": lambda w, h: F.linear(h, w),
    "slice": lambda w, h: w[1:].transpose(0, 1) * h[:1],
    "norm": lambda w, h: w.norm() + torch.cat([w, w]).sum() + h.sum(),
    "split": lambda w, h: w.split(3)[1] * h,
    "function": lambda w, h: Double.apply(w).sum() + Double.apply(w[2:]).sum() + h.sum(),
    "detached": lambda w, h: h @ w.data.T + w.detach().sum(),
}


@pytest.mark.parametrize("use", USES)
def test_its_gradient_merges_with_the_row_gradients(device, use):
    ours = make(device, te.Adagrad(0.1, epsilon=1e-10), padding_idx=0)
    stock = nn.Embedding.from_pretrained(small.values(), freeze=False, padding_idx=0)
    optimizers = (
        te.EmbeddingOptimizer(ours),
        torch.optim.Adagrad(stock.parameters(), 0.1, initial_accumulator_value=0.1),
    )
    for _ in range(2):
        for module, optimizer in zip((ours, stock), optimizers):
            optimizer.zero_grad()
            USES[use](module.weight, module(torch.tensor([0, 2, 2]))).sin().sum().backward()
            optimizer.step()
        sync(device)
    assert small.weights(ours) == stock.weight.flatten().tolist()


def test_one_table_of_a_stack_trains_through_it(device):
    tables = [small.table(name) for name in "ab"]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], small.SGD, device=device)
    optimizer = te.EmbeddingOptimizer(embedding)
    (sum(embedding([torch.tensor([1])] * 2)).sum() + embedding.tables["b"].weight.sum()).backward()
    optimizer.step()
    assert small.weights(embedding, "a") == [1, 1.9, 3, 4, 5, 6]
    assert small.weights(embedding, "b") == [0.9, 1.8, 2.9, 3.9, 4.9, 5.9]


WRITES = [
    "nn.init.constant_(m.weight, 3)",
    "nn.init.zeros_(m.weight.data)",
    "nn.init.eye_(m.weight)",
    "m.weight.data.copy_(new)",
    "m.weight.data = new",
    "m.weight.data *= 2",
    "m.weight = nn.Parameter(new)",
    "m.weight.data[2] = 0",
    "m.weight.data[1:4].T[0, 1].zero_()",
    "m.weight.detach()[[0, 5]] += 1",
    "m.weight.data.view(-1).chunk(2)[1].neg_()",
    "with torch.no_grad(): m.weight[0].fill_(9)",
    "with torch.no_grad(): torch.mul(new, 2, out=m.weight)",
    "with torch.inference_mode(): m.weight.clamp_(2, 4)",
    "row = m.weight.data[1]; m.weight.data.add_(1); row.mul_(2)",
    "torch.detach(m.weight).zero_()",
    "old = m.weight.data; m.weight.data = new; m.weight.data = old * 2; m.weight.data = old",
    "old = m.weight; m.weight = nn.Parameter(new); m.weight = old",
    "old = m.weight.data[1]; m.weight.data = new; old.zero_()",
    "same = m.weight; m.weight.data = new; same.data.mul_(2)",
    "torch.func.functional_call(m, {'weight': new}, torch.tensor([0]))",
    "m.weight.data.clone().zero_(); (m.weight * 1).zero_()",
]


@pytest.mark.parametrize("write", WRITES)
def test_writes_reach_the_table(device, write):
    ours, stock = make(device), nn.Embedding.from_pretrained(small.values(), freeze=False)
    for module, where in [(ours, device), (stock, "cpu")]:
        exec(write, {"m": module, "nn": nn, "torch": torch, "new": -small.values().to(where)})
    assert flat(ours(torch.arange(6))) == stock.weight.flatten().tolist()


def test_random_initializers_reach_the_table(device):
    module = make(device)
    for initialize in (nn.init.normal_, nn.init.xavier_uniform_, nn.init.trunc_normal_):
        before = module.weight.detach().cpu().clone()
        initialize(module.weight)
        assert not (module.state_dict()["weight"] == before).any()


def test_writes_that_cannot_reach_it_raise(device):
    module, embedding = make(device), small.embedding(device)
    with pytest.raises(ValueError, match=r"expected a tensor of shape \[6, 1\]"):
        embedding.tables["t"].weight = nn.Parameter(torch.zeros(7, 1))
    with pytest.raises(TypeError, match="gradient would be lost"):
        module.weight = torch.zeros(6, 1, requires_grad=True) * 2
    with pytest.raises(ValueError, match="Only drop-in tables"):
        module.weight = embedding.tables["t"].weight
    with pytest.raises(RuntimeError, match="cannot change the shape"):
        module.weight.data.t_()
    assert small.weights(module) == small.ROWS and small.weights(embedding) == small.ROWS


def test_printing_a_large_gradient_or_one_on_meta_reads_nothing(dense_ops):
    table = te.Embedding(1 << 20, 8, sparse=True)
    table(torch.tensor(1)).sum().backward()
    assert "size=(1048576, 8)" in repr(table.weight.grad) and not dense_ops
    assert "meta" in repr(te.Embedding(6, 1, sparse=True, device="meta").weight)


def test_it_freezes_and_ties(device):
    first, second = make(device), te.Embedding(6, 1, optimizer=small.SGD, device=device)
    first.weight.requires_grad = False
    assert not first(torch.tensor([0])).requires_grad
    first.weight.requires_grad_()
    second.weight = first.weight
    optimizer = te.EmbeddingOptimizer(nn.ModuleList([first, second]))
    second(torch.tensor([0])).sum().backward()
    optimizer.step()
    assert small.weights(first) == [0.9, *small.ROWS[1:]]


def test_one_parameter_given_to_two_modules_ties_them(device):
    first, second = make(device), make(device)
    first.weight = second.weight = nn.Parameter(torch.zeros(6, 1))
    assert next(first.parameters()) is next(second.parameters())


def test_a_sparse_gradient_through_it_is_kept():
    module = make("cpu")
    optimizer = te.EmbeddingOptimizer(module)
    F.embedding(torch.tensor([0]), module.weight, sparse=True).backward(torch.ones(1, 1))
    optimizer.step()
    assert small.weights(module) == [0.9, *small.ROWS[1:]]


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_it_seeds_another_table(device, rule):
    assert small.weights(te.Embedding.from_pretrained(make(device).weight, False, optimizer=rule)) == small.ROWS
