"""`Stack`: the tables that are looked up and updated as one, as the rest of the core sees them."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.capacity import Sizes
from torch_tpu_embed._core.changes import Changes, LocalRows
from torch_tpu_embed._core.kernels import RowGradient
from torch_tpu_embed._core.store import Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import StackPlan

Gradient = Any  # each kind of stack has its own record of one backward


class WholeGradient(NamedTuple):
    """The float32 gradient of every row of one table."""

    values: Tensor


class Contribution(NamedTuple):
    """A gradient, and the tables of the stack that it counts for. The rest are frozen or were zeroed."""

    gradient: Gradient
    members: frozenset[int]
    fixed_id: int | None = None  # a row of the first table that was read but gets no gradient


class Stack(abc.ABC):
    """One stack on one device, or on the shards that this process drives.

    Tensors that cross this interface are global in the sense of `Exchange`. Call whatever works on tensors
    inside `runtime.tracing()`.
    """

    def __init__(self, plan: StackPlan, exchange: Exchange, store: Store) -> None:
        self.plan, self.exchange, self.store = plan, exchange, store
        self.runtime, self.device = exchange.runtime, exchange.runtime.device
        self.changes = Changes(plan.row_map, exchange, store)

    @property
    @abc.abstractmethod
    def kernels_name(self) -> str:
        """What `summary` calls the code that does the arithmetic."""

    def id_capacity(self, sizes: Sizes) -> int:
        """How many ids a device's lookup has room for, when it is padded to `sizes`."""
        return sizes[0]

    @abc.abstractmethod
    def needs(self, batch: StackBatch | None) -> Sizes:
        """The sizes that a batch must be padded to, or as many zeros if there is no batch."""

    @abc.abstractmethod
    def worst_needs(self, counts: Sequence[int]) -> Sizes:
        """The sizes to reserve for `counts[member]` ids in each table, on one device."""

    @abc.abstractmethod
    def lookup(self, batch: StackBatch, sizes: Sizes) -> tuple[list[Tensor], Any]:
        """Each feature's activations, and what `gradient` needs. All processes pass the same, sufficient sizes."""

    @abc.abstractmethod
    def gradient(self, saved: Any, gradients: Sequence[Tensor | None]) -> Gradient:
        """The gradient of a lookup's rows, from those of its activations. None stands for zeros."""

    def check_whole_gradient(self, table: str) -> None:  # noqa: B027
        """Refuses a `WholeGradient` of the table named `table`, if `merge` cannot take one."""

    @abc.abstractmethod
    def merge(self, contributions: Sequence[Contribution]) -> list[Gradient]:
        """Sums gradients into some that have no row in common, and can be contributed again."""

    def merge_for_update(self, contributions: Sequence[Contribution]) -> list[Gradient]:
        """As `merge`, but it may leave sums to `update`, which alone can take the result."""
        return self.merge(contributions)

    @abc.abstractmethod
    def squared_norm(self, merged: Sequence[Gradient]) -> Tensor:
        """A scalar: the sum of squares over all shards."""

    def by_row(self, merged: Sequence[Gradient]) -> list[RowGradient]:
        """Merged gradients as those of local rows, each of which comes once, in any order."""
        return list(merged)

    def live_rows(self, gradient: RowGradient) -> Tensor:
        """The rows of a global gradient, with `NO_ROW` for those that must stay. The host can read them."""
        rows = self.exchange.to_local(gradient.rows)
        live = None if gradient.live is None else self.exchange.to_local(gradient.live)
        return self.exchange.replicate(gradient._replace(rows=rows, live=live).live_rows())

    def scaled(self, gradient: Gradient, factor: Tensor) -> Gradient:
        """A merged gradient times a scalar."""
        return gradient._replace(values=gradient.values * factor.to(self.device))

    def check_update(self, contributions: Sequence[Contribution], rates: np.ndarray) -> None:  # noqa: B027
        """Refuses an update that this stack cannot make, before any table has changed."""

    @abc.abstractmethod
    def update(self, merged: Sequence[Gradient], rates: np.ndarray) -> None:
        """Applies the rule in place, at each table's float32 rate."""

    @abc.abstractmethod
    def updated_rows(self, merged: Sequence[Gradient]) -> list[LocalRows]:
        """The rows that `update` would write."""

    def _activations(self, features: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Each feature's local bags as its output, without the bags that filled up the last parts."""
        outputs = []
        for bags, shape in zip(features, shapes):
            if not math.prod(shape):
                outputs.append(torch.zeros(*shape, self.plan.dim, dtype=bags.dtype, device=self.device))
                continue
            output = self.exchange.to_global(bags)
            if len(shape) > 1:
                output = output.view(-1, *shape[1:], self.plan.dim)
            if output.shape[0] != shape[0]:
                output = output[: shape[0]]
            # Autograd would not let the caller change a view in place.
            outputs.append(output if _torch_compat.view_base(output) is None else output.detach())
        return outputs

    def _bag_gradients(self, gradients: Sequence[Tensor | None], counts: Sequence[int]) -> list[Tensor]:
        """The inverse of `_activations`: each feature's local float32 `[count, dim]` gradient."""
        features, dim, precision = [], self.plan.dim, self.plan.precision
        for gradient, count in zip(gradients, counts):
            if gradient is None or not count:
                features.append(torch.zeros(count, dim, dtype=precision, device=self.device))
                continue
            if gradient.dtype != precision:
                gradient = gradient.to(precision)
            if gradient.ndim != 2:
                gradient = gradient.reshape(-1, dim)
            if self.exchange.parts > 1:
                # The padding also makes a new tensor, so that the caller's is not marked with a sharding.
                missing = count * self.exchange.parts - gradient.shape[0]
                gradient = self.exchange.to_local(torch.nn.functional.pad(gradient, (0, 0, 0, missing)))
            features.append(gradient)
        return features
