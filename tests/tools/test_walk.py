"""What tools do to a Parameter and its `.grad`: each gets stock's result, or is told. None is silently different.

A snippet runs between backward and step. `p` is the table's Parameter, `g` its `.grad`, `m` its module, and `ps` all
Parameters. Its result is `r`, and the weights after the step.
"""

import contextlib
import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import utils
from torch.optim.swa_utils import AveragedModel

from tests.tools.twins import IDS, close, recorded_warnings, same_weights, stock_and_converted

AS_STOCK = [
    # Clipping. With torch-xla imported, `utils.clip_grad_norm_` is its version, and the one in `clip_grad` torch's.
    "r = utils.clip_grad_norm_(ps, 0.5)",
    "r = utils.clip_grad.clip_grad_norm_(ps, 0.5, error_if_nonfinite=True)",
    "r = utils.clip_grad_norm_(ps, 0.5, inf), utils.clip_grad.clip_grad_norm_(p, 0.1, inf)",
    "r = utils.clip_grad_norm_(p, 0.5, 1), utils.clip_grad.clip_grad_norm_(ps, 1e9, 3)",
    "utils.clip_grad_value_(ps, 0.3)",
    "r = utils.get_total_norm([q.grad for q in ps]); utils.clip_grads_with_norm_(ps, 0.5, r)",
    "gs = [q.grad for q in ps]; r = torch._foreach_norm(gs, ord=1); torch._foreach_mul_(gs, [0.5, 2, 3])",
    "torch._foreach_clamp_min_([g], -0.2); torch._foreach_clamp_max_([g], 0.1); torch._foreach_div_([g], 2)",
    "bound = g.norm() / 4; g.clamp_(-bound, bound)",
    # Monitors
    "r = g.norm(), g.data.norm(2).item(), torch.norm(g.detach(), p=1), torch.linalg.norm(g), g.norm(0), g.norm(-inf)",
    "r = g.sum(), g.mean(), g.std(), g.var(), g.max(), g.min(), g.abs().max(), g.abs().min(), g.abs().mean()",
    "r = (g**2).sum(), g.pow(2).mean().sqrt(), (g * g).sum(), g.float().square().sum(), g.flatten().dot(g.view(-1))",
    "r = (g == 0).sum(), (g != 0).float().mean(), torch.count_nonzero(g), (g.abs() + 1).log().sum(), (1 - g).sum()",
    "r = g.cpu().norm(), g.to(torch.float64).norm(), g.norm(dtype=torch.float64), g.reshape(-1).contiguous().norm()",
    "r = torch.cat([q.grad.flatten() for q in ps]); r = r.norm(), r.abs().mean(), (r * 2).max()",
    "old = g.clone(); g.mul_(3); r = old.norm(), (g - old).norm(), copy.deepcopy(g).norm()",
    # Guards
    "r = torch.isfinite(g).all(), g.isnan().any(), g.isinf().any(), (g != g).any(), g.any(), g.all()",
    "backward(inf); r = torch.isfinite(g).all(), (g.isnan() | g.isinf()).any(), (~g.isfinite()).sum()",
    "backward(nan); r = g.norm(), g.isnan().any(); [q.grad.nan_to_num_(0.5) for q in ps]",
    "backward(nan); [torch.nan_to_num(q.grad, nan=0.5, out=q.grad) for q in ps]",
    "g[g.abs() > 0.5] = 0",
    "g.masked_fill_(g > 0, 0.25)",
    "p.grad = torch.where(g > 0, g, 0.0)",
    # Scaling
    "g.div_(4)",
    "p.grad /= 4; p.grad.data *= 3; p.grad.detach().neg_()",
    "p.grad = g / 4",
    "p.grad.data = g.data.clamp(-0.1, 0.1)",
    "g.copy_(g.sign()); g.add_(g)",
    "g.mul_(1 / g.norm()); backward(); g.mul_(torch.tensor(0.5)); r = g.norm()",
    "p.grad = p.grad; p._grad = 2 * p._grad",
    # Which tensors share their values
    "kept = g.clone(); kept.copy_(g); g.mul_(3); r = kept.norm()",
    "new = g / 4; p.grad = new; new.clamp_(-0.01, 0.01)",
    "p.grad = g.clamp(-0.1, 0.1); r = (g - p.grad).norm(); g.zero_()",
    "p.grad = g / 4; p.grad = g",
    "old = g.data; g.data = old / 4; r = old.norm(), g.norm(); g.mul_(2)",
    "kept = g.clone(); kept.data = g.data; g.mul_(3); r = kept.norm()",
    # Zeroing
    "g.zero_(); p.grad = g / 2; backward()",
    "g.zero_(); r = g.norm(), p.grad.max(); g.mul_(2); backward(); r = r, g.norm()",
    "g.data.fill_(0); backward()",
    "p.grad = None; r = p.grad is None; backward()",
    "model.zero_grad(set_to_none=False); backward()",
    "old = g.clone(); old.zero_(); r = old.norm()",
    # Whatever needs no values
    "r = p.dtype, p.requires_grad, p.is_leaf, isinstance(p, nn.Parameter), p.data.dtype, g.dtype, g.is_sparse",
    "r = str(p.dtype), str(g.layout); repr(p), repr(g), hash(p), p.to(p.device), p.detach(), torch.zeros_like(p)",
    "r = [view.grad_fn.next_functions[0][0].variable is p for view in (p.view_as(p), p.expand_as(p))]",
    "r = torch.ones(p.numel()).view_as(p).isfinite().all()",
    "optimizer.zero_grad(); p.requires_grad_(False); backward()",
    "r = copy.deepcopy(model).state_dict(), pickle.loads(pickle.dumps((model, optimizer)))[0].state_dict()",
    "optimizer.zero_grad(); p.grad = torch.zeros_like(p); backward()",
    "r = []; p.register_post_accumulate_grad_hook(lambda q: r.append(q.grad.norm())); backward()",
]

TOLD = [
    # The gradient by position, or changed in rows that have none
    "r = g[1]",
    "r = g.norm(dim=1)",
    "r = g.sum(0)",
    "r = g.cpu().numpy()",
    "r = g.tolist()",
    "r = g.T",
    "r = torch.linalg.norm(g, 2)",
    "r = torch.histc(g.cpu())",
    "r = torch.equal(g, g * 2)",
    "r = torch.where(g > 0)",
    "torch.save(g, io.BytesIO())",
    "g.add_(1)",
    "g.clamp_(min=0.1)",
    "g.fill_(1)",
    "g.add_(torch.randn_like(g))",
    "g.add_(p.data, alpha=0.1)",
    "g[:3] = 0",
    "g.normal_()",
    "p.grad = g + 1",
    "p.grad = torch.zeros_like(p)",
    "p.grad.data = torch.zeros_like(p)",
    "old = g.clone(); backward(); g.sub_(old)",
    "old = g.clone(); p.grad = None; p.grad = old",
    "optimizer.step(); r = g.norm()",
    "total = torch.zeros_like(g); total += g",
    # The handle's values
    "p.data.add_(g, alpha=-0.1)",
    "with torch.no_grad(): p -= 0.1 * p.grad",
    "nn.init.normal_(p)",
    "nn.init.zeros_(p.data)",
    "p.data.uniform_(-1, 1)",
    "p.detach().clamp_(-1, 1)",
    "[nn.init.xavier_uniform_(q) for q in ps if q.dim() > 1]",
    "r = len([q for q in ps if q.ndim >= 2])",
    "p.data = torch.ones_like(p)",
    "with torch.no_grad(): torch._foreach_mul_(ps, 0.5)",
    "with torch.no_grad(): torch.mul(torch.ones_like(p), 2, out=p)",
    "r = p.norm()",
    "r = p.view_as(p).norm()",
    "p.data.expand_as(p).mul_(2)",
    "m._parameters['weight'] = nn.Parameter(m.weight.detach() * 2); backward()",
    "r = utils.get_total_norm(ps)",
    "r = p.detach().clone()",
    "r = p.detach().double()",
    "r = p.detach().cpu().numpy()",
    "r = copy.deepcopy(p)",
    "r = nn.Parameter(p)",
    "r = copy.deepcopy(p.data)",
    "torch.save(dict(model.named_parameters()), io.BytesIO())",
    "r = utils.parameters_to_vector(ps)",
    "p.register_hook(lambda gradient: None)",
    "torch.optim.SGD([torch.ones(1)]).step(lambda: p.data.mul_(2))",
]

# Every snippet runs on the CPU. XLA compiles each, so by default it takes those in which it has a path of its own.
SAMPLED_ON_XLA = ["utils.clip_grad_norm_(ps, 0.5)", "clip_grad_value_", "bound =", "g.add_(1)"]


def cases(snippets):
    for snippet in snippets:
        yield pytest.param("cpu", snippet, id=f"cpu-{snippet}")
        marks = [] if any(part in snippet for part in SAMPLED_ON_XLA) else [pytest.mark.exhaustive]
        yield pytest.param("xla", snippet, id=f"xla-{snippet}", marks=[pytest.mark.xla, *marks])


def run(snippet, model, optimizer):
    def backward(scale=1.0):
        (model(IDS + 1) * scale).backward()

    model(IDS).backward()
    ps = list(model.parameters())
    names = {"model": model, "optimizer": optimizer, "m": model.m, "ps": ps, "p": ps[0], "g": ps[0].grad}
    modules = {one.__name__.rpartition(".")[2]: one for one in (copy, io, pickle, torch, nn, utils)}
    exec(snippet, names := names | modules | {"backward": backward, "inf": math.inf, "nan": math.nan, "r": None})
    optimizer.step()
    return names["r"]


def same(actual, expected):
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            same(*pair)
    elif isinstance(expected, torch.dtype | str):
        assert actual == expected
    else:
        close(actual, expected)


@pytest.mark.parametrize(("where", "snippet"), list(cases(AS_STOCK)))
def test_it_gets_stocks_result_in_silence(where, snippet):
    stock, ours = stock_and_converted(where)
    with recorded_warnings() as texts:
        result = run(snippet, *ours)
    assert texts == []
    same(result, run(snippet, *stock))
    same_weights(ours[0], stock[0], where)


@pytest.mark.parametrize(("where", "snippet"), list(cases(TOLD)))
def test_it_is_told_once_and_a_way_is_named(where, snippet):
    stock, ours = stock_and_converted(where)
    run(snippet, *stock)
    with recorded_warnings() as texts:
        for _ in range(2):
            ours[1].zero_grad()
            with contextlib.suppress(IndexError, RuntimeError):  # The empty tensor has no such row or axis.
                run(snippet, *ours)
    texts = [text for text in texts if "table 'm'" in text]
    assert texts and len({text.partition(". ")[2] for text in texts}) == len(texts)
    assert all(any(way in text for way in ("read_rows", ".weight", "before the step")) for text in texts)


def test_a_handle_may_be_made_a_parameter():
    _, (model, _) = stock_and_converted("cpu")
    with pytest.warns(UserWarning, match="Making a Parameter does not reach table 'm'"):
        made = nn.Parameter(model.m.handle, requires_grad=False)
    assert isinstance(made, nn.Parameter) and model.m.handle.requires_grad and not copy.deepcopy(made).requires_grad


def test_weight_averaging_is_told(device):
    _, (model, _) = stock_and_converted(device)
    averaged = AveragedModel(model)
    with pytest.warns(UserWarning, match="does not reach table 'm'.*average it through state_dict"):
        averaged.update_parameters(model)
