"""The interface to where a stack's rows live."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor

from torch_tpu_embed import _torch_compat

Fields = dict[str, Tensor]  # `[rows, width]` values by the name of their field


def refuse_freed(tensor: Tensor, subject: str) -> None:
    """Most of torch's ops would end the process on a tensor whose storage has shrunk."""
    if _torch_compat.is_freed(tensor.detach()):
        raise RuntimeError(
            f"{subject}, of shape {list(tensor.shape)}, has lost its memory, as after untyped_storage().resize_(0). "
            "Resize the storage back, and copy the values into it."
        )


class Store(abc.ABC):
    """The weights and slots of one shard's local rows.

    `rows` is a local int32 tensor on the device, in which `NO_ROW` is padding: it reads anything, and writes nothing.
    A new store's contents are unset.
    """

    @abc.abstractmethod
    def read(self, rows: Tensor, names: Sequence[str]) -> Fields:
        """New tensors with the named fields of `rows`, which may repeat and come in any order."""

    @abc.abstractmethod
    def write(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        """Sets fields of ascending, distinct `rows` in place, from float32 values. The other fields keep theirs."""

    def modify(self, rows: Tensor, change: Callable[[Fields], Fields], live: Tensor | None = None) -> None:
        """Passes all fields of ascending, distinct `rows` through `change`. Rows that are not `live` stay the same."""
        raise NotImplementedError(f"{type(self).__name__} is not updated by row.")

    @abc.abstractmethod
    def tensors(self) -> Iterable[Tensor]:
        """The global tensors that hold the rows."""

    def check_memory(self) -> None:  # noqa: B027
        """Raises if a user has freed memory that holds rows."""

    def view(self, member: int, name: str) -> Tensor | None:
        """One table's local rows of a field, sharing their memory, if they are stored as an ordinary tensor."""
        return None

    def replace_memory(self, member: int, name: str, tensor: Tensor) -> None:
        """Keeps `tensor` in place of the like one that `view` gives."""
        raise NotImplementedError(f"{type(self).__name__} has no views.")
