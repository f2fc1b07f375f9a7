"""`sampled_softmax`: the loss of a retrieval model, over a sample of its items."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._devices import matmul
from torch_tpu_embed._inputs import scoring
from torch_tpu_embed._runtime import runtime_of

_SUBJECT = "sampled_softmax"


def sampled_softmax(
    queries: Tensor, candidates: Tensor, ids: Any, *, log_q: Any = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of inner products, in which query `i`'s positive is candidate `i`.

    All other candidates are its negatives, except those that have the positive's id. Scores are float32, unless
    autocast or the inputs say otherwise. For a temperature, divide `queries` by it.

    Args:
        queries: `[B, dim]` vectors.
        candidates: `[C, dim]` vectors, with `C >= B`: the positives, and then any further negatives.
        ids: `[C]` integers: the item that each candidate is. They may be on the host, as 64-bit keys must be.
        log_q: `[C]` numbers: each candidate's log probability of being sampled, which is subtracted from its scores.
            Without it, negatives from the batch push popular items down.
        reduction: "mean", "sum", or "none" for the `[B]` losses.

    Example:
        >>> items, clicked = te.Embedding(1000, 16), torch.tensor([3, 14, 3])
        >>> popularity = torch.full((1000,), 1 / 1000)
        >>> te.sampled_softmax(torch.randn(3, 16), items(clicked), clicked, log_q=popularity[clicked].log()).shape
        torch.Size([])
    """
    _checks.choice("reduction", reduction, scoring.REDUCTIONS)
    scoring.check_vectors(_SUBJECT, "queries", queries)
    scoring.check_vectors(_SUBJECT, "candidates", candidates, queries.shape[1], queries.device)
    count, total, device = queries.shape[0], candidates.shape[0], queries.device
    if total < count:
        raise ValueError(
            f"{_SUBJECT}: there are {count} queries but {total} candidates. Candidate i is query i's positive, so "
            "give at least one for each query."
        )
    items = _comparable(scoring.integers(_SUBJECT, "ids", ids, total, "candidate"), device)
    dtype = torch.promote_types(torch.promote_types(queries.dtype, candidates.dtype), torch.float32)
    scores = matmul(queries.to(dtype), candidates.to(dtype).T).to(dtype)  # Autocast lowers the product's dtype.
    if log_q is not None:
        scores = scores - _checked_log_q(log_q, total).to(device, dtype)
    columns = torch.arange(total, device=device)
    repeats = (items[:count, None] == items) & (columns[:count, None] != columns)
    return F.cross_entropy(scores.masked_fill(repeats, -torch.inf), columns[:count], reduction=reduction)


def _comparable(ids: Tensor, device: torch.device) -> Tensor:
    """Numbers on `device` that are equal where the ids are. A TPU would keep only 32 bits of a key."""
    if ids.device == device:
        return ids
    return runtime_of(device).upload([np.unique(ids.cpu().numpy(), return_inverse=True)[1].astype(np.int32)])[0]


def _checked_log_q(log_q: Any, total: int) -> Tensor:
    values = scoring.vector(_SUBJECT, "log_q", log_q, total, "candidate")
    if total and not values.is_floating_point():
        raise ValueError(f"{_SUBJECT}: log_q must be floating point. Received {values.dtype}; take the logarithm.")
    # Reading the values from any other device would make the step wait for it.
    if values.is_cpu and not (finite := values.isfinite()).all():
        index = int(finite.int().argmin())
        raise ValueError(
            f"{_SUBJECT}: log_q[{index}] is {values[index].item()}. A candidate that was sampled has a probability "
            "above 0, so add 1 to the counts that it comes from."
        )
    return values
