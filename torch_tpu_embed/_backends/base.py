"""The interface between the engine and a stack's storage."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._backends.capacity import Sizes
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._inputs.entries import StackBatch
from torch_tpu_embed._plan import Stack

# Tables are created, read and written in blocks of about this many bytes.
BLOCK_BYTES = 16 << 20

Gradient = Any  # each backend's own record of one backward


class Contribution(NamedTuple):
    """A gradient, and the tables of the stack that it counts for. The rest are frozen or were zeroed."""

    gradient: Gradient
    members: frozenset[int]
    fixed_id: int | None = None  # a row of the first table that was read but gets no gradient


class Backend(abc.ABC):
    """One stack on one device, or on the shards that this process drives.

    Tables are named by their number in the stack, `member`. Tensors that cross this interface are global in
    the sense of `Exchange`.
    """

    def __init__(self, stack: Stack, exchange: Exchange, device: torch.device) -> None:
        self.stack, self.exchange, self.device = stack, exchange, device

    @property
    def block_rows(self) -> int:
        """The most local rows that one `read` or `write` takes."""
        row_bytes = 4 * sum(field.width for field in self.stack.fields.values()) * self.exchange.parts
        # In multiples of 16, torch draws the same random numbers block by block as all at once.
        return min(max(BLOCK_BYTES // max(row_bytes, 512) // 16, 1) * 16, self.stack.row_map.rows)

    @abc.abstractmethod
    def read(self, start: int, stop: int, names: Sequence[str]) -> dict[str, Tensor]:
        """Local rows of the named fields, as host tensors of shape `[parts, stop - start, width]`."""

    @abc.abstractmethod
    def write(self, start: int, values: Mapping[str, Tensor]) -> None:
        """The inverse of `read`. Fields that are not named keep their values."""

    def view(self, member: int, name: str) -> Tensor | None:
        """A whole table's field as `[vocabulary_size, width]`, if it is stored so and can be written to."""
        return None

    def replace_memory(self, convert: Callable[[Tensor], Tensor], names: Sequence[str]) -> None:  # noqa: B027
        """Passes the named fields through `convert`, if they are ordinary tensors."""

    def weight(self, member: int) -> Tensor:
        """A whole unsharded table on the device, without running a graph."""
        raise NotImplementedError(f"{type(self).__name__} cannot give a whole table. Use state_dict().")

    @abc.abstractmethod
    def needs(self, batch: StackBatch | None) -> Sizes:
        """The sizes that a batch must be padded to, or as many zeros if there is no batch."""

    @abc.abstractmethod
    def worst_needs(self, counts: Sequence[int], bags: int) -> Sizes:
        """The sizes to reserve for `counts[member]` ids in each table and `bags` bags, on one device."""

    @abc.abstractmethod
    def lookup(self, batch: StackBatch, needs: Sizes, capacity: Sizes) -> tuple[list[Tensor], Any]:
        """Each feature's activations, and what `gradient` needs. All processes pass the same sizes."""

    def lookup_ids(self, ids: Tensor) -> tuple[list[Tensor], Any]:
        """As `lookup`, in a lone table, for one row per int32 id on the device. Ids are valid, or -1 to read zeros."""
        raise NotImplementedError(f"{type(self).__name__} takes only ids that are on the host.")

    @abc.abstractmethod
    def gradient(self, saved: Any, gradients: Sequence[Tensor | None]) -> Gradient:
        """The gradient of a lookup's rows, from those of its activations. None stands for zeros."""

    @abc.abstractmethod
    def merge(self, contributions: Sequence[Contribution], whole: Mapping[int, Tensor | None]) -> list[Gradient]:
        """Sums gradients into some that have no row in common, and can be contributed again.

        Every row of a table in `whole` steps, with that dense gradient, if any, added.
        """

    @abc.abstractmethod
    def squared_norm(self, merged: Sequence[Gradient]) -> Tensor:
        """A scalar: the sum of squares over all shards."""

    @abc.abstractmethod
    def scaled(self, gradient: Gradient, factor: Tensor) -> Gradient:
        """A gradient times a scalar."""

    @abc.abstractmethod
    def update(self, merged: Sequence[Gradient], rates: np.ndarray) -> None:
        """Applies the rule in place, at each table's float32 rate."""

    def check_update(self, contributions: Sequence[Contribution], rates: np.ndarray) -> None:  # noqa: B027
        """Refuses an update that this backend cannot make, before any table has changed."""

    def check_whole_gradient(self, table: str) -> None:  # noqa: B027
        """Refuses a gradient of the whole of the table named `table`, if `merge` cannot take one."""

    @property
    def _precision(self) -> torch.dtype:
        return torch.promote_types(self.stack.dtype, torch.float32)

    def _activations(self, pieces: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Each feature's local bags as its output, without the bags that filled up the last parts."""
        outputs = []
        for piece, shape in zip(pieces, shapes):
            if not math.prod(shape):
                outputs.append(torch.zeros(*shape, self.stack.dim, dtype=piece.dtype, device=self.device))
                continue
            output = self.exchange.joined(piece)
            if len(shape) > 1:
                output = output.view(-1, *shape[1:], self.stack.dim)
            if output.shape[0] != shape[0]:
                output = output[: shape[0]]
            outputs.append(output.detach() if output._is_view() else output)  # so that it can change in place
        return outputs

    def _bag_gradients(self, gradients: Sequence[Tensor | None], counts: Sequence[int]) -> list[Tensor]:
        """The inverse of `_activations`: each feature's local float32 `[count, dim]` gradient."""
        pieces, dim = [], self.stack.dim
        for gradient, count in zip(gradients, counts):
            if gradient is None or not count:
                pieces.append(torch.zeros(count, dim, dtype=self._precision, device=self.device))
                continue
            if gradient.dtype != self._precision:
                gradient = gradient.to(self._precision)
            if gradient.ndim != 2:
                gradient = gradient.reshape(-1, dim)
            if self.exchange.parts > 1:
                # The padding also makes a new tensor, so that the caller's is not marked with a sharding.
                missing = count * self.exchange.parts - gradient.shape[0]
                gradient = self.exchange.local(torch.nn.functional.pad(gradient, (0, 0, 0, missing)))
            pieces.append(gradient)
        return pieces
