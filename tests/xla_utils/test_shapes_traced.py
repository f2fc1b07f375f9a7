"""Ordinary functions of a masked selection under `shape_checked`, against eager PyTorch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from tests.support.devices import sync
from tests.xla_utils.support import xla_activity
from xla_utils import ShapeMismatchError, shape_checked

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

ROWS = 8


def assigned(x, w, y, m):
    out = x * 2
    out[m] = (x[m] @ w).tanh()
    out[~m, 1:] += 1
    out[y == 0] = w[0]
    out[y == 1, 0] = 3
    return out


def written_at_indices(x, w, y, m):
    out = torch.zeros_like(x)
    out[m.nonzero().squeeze(1)] = x[m].exp()
    out[torch.where(x > 1)] = -1.0
    return out.index_add_(0, y[m], x[m])


def in_place(x, w, y, m):
    rows = x[m] @ w
    rows += w[0]
    rows[rows > 1] = 0.5
    return F.leaky_relu(rows.mul_(2), inplace=True)


def overwritten(x, w, y, m):
    rows = x[m] * 2
    rows[:] = w[0]
    return rows * x[m]


def filled(x, w, y, m):
    rows, out = x[m] * 2, x * 2
    rows[:, 1:] = 0.5
    out[m] = w[None, :1]
    return rows, out, x[m].fill_(w[0, 0])


def masked_scatters(x, w, y, m):
    rows = x[m] * 2
    rows.masked_scatter_(rows > 0, x[m].exp())
    return (
        rows,
        x.masked_scatter(m[:, None], x[m] @ w),
        torch.masked_scatter(w, w > 0, x),
        x[m].masked_scatter(w[0] > 0, x),
    )


def scatters(x, w, y, m):
    """The first has an index of its target's shape, for which torch-xla would drop the target on a TPU."""
    places = torch.arange(ROWS, device=x.device) * 3 % ROWS
    return (
        x[:, 0].scatter(0, places[m], x[m, 1]),
        x[:, 0].clone().scatter_(0, places[m], x[m, 2]),
        x[m].scatter(1, y[m, None], x[m, :1]),
        x[m].scatter_add(1, y[m, None].expand(-1, 2), x[m, 2:]),
        torch.cat([x[m], w]).scatter(1, y[None, :1], 5.0),
        w.detach().scatter(0, y[m, None], 3.0, reduce="multiply"),
    )


def reducing_scatters(x, w, y, m):
    """Rounding makes ties and zeros, whose gradients are special."""
    x, w = (value + (value.round() - value).detach() for value in (x, w))
    options = itertools.product(["sum", "prod", "mean", "amax", "amin"], [True, False])
    index = y[m, None].expand(-1, 4)
    results = [w.scatter_reduce(0, index, x[m], reduce, include_self=with_self) for reduce, with_self in options]
    return *results, w.index_reduce(0, y[m], x[m], "amax", include_self=False)


# Each takes x [8, 4] and w [4, 4], which have gradients, classes y [8] and a mask m [8].
COMMON = {
    "cross_entropy": lambda x, w, y, m: F.cross_entropy(x[m] @ w, y[m]),
    "nll_loss": lambda x, w, y, m: F.nll_loss(x[m].log_softmax(1), y[m], reduction="sum"),
    "mse_loss": lambda x, w, y, m: F.mse_loss(x[m], (x @ w)[m]),
    "bce": lambda x, w, y, m: F.binary_cross_entropy(x[m].sigmoid(), (x > 0.5).float()[m]),
    "bce with logits": lambda x, w, y, m: F.binary_cross_entropy_with_logits(x[m, 0], y[m] / 3),
    "gather": lambda x, w, y, m: (x[m].gather(1, y[m].unsqueeze(1)), w.gather(0, y[m, None])),
    "view": lambda x, w, y, m: (x[m].view(-1), x[m].view(-1, 2, 2), x[m].reshape(-1, 2).view(-1, 4).sum(1)),
    "norm": lambda x, w, y, m: (x[m].norm(), x[m].norm(dim=1), x[m].norm(1, 0), (x[m] * 0).norm()),
    "normalize": lambda x, w, y, m: (F.normalize(x[m]), F.normalize(x[m], dim=0)),
    "std": lambda x, w, y, m: (x[m].std(), x[m].std(0), x[m].std(1), (x[m] * 0).std(correction=0)),
    "index_add": lambda x, w, y, m: w.index_add(0, y[m], x[m], alpha=2),
    "assignment": assigned,
}
MORE = {
    "weighted cross_entropy": lambda x, w, y, m: F.cross_entropy(x[m], y[m], w[0].detach().exp(), ignore_index=2),
    "smoothed cross_entropy": lambda x, w, y, m: F.cross_entropy(x[m], y[m], label_smoothing=0.1, reduction="none"),
    "soft cross_entropy": lambda x, w, y, m: F.cross_entropy(x[m], (x @ w)[m].softmax(1)),
    "bce at 0 and 1": lambda x, w, y, m: F.binary_cross_entropy(x[m] * 0 + (x[m] > 0), (x[m] > 1).float()),
    "weighted bce": lambda x, w, y, m: F.binary_cross_entropy(x[m].sigmoid(), x[m].detach() % 1, w[0].detach().exp()),
    "activations": lambda x, w, y, m: (F.elu(x[m] * 99), F.selu(x[m]), F.celu(x[m], 2), F.prelu(x[m], w[0])),
    "masked_fill": lambda x, w, y, m: (x[m].masked_fill(x[m] > 0, w[0, 0]), x[m].masked_fill_(x[m] > 0, value=2)),
    "kl_div": lambda x, w, y, m: F.kl_div(x[m].log_softmax(1), x[m].softmax(1) ** 2, reduction="batchmean"),
    "l1_loss": lambda x, w, y, m: F.l1_loss(x[m], x[m] @ w),
    "smooth_l1_loss": lambda x, w, y, m: F.smooth_l1_loss(x[m], x[m] @ w),
    "huber_loss": lambda x, w, y, m: F.huber_loss(x[m], x[m] @ w, reduction="sum"),
    "margin_ranking_loss": lambda x, w, y, m: F.margin_ranking_loss(x[m, 0], x[m, 1], y[m] % 2 * 2 - 1, margin=1),
    "triplet_margin_loss": lambda x, w, y, m: F.triplet_margin_loss(x[m], x[m] @ w, -x[m]),
    "poisson_nll_loss": lambda x, w, y, m: F.poisson_nll_loss(x[m, 0], y[m].float()),
    "cosine_similarity": lambda x, w, y, m: F.cosine_similarity(x[m], x[m] @ w),
    "pairwise_distance": lambda x, w, y, m: F.pairwise_distance(x[m], w[:1]),
    "var": lambda x, w, y, m: (x[m].var(0, correction=0), *torch.var_mean(x[m], dim=(0, 1), keepdim=True)),
    "renorm": lambda x, w, y, m: x[m].renorm(2, 1, 1.0),
    "logsumexp": lambda x, w, y, m: (x[m].logsumexp(0), x[m].logsumexp(1)),
    "nansum": lambda x, w, y, m: (x[m].nansum(), x[m].count_nonzero(0)),
    "dot": lambda x, w, y, m: (x[m, 0] @ x[m, 1], x[m] @ w[0]),
    "batched matmul": lambda x, w, y, m: (x[m].view(-1, 2, 2) @ w[:2], x[m, :, None] @ x[m, None]),
    "stack": lambda x, w, y, m: (torch.stack([x[m], -x[m]], 1), torch.vstack([x[m], x[~m]])),
    "chunk": lambda x, w, y, m: (*x[m].chunk(2, 1), *x[m].unbind(1), F.glu(x[m]), x[m].flip(1)),
    "topk": lambda x, w, y, m: (*x[m].topk(2), x[m].argsort(1), *torch.cat([x[m, 0], w[0]]).topk(3)),
    "one_hot": lambda x, w, y, m: F.one_hot(y[m], 4) * x[m],
    "scatter": lambda x, w, y, m: (w.scatter_add(0, y[m, None].expand(-1, 4), x[m]), x[m].scatter(1, y[m, None], 0)),
    "pad": lambda x, w, y, m: (F.pad(x[m], (1, 2)), x[m].view(-1, 2, 2).transpose(1, 2)),
    "convolution": lambda x, w, y, m: F.conv1d(x[m].unsqueeze(1), w[:2, None, :2]),
    "norm layers": lambda x, w, y, m: (F.layer_norm(x[m], (4,), w[0], w[1]), F.rms_norm(x[m], (4,), w[0])),
    "cumsum": lambda x, w, y, m: x[m].softmax(1).cumsum(1),
    "running counts": lambda x, w, y, m: (x[m] * 2, (x[m] > 0).cumsum(0), (x[m] > 0).cumsum(1), y[m].int().cumprod(0)),
    "running products": lambda x, w, y, m: (x[m] * 2, (y[m] + 1).cumprod(0), (1 + (x[m] > 0)).cumprod(-1)),
    "indexed writes": written_at_indices,
    "in place": in_place,
    "overwritten": overwritten,
    "short vectors": lambda x, w, y, m: F.cosine_similarity(x[m], x[m] @ w, eps=2.0),
    "long scatter": lambda x, w, y, m: w[0].scatter(0, y[m], 1.0),
    "fills": filled,
    "broadcast mask": lambda x, w, y, m: (x[m].masked_select(y[m, None] > 1), x[m, :1].masked_select(x[m] > 0)),
    "odd dims": lambda x, w, y, m: (x[m, :1].squeeze(axis=1), (x[m] > 0).any(dim=()), x[m, :0].flatten()),
    "index of rank 0": lambda x, w, y, m: torch.cat([x[m], w]).index_select(0, y[0]),
    "logsumexp of integers": lambda x, w, y, m: (x[m] * 2, y[m].logsumexp(0)),
    "cross with one row": lambda x, w, y, m: (
        torch.linalg.cross(x[m, :3], w[:1, :3]),
        torch.linalg.cross(w[:1, 1:], x[m, 1:]),
        torch.linalg.vecdot(x[m], w[:1]),
    ),
    "masked_scatter": masked_scatters,
    "gathers": lambda x, w, y, m: (
        x.gather(1, y[m, None]),
        x[m].gather(-1, y[m, None].expand(-1, 6)),
        torch.cat([x[m], w]).gather(0, y.view(4, 2)),
        torch.cat([x[m], w]).gather(1, y.view(2, 4)),
    ),
    "scatters": scatters,
    "scatter_reduce": reducing_scatters,
    "extremes of rows": lambda x, w, y, m: (
        *x[m].sort(1),
        *x[m].max(1),
        *x[m].min(1, True),
        *torch.cat([x[m], w]).max(0),
    ),
    "cat with nothing": lambda x, w, y, m: torch.cat([x.new_empty(0), x[m]]),
}
FUNCTIONS = COMMON | MORE
SAMPLED = ("cross_entropy", "bce", "normalize", "index_add", "assignment")
# Their results or gradients come from lowerings of our own, which only XLA runs.
LOWERED = ("cross with one row", "masked_scatter", "gathers", "scatters", "scatter_reduce", "extremes of rows")


def masks():
    """Twenty, with selections of no row, of one and of all among them."""
    counts = [4, 5, 0, 1, ROWS, *torch.randint(ROWS + 1, (15,)).tolist()]
    return [torch.randperm(ROWS) < count for count in counts]


def check_steps_settle(step, device):
    """Calls `step` with each mask. After the first two, nothing may compile or fall back."""
    all_masks = masks()
    for mask in all_masks[:2]:
        step(mask)
    with xla_activity(device) as activity:
        for mask in all_masks[2:]:
            step(mask)
    assert (activity.compiles, activity.fallbacks) == (0, [])


def outcome(function, device, x, w, y, m):
    """The results, and the gradients of a weighted sum of them."""
    x, w = (value.to(device).detach().requires_grad_() for value in (x, w))
    results = pytree.tree_leaves(function(x, w, y.to(device), m.to(device)))
    weights = [torch.linspace(1, 2, result.numel()).view(result.shape) for result in results]
    pairs = [(result, weight.to(result)) for result, weight in zip(results, weights) if result.requires_grad]
    # With results on the host and on the device, two threads would race for the order of the graph's additions.
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.backward(*zip(*pairs))
    sync(device)
    gradients = [torch.zeros(leaf.shape) if leaf.grad is None else leaf.grad for leaf in (x, w)]
    return [value.detach().cpu() for value in (*results, *gradients)]


def check_masks(function, device, masks):
    for mask in masks:
        inputs = torch.randn(ROWS, 4), torch.randn(4, 4), torch.randint(4, (ROWS,)), mask
        expected = outcome(function, "cpu", *inputs)
        assert_close(outcome(shape_checked(function), device, *inputs), expected, atol=1e-4, rtol=1e-3, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_match_eager(name):
    check_masks(FUNCTIONS[name], "cpu", masks()[:6])


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in SAMPLED)) for name in FUNCTIONS]
)
def test_twenty_masks_stay_on_the_device_and_stop_compiling(name):
    all_masks = masks()
    with xla_activity() as first:
        check_masks(FUNCTIONS[name], "xla", all_masks[:2])
    with xla_activity() as later:
        check_masks(FUNCTIONS[name], "xla", all_masks[2:])
    assert (first.fallbacks, later.fallbacks, later.compiles) == ([], [], 0)


@pytest.mark.xla
@pytest.mark.parametrize("name", LOWERED)
def test_lowerings_match_eager_with_some_rows_and_with_none(name):
    with xla_activity() as activity:
        check_masks(FUNCTIONS[name], "xla", masks()[1:3])
    assert activity.fallbacks == []


@pytest.mark.xla
def test_a_scatter_may_have_more_padding_than_its_target_has_rows():
    check_masks(FUNCTIONS["long scatter"], "xla", masks()[:1])


def test_targets_that_were_not_selected_are_pointed_out():
    """torch 2.9 branches on the two sizes in the trace. Later releases leave a check, which fails on the values."""
    with pytest.raises((NotImplementedError, ShapeMismatchError), match=r"\b3\b.*select from both alike"):
        shape_checked(lambda x, y: F.cross_entropy(x[y > 0], y))(torch.ones(3, 2), torch.tensor([0, 1, 1]))


def test_dropout_has_its_rate_and_scale(device):
    checked = shape_checked(lambda x, m: F.dropout(x[m], 0.25))
    seen = []

    def step(mask):
        x = torch.ones(ROWS, 500).to(device).requires_grad_()
        dropped = checked(x, mask.to(device))
        dropped.sum().backward()
        sync(device)
        assert_close(x.grad.cpu(), torch.zeros(ROWS, 500).index_put([mask], dropped.detach()))
        seen.extend(dropped.detach())

    check_steps_settle(step, device)
    rows = torch.stack(seen)
    assert_close(rows.unique(), torch.tensor([0, 4 / 3]))
    assert abs((rows == 0).float().mean() - 0.25) < 0.01 and len(rows.unique(dim=0)) == len(rows)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_modules_under_other_modes(mode):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(6, 3))
    x, y = torch.randn(ROWS, 4), torch.randint(3, (ROWS,))

    def function(x, y):
        scores = model.eval()(x[y > 0])
        return scores, nn.CrossEntropyLoss()(scores, y[y > 0])

    with mode():
        assert_close(shape_checked(function)(x, y), function(x, y))


def test_batch_norm_trains_on_the_true_rows_alone(device):
    x, layers = torch.randn(ROWS, 4), [nn.BatchNorm1d(4), nn.BatchNorm1d(4).to(device)]
    checked = shape_checked(lambda x, m: layers[1](x[m]))
    for count in (5, 0):
        mask = torch.randperm(ROWS) < count
        assert_close(checked(x.to(device), mask.to(device)), layers[0](x[mask]))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        checked(x.to(device), torch.arange(ROWS, device=device) == 0)
    for statistic in ("running_mean", "running_var"):
        assert_close(getattr(layers[1], statistic).cpu(), getattr(layers[0], statistic))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: F.mse_loss(x[x > 0], x[x > 1]), ShapeMismatchError, "different size"),
        (lambda x: F.cross_entropy(x[x > 0, None], x[x > 1].long() * 0), ShapeMismatchError, "different size"),
        (lambda x: x[x > 1] @ x, ShapeMismatchError, "different size"),
        (lambda x: x[x > 0].view(-1, 2), ShapeMismatchError, "different size"),
        (lambda x: x[x > 0].view(2), ShapeMismatchError, "different size"),
        (lambda x: x.index_add(0, x[x > 1].long() * 0, x[x > 0]), ShapeMismatchError, "different size"),
        (lambda x: x.scatter(0, x[x > 0].long() * 0, x[x > 1]), ShapeMismatchError, "different size"),
        (lambda x: x[x > 1, None].gather(1, x[x > 0, None].long() * 0), ShapeMismatchError, "different size"),
        (lambda x: x.masked_scatter(x > 0, x[x > 1]), ShapeMismatchError, "selects 3 elements, but its source has 2"),
        (lambda x: x[x > 1].scatter(0, x[x > 1].long() - 1, 0.0), IndexError, "1 of the indices are out of range"),
        (lambda x: x.clone().__setitem__(x > 0, x[x > 1]), ShapeMismatchError, "different size"),
        (lambda x: F.cross_entropy(x[x > 0, None], x[x > 0].long()), IndexError, "3 of the indices are out of range"),
        (lambda x: x.index_add(0, x[x > 0].long(), x[x > 0]), IndexError, "1 of the indices are out of range"),
        (lambda x: x[x > 1].topk(3), ValueError, "different size|needs 3 rows, but 2 are selected"),
        (lambda x: x[x > 3].norm(math.inf), ValueError, "empty selection"),
    ],
)
def test_what_eager_refuses_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        shape_checked(function)(torch.tensor([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[x > 1].view(torch.int32), "view as another dtype"),
        (lambda x: x[x > 1, True], "indexing by True or False"),
        (lambda x: x.__setitem__((x > 1, False), 0), "__setitem__ with a mask"),
        (lambda x: x[x > 1, None].squeeze_(1), r"squeeze_ .*\(write squeeze\)"),
    ],
)
def test_what_would_change_a_dtype_or_a_rank_unseen_is_refused(function, message):
    with pytest.raises(NotImplementedError, match=message):
        shape_checked(function)(torch.tensor([1.0, 2.0, 3.0]))
