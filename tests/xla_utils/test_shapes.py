import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from tests.xla_utils.support import xla_activity
from xla_utils import ShapeMismatchError, compose_unary, shape_checked


def on_host(value):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), value)


def run(checked, device, *inputs):
    return on_host(checked(*(torch.as_tensor(value).to(device) for value in inputs)))


def test_unique_sizes(device):
    add = shape_checked(lambda x, y: torch.unique(x) + torch.unique(y))
    assert_close(run(add, device, [3.1, 3.2], [3.3, 3.2]), torch.tensor([6.3, 6.5]))
    with pytest.raises(ShapeMismatchError, match="different sizes: 2 and 3"):
        run(add, device, [3.1, 3.2], [3.1, 3.2, 3.3])


def test_nonzero_sizes(device):
    add = shape_checked(lambda x, y: torch.nonzero(x) + torch.nonzero(y))
    x, y = torch.tensor([[3.1, 3.2, 0]] * 2), torch.tensor([[3.3, 3.2, 0, 0, 0]] * 2)
    assert_close(run(add, device, x, y), x.nonzero() + y.nonzero())
    y[1, 2] = 3.3
    with pytest.raises(ShapeMismatchError, match="different sizes: 4 and 5"):
        run(add, device, x, y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 2] * x[x > 0],  # 1 against 3
        lambda x: torch.maximum(x[x > 1], x[x > 0]).sum(),
        lambda x: x[x > 1] == x,
        lambda x: x[x > 1][x > 0],
        lambda x: x[x[x > 1] > 0],
        lambda x: torch.cat([x[x > 1, None], x[x > 0, None]], 1),
        lambda x: (x[x > 1] + x[:0], x)[1],
    ],
)
def test_every_mismatch_raises(device, function):
    with pytest.raises(ShapeMismatchError, match="different size"):
        run(shape_checked(function), device, [1.0, 2.0, 3.0])


def equal_counts():
    """Two matrices with as many positive entries, and as many distinct ones, as each other."""
    x = torch.randint(-3, 6, (3, 4)).float().clamp(min=0) * (torch.rand(3, 4) < torch.rand(()))
    return x, x.flatten()[torch.randperm(12)].reshape(2, 6) * 2


@pytest.mark.xla
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.unique(x) + torch.unique(y),
        lambda x, y: torch.nonzero(x) + torch.nonzero(y),
        lambda x, y: torch.masked_select(x, x > 0) * y[y > 0].log(),
    ],
    ids=["unique", "nonzero", "masks"],
)
def test_sixty_inputs_take_one_compile(function):
    checked, sizes = shape_checked(function), set()
    with xla_activity() as activity:
        for _ in range(60):
            x, y = equal_counts()
            assert_close(run(checked, "xla", x, y), function(x, y))
            sizes.add(len(function(x, y)))
    assert (activity.compiles, activity.fallbacks) == (1, [])
    assert len(sizes) >= 5


def assign(x):
    y = x.clone()
    y[x > 0] = 7
    y[x[:, 0] < 0] = -1
    return y


def dedupe(x):
    ids, inverse = torch.unique(x.abs().long() % 4, return_inverse=True)
    return F.embedding(ids, x)[inverse], x.index_select(0, ids)


def reductions(x):
    rows = x[x[:, 0] > 0]
    return (
        rows.sum(),
        rows.sum(0),
        rows.sum(-1),
        rows.prod(0),
        (rows > 1).any(),
        (rows > 0).all(0),
        rows.amax(1),
    )


def extremes(x):
    values, rows = x[x >= x.min()], x[x[:, 0] >= x[0, 0]]
    return (
        values.max(),
        rows.min(0),
        rows.argmax(0),
        rows.amin(),
        rows.mean(),
        rows.mean(0),
        rows.long().max(),
    )


RULES = {
    "unique": lambda x: x.detach().unique(return_inverse=True, return_counts=True),
    "unique of padded": lambda x: x[x > 0].long().unique(return_inverse=True, return_counts=True),
    "unique of bool": lambda x: (x > 0).unique(),
    "nonzero": lambda x: (x[x[:, 0] > 0].nonzero(), torch.where(x > 0), x[0, 0].nonzero(), x.argwhere()),
    "masks": lambda x: (
        x[x[:, 0] > 0],
        x[x[:, 0] > 0, 1:],
        x.masked_select(x[0] > 0),
        x[x > 0][x[x > 0] < 2],
    ),
    "elementwise": lambda x: torch.where(x[x > 0] > 1, 2 / x[x > 0], -(F.gelu(x[x > 0]) ** 2)).clamp(min=-3),
    "broadcast": lambda x: x[x[:, 0] > 0] / (x[0].abs() + 1) + x[:1] * x.sum(),
    "casts": lambda x: (x[x > 0].to(torch.int32) % 2, x[x > 0].double(), ~(x[x > 0] > 1) & (x[x > 0] != 0)),
    "reductions": reductions,
    "extremes": extremes,
    "along": lambda x: (x[x > 0].cumsum(0), x[x > 0].softmax(0), F.log_softmax(x[x[:, 0] > 0], dim=1)),
    "sort": lambda x: (x[x != 0].sort(stable=True), x[x != 0].sort(descending=True, stable=True)),
    "cat": lambda x: torch.cat([x[x > 0], x[0], x[x < 0]]),
    "layers": lambda x: F.layer_norm(F.linear(x[x[:, 0] > 0], x, x[:, 0]) @ x, (3,)),
    "indices": lambda x: (x[torch.nonzero(x > 0, as_tuple=True)], x[(x[:, 0] > 0).nonzero().squeeze(1)]),
    "reshapes": lambda x: (x[x[:, 0] > 0].flatten(), x[x > 0].unsqueeze(1), x.nonzero()[..., 1]),
    "dedupe": dedupe,
    "assign": assign,
    "chain": lambda x: compose_unary(["Log", "Sin"])(x[x > 0]),
    "empty input": lambda x: (x[:0][x[:0] > 0], x[:0].nonzero(), x[:0].detach().unique(return_inverse=True)),
}


def check_against_eager(function, x, device):
    outcomes = []
    for version, where in ((function, "cpu"), (shape_checked(function), device)):
        leaf = x.to(where).detach().requires_grad_()
        results = pytree.tree_leaves(version(leaf))
        loss = sum(result.cpu().sin().sum() for result in results if result.requires_grad)
        if isinstance(loss, torch.Tensor):
            loss.backward()
        outcomes.append(on_host([*results, leaf.grad]))
    assert_close(outcomes[1], outcomes[0], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", RULES)
@given(st.lists(st.integers(-3, 3), min_size=12, max_size=12))
def test_rules_match_eager(name, values):
    x = torch.tensor(values, dtype=torch.float32).reshape(4, 3)
    check_against_eager(RULES[name], x, "cpu")


@pytest.mark.xla
@pytest.mark.parametrize("name", RULES)
def test_rules_match_eager_on_xla(name):
    x = torch.tensor([[1.0, -2.0, 0.0], [-1.0, 3.0, 3.0], [2.5, 0.0, 1.5], [-3.0, 2.0, -1.0]])
    with xla_activity() as activity:
        check_against_eager(RULES[name], x, "xla")
    assert activity.fallbacks == []


def test_special_values_in_unique(device):
    x = torch.tensor([math.nan, 1.0, -math.nan, 0.0, math.inf, -0.0, -math.inf, 1.0])
    assert_close(run(shape_checked(torch.unique), device, x), x.unique(), equal_nan=True)


@pytest.mark.parametrize("threshold", [0.0, 9.0], ids=["some", "none"])
def test_padding_reaches_no_gradient(device, threshold):
    x = torch.tensor([[math.nan, math.inf], [2.0, 1.0], [0.0, 0.0], [4.0, 3.0]])

    def gradients(wrap, where):
        torch.manual_seed(0)
        layer, leaf = nn.Linear(2, 2).to(where), x.to(where).detach().requires_grad_()
        power = torch.tensor(1.5, device=where, requires_grad=True)
        loss = wrap(lambda x: layer((x[x[:, 0] > threshold] - 0.5).log().abs() ** power).sum())(leaf)
        return on_host(torch.autograd.grad(loss, [leaf, power, *layer.parameters()]))

    assert_close(gradients(shape_checked, device), gradients(lambda function: function, "cpu"))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x[x > 0].median(), "median"),
        (lambda x: x[x > 0].flip(0), "flip"),
        (lambda x: x[x > 0].shape, "shape"),
        (lambda x: len(x[x > 0]), "__len__"),
        (lambda x: bool(x[x > 0]), "__bool__"),
        (lambda x: x[x > 0].tolist(), "tolist"),
        (lambda x: x[x[0] > 0][:, 0].add_(1), "add_"),
        (lambda x: F.relu(x[x > 0].view(-1, 1), inplace=True), "relu"),
        (lambda x: x[x > 0].squeeze(), "squeeze"),
        (lambda x: x[x[0] > 0].T, "T"),
        (lambda x: x[x > 0].sum().backward(x[x > 0]), "backward"),
        (lambda x: x[x > 0].detach().requires_grad_(), "requires_grad_"),
        (lambda x: x[x > 0].item(), "item"),
        (lambda x: x[x > 0].numpy(), "numpy"),
        (lambda x: x[x > 0][:2], "indexing"),
        (lambda x: x[:, x[0] > 0], "indexing"),
        (lambda x: x[x > 0] + x, "add"),
        (lambda x: x[0] @ x[x[0] > 0], "matmul"),
        (lambda x: x.unique(dim=0), "unique"),
        (lambda x: x.unique_consecutive(), "unique_consecutive"),
        (lambda x: x.repeat_interleave(x[0].long(), 0), "repeat_interleave"),
        (lambda x: x.clone().__setitem__((0, x[0] > 0), 1), "__setitem__"),
        (lambda x: x.clone().__setitem__((slice(None), x[0].nonzero()[:, 0]), 0), "__setitem__"),
        (lambda x: Double.apply(x[x > 0]), "a custom autograd.Function"),
    ],
)
def test_an_op_without_a_rule_is_refused_by_name(function, name):
    with pytest.raises(NotImplementedError, match=f"no rule for {name} "):
        shape_checked(function)(torch.ones(2, 2, requires_grad=True))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[x > 9].max(), ValueError, "empty selection"),
        (lambda x: x[x[x > 0].long()], IndexError, "1 of the indices are out of range"),
        (lambda x: x[x > 2][(x > 0).long()], IndexError, "3 of the indices are out of range"),
        (lambda x: F.embedding(-x[x > 2].long(), x[:, None]), IndexError, "out of range"),
        (lambda x: x[x[:2] > 0], IndexError, r"mask of shape \[2\] cannot index"),
    ],
)
def test_what_eager_refuses_is_refused(device, function, error, message):
    with pytest.raises(error, match=message):
        run(shape_checked(function), device, [1.0, 2.0, 3.0])


def test_unique_has_no_gradient():
    result = shape_checked(torch.unique)(torch.ones(2, requires_grad=True))
    with pytest.raises(NotImplementedError, match="unique has no derivative"):
        result.sum().backward()


def test_nesting_keywords_and_structures():
    @shape_checked
    def positives(x):
        return x[x > 0]

    @shape_checked
    def outer(x, *, scale):
        return {"scaled": positives(x) * scale, "scale": scale}

    assert_close(outer(torch.tensor([-1.0, 2.0]), scale=3), {"scaled": torch.tensor([6.0]), "scale": 3})


def test_a_padded_tensor_cannot_escape():
    escaped = []
    shape_checked(lambda x: escaped.append(x[x > 0]))(torch.ones(2))
    with pytest.raises(RuntimeError, match="outside its shape_checked call"):
        escaped[0].sum()


@pytest.mark.xla
def test_static_results_stay_on_the_device():
    total, values = shape_checked(lambda x: (x[x > 0].sum(), x[x > 0]))(torch.ones(2, device="xla"))
    assert (total.device.type, values.device.type) == ("xla", "cpu")
