"""The interface between shards, and its simplest case: one shard alone."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._runtime import Runtime

ONE_PROCESS = Ranks()


class Exchange:
    """Moves data between the host, a shard and its peers. This base class is the lone shard.

    Kernels compute on *local* tensors, which are one shard's view. Stacks keep and return *global* ones. The two
    differ only on a mesh, where a global tensor joins all shards along its first axis.

    A process drives `parts` of the shards, from `first_shard` on, and host arrays have one leading entry for each.
    """

    shards = 1
    parts = 1
    first_shard = 0
    gradient_scale = 1.0
    in_device_order = True  # whether shard `s` is on device `s` of the program
    ranks = ONE_PROCESS

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def on(self, runtime: Runtime) -> "Exchange":
        """The same shards on another device. It raises if they could not reach each other there."""
        return Exchange(runtime)

    def pickled(self) -> object:
        """What a copy or a pickle holds in place of this exchange. `_devices.restore_placement` reads it."""
        return None

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Host arrays of shape `[parts, ...]`, as local tensors of shape `[...]`."""
        return self.runtime.upload([array[0] for array in arrays])

    def replicate(self, tensor: Tensor) -> Tensor:
        """The global form of a local tensor, whole on every device, from where the host can read it."""
        return tensor

    def distribute(self, tensor: Tensor) -> Tensor:
        """Marks a global tensor that has not been computed yet, so that no device ever holds it whole."""
        return tensor

    def to_local(self, tensor: Tensor) -> Tensor:
        return tensor

    def to_global(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Sends run `s` of a local tensor's first axis to shard `s`, and returns the runs received."""
        return tensor

    def gather(self, scalar: Tensor) -> Tensor:
        """A vector with the `scalar` of each process that drives other shards than the rest do."""
        return scalar[None]

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of a global tensor over every shard, as a scalar."""
        return tensor.sum()
