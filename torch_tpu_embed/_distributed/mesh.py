"""Shards on the devices of an SPMD mesh.

Shards compute in a manual region: left to itself, the partitioner gathers a whole table once ids are many.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._distributed.exchange import Exchange


class MeshExchange(Exchange):
    """Every process sees the global batch and drives all shards, so processes have nothing to agree on."""

    def __init__(self, flat_mesh: Any) -> None:
        self._mesh = flat_mesh
        self.shards = self.parts = int(self._mesh.size())
        self.in_device_order = list(flat_mesh.device_ids) == list(range(self.shards))

    def check_device(self, device: torch.device) -> None:
        if device.type not in ("xla", "meta"):
            raise ValueError(
                f"Tables on a mesh live on 'xla', not on '{device}'. To use them elsewhere, save them and load "
                "them into a module without a mesh."
            )

    def upload(self, arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
        joined = [array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]) for array in arrays]
        return [self.local(tensor) for tensor in _xla.upload(joined, device, self._mesh)]

    def replicate(self, tensor: Tensor) -> Tensor:
        whole = self.joined(tensor).unsqueeze(0)
        _xla.mark_sharding(whole, self._mesh, (None,) * whole.ndim)
        return whole

    def distribute(self, tensor: Tensor) -> Tensor:
        _xla.mark_sharding(tensor, self._mesh, _xla.by_rows(tensor))
        return tensor

    def local(self, tensor: Tensor) -> Tensor:
        return _xla.to_shard(tensor, self._mesh)

    def joined(self, tensor: Tensor) -> Tensor:
        return _xla.from_shards(tensor, self._mesh)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        # torch-xla's own all-to-all crosses replicas, not partitions. Resharding a transpose compiles to one.
        runs = tensor.reshape(1, self.shards, tensor.shape[0] // self.shards, *tensor.shape[1:])
        return self.local(self.joined(runs).transpose(0, 1)).reshape(tensor.shape)
