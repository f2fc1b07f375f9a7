"""`sampled_softmax` against a loop over its queries."""

import re

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import Counters, sync


def by_hand(queries, candidates, ids, log_q):
    losses = []
    for i, query in enumerate(queries):
        scores = candidates @ query - log_q
        kept = [j for j in range(len(ids)) if j == i or ids[j] != ids[i]]
        losses.append(scores[kept].exp().sum().log() - scores[i])
    return torch.stack(losses)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_values_and_gradients(device, reduction):
    ids = [5, 5 + 2**32, 5, -1, 9, 5 + 2**32, -(2**63)]  # The first two differ only past 32 bits.
    inputs, log_q = [torch.randn(4, 3, requires_grad=True), torch.randn(7, 3, requires_grad=True)], -torch.rand(7)
    wanted = by_hand(*inputs, ids, log_q)
    wanted = wanted if reduction == "none" else getattr(wanted, reduction)()
    moved = [one.detach().to(device).requires_grad_() for one in inputs]
    loss = te.sampled_softmax(*moved, torch.tensor(ids), log_q=log_q, reduction=reduction)
    found = [loss, *torch.autograd.grad(loss.sum(), moved)]
    sync(device)
    torch.testing.assert_close(found, [wanted, *torch.autograd.grad(wanted.sum(), inputs)], check_device=False)


@pytest.mark.parametrize("ids", [[7, 7], np.array([2**63, 2**63], np.uint64), torch.tensor([7, 7], dtype=torch.int32)])
def test_a_batch_of_one_item_has_no_loss(ids):
    queries = torch.randn(2, 3, requires_grad=True)
    loss = te.sampled_softmax(queries, torch.randn(2, 3).bfloat16(), ids)
    assert loss.item() == 0 and loss.dtype == torch.float32 and not torch.autograd.grad(loss, queries)[0].any()


def test_the_correction_recovers_the_popularity_that_batch_negatives_hide():
    """With one query for all samples, the best scores are the items' log probabilities."""
    shares = torch.tensor([0.6, 0.3, 0.1])
    ids, scores = torch.arange(3).repeat_interleave(torch.tensor([6, 3, 1])), torch.zeros(3, 1, requires_grad=True)
    optimizer = torch.optim.SGD([scores], 1.0)
    for _ in range(100):
        optimizer.zero_grad()
        te.sampled_softmax(torch.ones(10, 1), scores[ids], ids, log_q=shares[ids].log()).backward()
        optimizer.step()
    assert scores[0] > scores[1] > scores[2] and (scores[0] - scores[2]).item() > 1.5


@pytest.mark.xla
@pytest.mark.parametrize("ids_on", ["cpu", "xla"])
def test_compiles_stop_and_nothing_falls_back(ids_on):
    for step in range(4):
        if step == 2:
            counters = Counters()
        queries, candidates = (torch.randn(n, 3).to("xla").requires_grad_() for n in (4, 6))
        te.sampled_softmax(queries, candidates, torch.randint(4, (6,)).to(ids_on), log_q=-torch.rand(6)).backward()
        sync()
    assert (counters.compiles, counters.fallbacks) == (0, [])


@pytest.mark.xla
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_tpu_is_asked_for_float32_products_outside_autocast(autocast):
    import torch_xla

    inputs = [torch.randn(n, 3).to("xla").requires_grad_() for n in (4, 6)]
    with torch.autocast("xla", torch.bfloat16, enabled=autocast):
        loss = te.sampled_softmax(*inputs, torch.arange(6))
    program = torch_xla._XLAC._get_xla_tensors_hlo([loss, *torch.autograd.grad(loss, inputs)])
    products = re.findall(r"= (\w+)\S* dot\((.*)", program)
    found = [(dtype, "operand_precision={highest,highest}" in rest) for dtype, rest in products]
    assert found == [("bf16", False) if autocast else ("f32", True)] * 3 and loss.dtype == torch.float32


def _loss(queries, candidates):
    return te.sampled_softmax(queries, candidates, torch.arange(len(candidates), device=queries.device))


def _gradients(loss, *inputs, **options):
    return torch.autograd.grad(loss(*(one.requires_grad_() for one in inputs)), inputs, **options)


TRANSFORMS = {
    "second backward": lambda q, c: _gradients(
        lambda *x: _gradients(_loss, *x, create_graph=True)[0].square().sum(), q, c
    ),
    "grad": torch.func.grad(_loss, (0, 1)),
    "jvp": lambda q, c: torch.func.jvp(_loss, (q, c), (q + 1, c * 2)),
    "vmap": lambda q, c: torch.func.vmap(_loss, (0, None))(torch.stack([q, 2 * q]), c),
    "compile": lambda q, c: _gradients(torch.compile(_loss, backend="aot_eager", fullgraph=True), q, c),
}


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:.*batching rule")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_give_the_same_on_xla(transform):
    inputs = torch.randn(4, 3), torch.randn(6, 3)
    found = TRANSFORMS[transform](*(one.to("xla") for one in inputs))
    sync()
    torch.testing.assert_close(found, TRANSFORMS[transform](*inputs), check_device=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"candidates": torch.ones(3, 5)}, r"candidates must have shape \[n, 4\]. Received: \[3, 5\]"),
        ({"candidates": torch.ones(1, 4)}, "2 queries but 1 candidates"),
        ({"candidates": torch.ones(3, 4, device="meta")}, "must be on cpu, but are on meta"),
        ({"queries": torch.ones(4)}, r"queries must have shape \[n, dim\]. Received: \[4\]"),
        ({"queries": torch.ones(2, 4).long()}, "torch.int64"),
        ({"ids": [1, 2]}, r"ids must have shape \[3\], one for each candidate. Received: \[2\]"),
        ({"ids": [1.0, 2.0, 3.0]}, "ids must be integers"),
        ({"ids": None}, "ids must hold numbers"),
        ({"log_q": torch.tensor([0.5, 0.0, 0.5]).log()}, r"log_q\[1\] is -inf"),
        ({"log_q": torch.zeros(3, 1)}, r"log_q must have shape \[3\]"),
        ({"log_q": [1, 2, 3]}, "take the logarithm"),
        ({"reduction": "avg"}, "'avg'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        te.sampled_softmax(**{"queries": torch.ones(2, 4), "candidates": torch.ones(3, 4), "ids": [1, 2, 3], **change})


def test_a_rank_with_no_queries_may_pass_empty_lists():
    assert te.sampled_softmax(torch.ones(0, 2), torch.ones(0, 2), [], log_q=[], reduction="sum") == 0
