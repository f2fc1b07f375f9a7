"""Checks on the arguments of the calls that score queries against items."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._inputs import keyed, kinds
from torch_tpu_embed._inputs.errors import InvalidIdError, not_integers
from torch_tpu_embed._inputs.ragged import Ragged, as_tensor

REDUCTIONS = ("mean", "sum", "none")


def check_vectors(
    subject: str, name: str, value: Any, dim: int | None = None, device: torch.device | None = None
) -> None:
    """Refuses all but a dense floating-point `[n, dim]` tensor on `device`. None allows any width, or any device."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{subject}: {name} must be a dense tensor. Received: {_checks.show(value)}")
    if not value.is_floating_point():
        raise ValueError(
            f"{subject}: {name} must be floating-point vectors. Received {value.dtype}; look ids up first."
        )
    if value.ndim != 2 or dim not in (None, value.shape[1]):
        raise ValueError(f"{subject}: {name} must have shape [n, {dim or 'dim'}]. Received: {list(value.shape)}")
    if device not in (None, value.device):
        raise ValueError(f"{subject}: {name} must be on {device}, but are on {value.device}. Move them with .to().")


def vector(subject: str, name: str, value: Any, count: int, owner: str) -> Tensor:
    """A tensor, array or list of `count` numbers, one for each `owner`, as a tensor."""
    value = as_tensor(f"{subject}: {name}", value)
    if value.layout != torch.strided or value.is_nested or tuple(value.shape) != (count,):
        found = list(value.shape) if value.layout == torch.strided and not value.is_nested else "a sparse tensor"
        raise ValueError(f"{subject}: {name} must have shape [{count}], one for each {owner}. Received: {found}")
    return value


def integers(subject: str, name: str, value: Any, count: int, owner: str) -> Tensor:
    """As `vector`, for ids."""
    ids = vector(subject, name, value, count, owner)
    if count and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise ValueError(not_integers(subject, name, ids.dtype))
    return ids


def exclusions(subject: str, exclude: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids that `count` queries exclude, after the number of the query that each belongs to."""
    if exclude is None:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    exclude = keyed.as_ragged(exclude)
    if not isinstance(exclude, Ragged) and not (isinstance(exclude, Tensor) and exclude.is_nested):
        raise TypeError(
            f"{subject}: exclude must be a Ragged with a bag of ids for each query, as Ragged.from_lists makes. "
            f"Received: {_checks.show(exclude)}"
        )
    ids, splits = cast(kinds.Jagged, kinds.read(exclude, f"{subject}, exclude"))
    if len(splits) - 1 != count:
        raise ValueError(f"{subject}: exclude has {len(splits) - 1} bags for {count} queries. Give one for each.")
    if ids.dtype.kind not in "iu" and len(ids):
        raise ValueError(not_integers(subject, "the ids in exclude", ids.dtype))
    return np.repeat(np.arange(count), np.diff(splits)), ids


def check_rows(subject: str, what: str, queries: np.ndarray, ids: np.ndarray, size: int) -> None:
    """Refuses `ids` that are not rows. Each is `what` to its query."""
    if (invalid := (ids < 0) | (ids >= size)).any():
        at = int(invalid.argmax())
        raise not_a_row(subject, what, int(queries[at]), int(ids[at]), size)


def not_a_row(subject: str, what: str, query: int, value: int, size: int) -> InvalidIdError:
    return InvalidIdError(
        f"{subject}: query {query} has {what} {value}, which is not in [0, {size}), the table's rows."
    )
