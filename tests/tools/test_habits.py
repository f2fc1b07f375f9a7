"""What people and tools do to an embedding, its Parameter and its `.grad`. Each habit gives stock's result.

A habit runs between backward and step. `p` is the table's Parameter, `g` its `.grad`, `m` its module, and `ps` all
Parameters. Its result is `r`, and the weights after that step and after one more.
"""

import copy
import io
import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn import utils
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from tests.tools.twins import IDS, close, recorded_warnings, same_weights, twins

# These cost only the rows of the batch.
BY_ROW = [
    # Clipping. With torch-xla imported, `utils.clip_grad_norm_` is its version, and the one in `clip_grad` torch's.
    "r = utils.clip_grad_norm_(ps, 0.5)",
    "r = utils.clip_grad.clip_grad_norm_(ps, 0.5, error_if_nonfinite=True)",
    "r = utils.clip_grad_norm_(ps, 0.5, inf), utils.clip_grad.clip_grad_norm_(p, 0.1, inf)",
    "r = utils.clip_grad_norm_(p, 0.5, 1), utils.clip_grad.clip_grad_norm_(ps, 1e9, 3)",
    "utils.clip_grad_value_(ps, 0.3)",
    "r = utils.get_total_norm([q.grad for q in ps]); utils.clip_grads_with_norm_(ps, 0.5, r)",
    "gs = [q.grad for q in ps]; r = torch._foreach_norm(gs, ord=1); torch._foreach_mul_(gs, [0.5, 2, 3, 4])",
    "torch._foreach_clamp_min_([g], -0.2); torch._foreach_clamp_max_([g], 0.1); torch._foreach_div_([g], 2)",
    "bound = g.norm() / 4; g.clamp_(-bound, bound)",
    # Monitors
    "r = g.norm(), g.data.norm(2).item(), torch.norm(g.detach(), p=1), torch.linalg.norm(g), g.norm(0), g.norm(-inf)",
    "r = g.sum(), g.mean(), g.max(), g.min(), g.abs().max(), g.abs().min(), g.abs().mean()",
    "r = (g**2).sum(), g.pow(2).mean().sqrt(), (g * g).sum(), g.float().square().sum()",
    "r = (g == 0).sum(), (g != 0).float().mean(), torch.count_nonzero(g), (g.abs() + 1).log().sum(), (1 - g).sum()",
    "r = g.to(torch.float64).norm(), torch.linalg.vector_norm(g, dtype=torch.float64), g.contiguous().norm()",
    "r = torch.full_like(g.long(), 3.7).sum()",
    "old = g.clone(); g.mul_(3); r = old.norm(), (g - old).norm()",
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
    "p.grad = g / g.norm()",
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
    "kept = [q.grad.clone() for q in ps]; optimizer.zero_grad(); backward(2); "
    "[q.grad.add_(k) for q, k in zip(ps, kept)]",
    "old = g.clone(); backward(); g.sub_(old, alpha=0.5)",
    "old = g.clone(); p.grad = None; p.grad = old",
    "total = torch.zeros_like(g); total += g; total += g; r = total.norm()",
    "optimizer.zero_grad(); p.grad = torch.zeros_like(p); backward()",
    # Autograd
    "r = [one.norm() for one in torch.autograd.grad(model(IDS), ps)]",
    "r = []; [q.register_hook(lambda one: r.append(one.norm())) for q in (p,)]; backward()",
    "p.register_hook(lambda one: one.clamp(-0.1, 0.1)); backward()",
    "p.register_hook(lambda one: one * torch.arange(6.0, device=device)[:, None]); backward()",
    "g.mul_(torch.arange(2.0, device=device)); p.grad = torch.arange(12.0, device=device).view(6, 2) * g",
    "kept = []; optimizer.zero_grad(); p.register_hook(kept.append); backward(); p.grad.mul_(2); r = kept[0].norm()",
    "r = []; p.register_post_accumulate_grad_hook(lambda q: r.append(q.grad.norm())); backward()",
    "model(IDS).backward(inputs=[p])",
    "checkpoint(model, IDS, use_reentrant=False).backward()",
    "optimizer.zero_grad(); p.requires_grad_(False); backward()",
    "optimizer.zero_grad(); [q.requires_grad_(q is not p and 'bias' not in n) for n, q in model.named_parameters()]",
    "scaler = torch.amp.GradScaler('cpu', 4); optimizer.zero_grad(); scaler.scale(model(IDS)).backward(); "
    "scaler.step(optimizer); optimizer.zero_grad()  # cpu",
    "scaler = torch.amp.GradScaler('cpu', 4); scaler.scale(m.weight[IDS].sum() * inf).backward(); "
    "scaler.step(optimizer); scaler.update(); r = scaler.get_scale(); optimizer.zero_grad()  # cpu",
    # Lookups in the weight
    "r = F.embedding(IDS.to(device), p, padding_idx=1); r.square().sum().backward()",
    "r = F.embedding(IDS.to(device), p, max_norm=0.5); r.square().sum().backward()",
    "r = F.embedding_bag(IDS.to(device), p, torch.tensor([0, 1], device=device), mode='sum'); "
    "r.square().sum().backward()",
    "r = F.embedding_bag(IDS.view(2, 2), p, mode='max', padding_idx=0); r.square().sum().backward()",
    "r = p[IDS - 2], p[[1, 4]], p[IDS.to(device), :1]; sum(one.square().sum() for one in r).backward()",
    "r = p.index_select(0, IDS.to(device)), torch.index_select(p.data, 0, IDS.to(device)); r[0].sum().backward()",
    # What needs no values
    "r = sum(q.numel() for q in ps), p.shape, p.dim(), p.dtype, p.requires_grad, p.is_leaf, g.shape, g.dtype",
    "r = isinstance(p, nn.Parameter), m.weight is p, m.get_parameter('weight') is p, p.to(p.device) is p",
    "r = [view.grad_fn.next_functions[0][0].variable is p for view in (p.view_as(p), p.expand_as(p))]",
    "r = torch.empty_like(p).shape, p.new_ones(2), torch.ones_like(p), torch.full_like(p, 2).shape",
]

# These read or write all rows.
WHOLE = [
    # The gradient
    "r = g[1], g.norm(dim=1), g.sum(0), g.T, torch.linalg.norm(g, 2), g.std(), g.flatten().dot(g.view(-1))",
    "r = g.cpu().numpy(), g.tolist(), torch.histc(g.cpu()), np.histogram(p.detach().cpu())[0], torch.equal(g, g * 2)",
    "r = torch.cat([q.grad.flatten() for q in ps]), utils.parameters_to_vector(q.grad for q in ps)",
    "r = torch.tensor(g), g.new_tensor(g), copy.deepcopy(g), pickle.loads(pickle.dumps(g))  # warns",
    "r = [torch.ones(6, 2, device=device) for _ in range(5)]; r[0].mul_(g); r[1] *= g; r[2][1:].copy_(g[1:]); "
    "torch.mul(g, 2, out=r[3]); torch._foreach_mul_(r[4:], [g]); r = [(one, one.norm(2), one[0]) for one in r]",
    "r = torch.ones(2, 6, 2, device=device); r[0].mul_(g); torch.abs(g, out=r[1]); r[1, 0] = g[1]; r = r, r.norm()",
    "r = torch.empty(2, device=device), IDS[:2].to(device, copy=True); r = torch.max(p.data, 0, out=r)[0]",
    "r = torch.kron(g, torch.ones(1, 2, device=device), out=torch.empty(6, 4, device=device))",
    "r = torch.ones(6, 2, device=device).mul_(p).add_(p); r.sum().backward()",
    "g.add_(1)",
    "g.clamp_(min=0.1)",
    "g.clamp_(torch.tensor(0.1, device=device), torch.tensor(0.2, device=device))",
    "g.add_(p.data, alpha=0.1)",
    "g[:3] = 0",
    "p.grad = torch.ones_like(p); backward()",
    "p.grad.data = torch.ones_like(p)",
    "r = torch.frexp(g.cpu())[0], torch.frexp(g)[0]  # cpu",
    "torch._foreach_addcmul_([q.grad for q in ps], [q.grad for q in ps], [q.data for q in ps], 0.5)",
    # Initialising
    "[nn.init.constant_(q, 0.5) for q in ps]",
    "[nn.init.eye_(q.data) for q in ps if q.dim() > 1]",
    "torch.manual_seed(1); [nn.init.xavier_normal_(q.data) for q in ps if q.ndim >= 2]  # cpu",
    "torch.manual_seed(1); nn.init.trunc_normal_(p); nn.init.orthogonal_(p); m.reset_parameters()  # cpu drop-in",
    "model.apply(lambda one: type(one) == nn.Embedding and nn.init.ones_(one.weight))  # drop-in",
    "p.data[0] = 0; p.data[2:4, 1].add_(1); p.detach().view(-1)[-1].zero_()",
    "with torch.no_grad(): p[IDS.to(device)] = 0.5; p.index_fill_(0, IDS[2:3].to(device), 2)",
    "with torch.no_grad(): p.copy_(torch.arange(12.0).view(6, 2)); torch.mul(p, 2, out=p)",
    "p.data = F.normalize(p.data)",
    "old = p.data; p.data = torch.ones_like(p); r = model(IDS); p.data = old",
    "p.data.clamp_(-0.5, 0.5)",
    "p.detach().numpy()[1] = 3; r = torch.from_dlpack(p.detach()) + 0  # cpu",
    "other = nn.Parameter(torch.empty(6, 2)); other.data = p.data; other.data[1] = 3; r = other  # cpu",
    # Updates by hand
    "p.data.add_(g / g.norm())",
    "with torch.no_grad(): p -= 0.1 * p.grad",
    "with torch.no_grad(): torch._foreach_mul_(ps, 0.5); torch._foreach_add_(ps, [q.grad for q in ps], alpha=0.1)",
    "with torch.no_grad(): torch._foreach_lerp_(ps, [torch.ones_like(q) for q in ps], 0.25)",
    "utils.vector_to_parameters(utils.parameters_to_vector(ps) * 2, ps)",
    # Reading
    "r = p.isnan().any(), p.norm(), p.mean(0), utils.get_total_norm(ps), p.detach().double(), p.tolist(), p[1], p[1:3]",
    "p.data[1, 0] = nan; r = p.isnan().any(); p.data.nan_to_num_()",
    "r = copy.deepcopy(p), copy.deepcopy(p.data), p.detach().clone(), nn.Parameter(p.data) + 0",
    "torch.save(dict(model.named_parameters()), file := io.BytesIO()); file.seek(0); "
    "r = list(torch.load(file).values())",
    "with torch.inference_mode(): r = p.sum(), p[IDS], p.data[1] + 0",
    "with torch.inference_mode(): r = m(IDS)  # drop-in",
    "r = repr(p), f'{p[0, 0]:.3f}'  # cpu",
    # Dense gradients
    "sum(q.square().sum() for q in ps).backward()",
    "F.linear(torch.ones(2, device=device), p).logsumexp(0).backward()",
    "(p[1:3].T @ p[3:5]).sum().backward()",
    "model.tied = nn.Linear(2, 6, bias=False); model.tied.weight = p; model.tied(p[IDS]).square().mean().backward(); "
    "r = [type(one) is torch.Tensor for one in model.state_dict().values()]; del model.tied",
    "sum(one.square().sum() for one in torch.autograd.grad(model(IDS), ps, create_graph=True)).backward()",
    # Averaging and state dicts
    "ema = AveragedModel(model); ema.update_parameters(model); p.data.add_(1); ema.update_parameters(model); "
    "r = list(ema.module.parameters())",
    "ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)); ema.update_parameters(model); p.data.add_(1); "
    "ema.update_parameters(model); r = list(ema.module.parameters())",
    "[one.mul_(0.5) for one in model.state_dict().values()]; r = model(IDS)",
    "model.load_state_dict({name: one * 2 for name, one in model.state_dict().items()})",
    "r = list(copy.deepcopy(model).parameters()), list(pickle.loads(pickle.dumps((model, optimizer)))[0].parameters())",
    # Other tensors in the weight's place
    "other = copy.deepcopy(model); [q.data.add_(1) for q in other.parameters()]; "
    "r = functional_call(model, dict(other.named_parameters()), IDS); r.backward(); "
    "r = r, [q.grad + 0 for q in other.parameters()]",
    "new = {name: nn.Parameter(q.detach() * 2) for name, q in model.named_parameters()}; "
    "functional_call(model, new, IDS).backward(); r = [q.grad for q in new.values()]",
    "fast = {name: q - 0.1 * one for (name, q), one in zip(model.named_parameters(), "
    "torch.autograd.grad(model(IDS), ps, create_graph=True))}; functional_call(model, fast, IDS).backward()",
    "r = list(torch.func.grad(lambda w: functional_call(model, w, "
    "IDS))(dict(model.named_parameters())).values())  # cpu drop-in",
    "with mock.patch.object(m, 'weight', nn.Parameter(torch.ones_like(p))): r = model(IDS).detach()\n"
    "optimizer.zero_grad(); backward()",
    "parametrize.register_parametrization(m, 'weight', nn.Tanh()); backward(); r = model(IDS); "
    "parametrize.remove_parametrizations(m, 'weight')",
    "prune.l1_unstructured(m, 'weight', 3); backward(); prune.remove(m, 'weight')  # drop-in",
    "other = copy.deepcopy(model); parametrizations.weight_norm(other.m); r = other(IDS); r.backward()  # drop-in",
    # The module
    "m.max_norm = 0.5; backward()  # drop-in",
    "optimizer.zero_grad(); p.data = torch.cat([p.data, p.data[:2]]); r = m(torch.tensor([7])); "
    "r.sum().backward()  # drop-in",
    "model.to(torch.bfloat16).to(torch.float32); r = (p.grad != 0).sum(); optimizer.zero_grad()",
]

# Every habit runs on the CPU. XLA compiles each, so by default it takes those in which it has a path of its own.
SAMPLED_ON_XLA = [
    "utils.clip_grad_norm_(ps, 0.5)",
    "clip_grad_value_",
    "p.grad = g / g.norm()",
    "g.clamp_(torch.tensor",
    "r[0].mul_(g)",
    "F.embedding(",
    "p.data[0] = 0",
    "_foreach_lerp_",
    "model.tied",
    "state_dict().values()]; r",
    "inference_mode",
]


def cases():
    for habit in BY_ROW + WHOLE:
        _, _, notes = habit.partition("  # ")
        for kind in ["sparse", "rule"] + ["stacked"] * ("drop-in" not in notes):
            yield pytest.param("cpu", kind, habit, id=f"cpu-{kind}-{habit}")
            marks = [] if any(part in habit for part in SAMPLED_ON_XLA) else [pytest.mark.exhaustive]
            if "cpu" not in notes:
                yield pytest.param("xla", kind, habit, id=f"xla-{kind}-{habit}", marks=[pytest.mark.xla, *marks])


def run(habit, model, optimizer):
    def backward(scale=1.0):
        (model(IDS + 1) * scale).backward()

    model(IDS).backward()
    p = model.m.weight
    names = {"model": model, "optimizer": optimizer, "m": model.m, "ps": list(model.parameters()), "p": p, "g": p.grad}
    names |= {"backward": backward, "device": p.device, "inf": math.inf, "nan": math.nan, "r": None}
    exec(habit, names := globals() | TOOLS | names)
    result = copy.deepcopy(as_values(names["r"]))
    optimizer.step()
    optimizer.zero_grad()
    backward()
    optimizer.step()
    return result


TOOLS = {
    one.__name__.rpartition(".")[2]: one
    for one in (io, pickle, mock, nn, utils, parametrizations, parametrize, prune, functional_call, checkpoint)
} | {"np": np, "F": F, "AveragedModel": AveragedModel, "get_ema_multi_avg_fn": get_ema_multi_avg_fn}


def as_values(result):
    if isinstance(result, tuple | list):
        return [as_values(one) for one in result]
    return result.detach().cpu() if isinstance(result, torch.Tensor) else result


def same(actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            same(*pair)
    elif isinstance(expected, torch.dtype | str):
        assert actual == expected
    else:
        close(actual, expected)


@pytest.mark.parametrize(("where", "kind", "habit"), list(cases()))
def test_a_habit_gives_stocks_result(where, kind, habit, dense_ops):
    stock, ours = twins(kind, where)
    with recorded_warnings() as texts:
        result = run(habit, *ours)
    assert texts == [] or "warns" in habit.partition("  # ")[2]
    assert dense_ops == [] or habit in WHOLE
    with recorded_warnings():
        same(result, run(habit, *stock))
    same_weights(ours[0], stock[0], where)
