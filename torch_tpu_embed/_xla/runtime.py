"""The device interface on XLA."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._callers import warn
from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._runtime import Runtime
from torch_tpu_embed._xla import adapter, ops


def _require_float32() -> None:
    if names := adapter.bfloat16_switches():
        raise RuntimeError(
            f"With {' and '.join(names)} set, torch-xla stores every float32 as bfloat16, but tables need float32 for "
            "their sums and slots. Unset it, and use torch.autocast('xla') or tables of dtype=torch.bfloat16."
        )


class XlaRuntime(Runtime):
    is_lazy = True
    static_shapes = True

    @classmethod
    def resolve(cls, device: torch.device) -> torch.device:
        current = adapter.current_device()  # This also imports torch-xla, which registers the device with torch.
        return current if device.index is None else super().resolve(device)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        _require_float32()
        with super().tracing(), adapter.lazily():
            yield

    def sync(self) -> None:
        adapter.sync(self.device)

    def finish(self) -> None:
        self.sync()
        adapter.package().core.xla_model.wait_device_ops()

    def is_pending(self, tensor: Tensor) -> bool:
        return adapter.is_pending(tensor)

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return adapter.upload(arrays, self.device)

    def row_range(self, start: int, stop: int) -> Tensor:
        return ops.row_range(torch.zeros((), dtype=torch.float32, device=self.device), start=start, stop=stop)[0]

    def replica_count(self) -> int:
        return max(super().replica_count(), adapter.replica_count())

    @classmethod
    def host_count(cls) -> int:
        return adapter.spmd_host_count()

    def may_sync(self) -> bool:
        return adapter.may_sync()

    def exempt_from_replication(self, is_own: Callable[[Tensor], bool]) -> None:
        adapter.exempt_from_replication(is_own)

    def connect(self, group: Any, ranks: Ranks) -> Callable[[Tensor], Tensor]:
        if adapter.is_spmd() or adapter.replica_count() != ranks.size:
            raise ValueError(
                f"On XLA, process_group must have one rank for each replica, but it has {ranks.size} ranks for "
                f"{adapter.replica_count()}. Start them with torch_xla.launch, or under SPMD pass mesh instead."
            )
        return functools.partial(adapter.replica_all_to_all, replicas=ranks.gather(adapter.replica_ordinal()))

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, distribute: Callable[[Tensor], Tensor]) -> Tensor:
        """Zeros in device memory. `distribute` shards them before any device holds them."""
        _require_float32()
        if self.device != (current := adapter.current_device()):
            warn(
                f"A table is on {self.device}, but torch_xla.sync() runs only the graph of the current device, "
                f"{current}, so every step would compile. Call torch_xla.device({self.device.index}) first."
            )
        tensor = distribute(torch.zeros(shape, dtype=dtype, device=self.device))
        self.sync()
        return tensor


class PlaceholderRuntime(XlaRuntime):
    """An XLA device whose tables take no memory. Their steps can be traced and compiled, but not run."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.holds_values = False

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, distribute: Callable[[Tensor], Tensor]) -> Tensor:
        return distribute(adapter.placeholder(shape, dtype).view(shape))  # A bare placeholder cannot be sharded.
