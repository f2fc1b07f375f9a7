"""Shards on the devices of an SPMD mesh.

Shards compute in a manual region: left to itself, the partitioner gathers a whole table once ids are many.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._runtime import Runtime
from torch_tpu_embed._spans import span
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.runtime import XlaRuntime


class MeshExchange(Exchange):
    """Every process sees the global batch and drives all shards, so processes have nothing to agree on."""

    def __init__(self, runtime: Runtime, device_ids: Sequence[int]) -> None:
        if runtime.holds_values and not isinstance(runtime, XlaRuntime):
            raise ValueError(
                f"Tables on a mesh live on 'xla', not on '{runtime.device}'. To use them elsewhere, save them and "
                "load them into a module without a mesh."
            )
        super().__init__(runtime)
        self._device_ids, self._mesh = list(device_ids), adapter.row_mesh(device_ids)
        self.shards = self.parts = len(device_ids)
        self.in_device_order = self._device_ids == list(range(self.shards))

    def on(self, runtime: Runtime) -> "MeshExchange":
        return MeshExchange(runtime, self._device_ids)

    def pickled(self) -> list[int]:
        return self._device_ids

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        joined = [array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]) for array in arrays]
        return [self.to_local(tensor) for tensor in adapter.upload(joined, self.runtime.device, self._mesh)]

    def replicate(self, tensor: Tensor) -> Tensor:
        whole = self.to_global(tensor).unsqueeze(0)
        adapter.mark_sharding(whole, self._mesh, (None,) * whole.ndim)
        return whole

    def distribute(self, tensor: Tensor) -> Tensor:
        adapter.mark_sharding(tensor, self._mesh, adapter.by_rows(tensor))
        return tensor

    def to_local(self, tensor: Tensor) -> Tensor:
        return adapter.to_shard(tensor, self._mesh)

    def to_global(self, tensor: Tensor) -> Tensor:
        return adapter.from_shards(tensor, self._mesh)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        # torch-xla's own all-to-all crosses replicas, not partitions. Resharding a transpose compiles to one.
        with span("exchange"):
            runs = tensor.reshape(1, self.shards, tensor.shape[0] // self.shards, *tensor.shape[1:])
            return self.to_local(self.to_global(runs).transpose(0, 1)).reshape(tensor.shape)
