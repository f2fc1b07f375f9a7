"""The interface between shards, and its trivial case: one shard."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _xla


class Exchange:
    """Moves data between the host, a shard and its peers. This base class is the lone shard.

    Backends compute on *local* tensors, one shard's view, and keep and return *global* ones. The two differ
    only on a mesh, where a global tensor joins all shards along its first axis.

    Host arrays have one leading entry for each of the `parts` shards that this process drives.
    """

    shards = 1
    parts = 1
    first_shard = 0
    gradient_scale = 1.0
    in_device_order = True  # whether shard `s` is on device `s` of the program

    def __deepcopy__(self, memo: dict[int, object]) -> "Exchange":
        return self

    def check_device(self, device: torch.device) -> None:
        """Refuses a device on which the shards cannot talk."""

    def check_alike(self, tables: object) -> None:
        """Refuses a description of tables whose `repr` is not the same in every process."""

    def agree(self, needs: Sequence[int], error: Exception | None) -> list[int]:
        """The largest of every process's needs. If any process has an error, all raise."""
        if error is not None:
            raise error
        return list(needs)

    def upload(self, arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
        """Host arrays of shape `[parts, ...]`, as local tensors of shape `[...]`."""
        if device.type == "xla":
            return _xla.upload([array[0] for array in arrays], device)
        return [torch.from_numpy(array[0]).to(device) for array in arrays]

    def replicate(self, tensor: Tensor) -> Tensor:
        """The global form of a local tensor, whole on every device, from where the host can read it."""
        return tensor

    def distribute(self, tensor: Tensor) -> Tensor:
        """Marks a global tensor that has not been computed yet, so that no device ever holds it whole."""
        return tensor

    def local(self, tensor: Tensor) -> Tensor:
        return tensor

    def joined(self, tensor: Tensor) -> Tensor:
        """The global form of a local tensor."""
        return tensor

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Sends run `s` of a local tensor's first axis to shard `s`, and returns the runs received."""
        return tensor

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of a global tensor over every shard, as a scalar."""
        return tensor.sum()

    def gather_on_host(self, rows: Tensor) -> list[Tensor]:
        """Every process's host tensor of one shape, by rank."""
        return [rows]


ALONE = Exchange()
