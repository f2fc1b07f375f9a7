"""The device interface: when work runs, how arrays get to a device, and whether shapes may change."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torch_tpu_embed._torch_compat import Function, inference_mode, without_autocast


class Runtime:
    """One device. This base class serves those that run each op at once, such as the CPU and CUDA.

    A device that differs has a subclass, which `_devices.py` registers.
    """

    is_lazy = False  # Ops are traced and run at a sync, so reading a value on the host would cut the graph.
    static_shapes = False  # Each new shape compiles, so data is padded to a capacity.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.holds_values = device.type != "meta"

    @classmethod
    def resolve(cls, device: torch.device) -> torch.device:
        """The device that a tensor made on `device` reports, index included."""
        return torch.empty(0, device=device).device

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """A context that runs or traces the library's ops as they are written, whatever modes the caller is in."""
        autocasts = self.device.type != "meta" and torch.is_autocast_enabled(self.device.type)
        if autocasts or torch.is_inference_mode_enabled():
            return self._without_modes()
        # Each table enters this three times in a step, so the usual cases are kept short.
        return torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext()

    @contextlib.contextmanager
    def _without_modes(self) -> Iterator[None]:
        ordinary = inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
        with ordinary, torch.no_grad(), without_autocast():
            yield

    def sync(self) -> None:
        """Runs all that has been traced."""

    def finish(self) -> None:
        """Waits until the device has done all that it was given, as a timing must."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def is_pending(self, tensor: Tensor) -> bool:
        """Whether reading `tensor` would have to run a graph."""
        return False

    def sync_if_pending(self, tensors: Iterable[Tensor]) -> None:
        """Runs a pending step by itself, so that its graph is the one that every other step uses."""
        if self.is_lazy and any(map(self.is_pending, tensors)):
            self.sync()

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Host arrays as tensors on the device. They may share the arrays' memory."""
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def row_range(self, start: int, stop: int) -> Tensor:
        """Consecutive int32 numbers."""
        return torch.arange(start, stop, dtype=torch.int32, device=self.device)

    def replica_count(self) -> int:
        """How many copies of the training program are running."""
        return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1

    @classmethod
    def host_count(cls) -> int:
        """How many processes drive one program together, each of which must then make the same calls."""
        return 1

    def may_sync(self) -> bool:
        """It is false inside a step that must be one graph."""
        return True

    def exempt_from_replication(self, is_own: Callable[[Tensor], bool]) -> None:
        """Keeps the device's data-parallel helpers from averaging or broadcasting the tensors that `is_own` marks."""

    def exchanges_over_gloo(self, group: Any) -> bool:
        """Whether all-to-alls take the library's own gloo group, where their order among DDP's reductions is free.

        A second NCCL group would not free it: NCCL needs one order of collectives across all of its groups.
        """
        return self.device.type == "cpu" or group.name() == "gloo"

    def connect(self, group: Any, ranks: Any) -> Callable[[Tensor], Tensor]:
        """The all-to-all of this device's tensors within a process group, whose `Ranks` are given.

        Every rank must call. It raises if the group's devices cannot reach each other.
        """
        is_over_gloo = self.exchanges_over_gloo(group)

        def all_to_all(tensor: Tensor) -> Tensor:
            transport = ranks.gloo if is_over_gloo else group  # A lasting reference would keep it from closing.
            received = torch.empty_like(tensor, memory_format=torch.contiguous_format)
            transport.alltoall_base(received, tensor.contiguous(), [], [], dist.AllToAllOptions()).wait()
            return received

        return all_to_all


def without_gradients(function: Function) -> Function:
    """Runs each call under `no_grad` and outside inference mode. Ctrl-C cannot leave either change in force."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with inference_mode(False):
            torch.set_grad_enabled(False)
            return function(*args, **kwargs)

    return cast(Function, call)


def outside_inference_mode(function: Function) -> Function:
    """Turns inference mode into `no_grad` for each call.

    A tensor from inference mode cannot join a later training step, nor on XLA be a view of an ordinary one.
    """
    ordinary = without_gradients(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (ordinary if torch.is_inference_mode_enabled() else function)(*args, **kwargs)

    return cast(Function, call)


_RUNTIMES: dict[str, type[Runtime]] = {}


def register_runtime(device_type: str, runtime: type[Runtime]) -> None:
    _RUNTIMES[device_type] = runtime


def resolve_runtime(device: torch.device | str | int) -> Runtime:
    """The runtime of a device as a user names it."""
    device = torch.device(device)
    return runtime_of(_RUNTIMES.get(device.type, Runtime).resolve(device))


@functools.cache
def runtime_of(device: torch.device) -> Runtime:
    """The runtime of a tensor's device."""
    return _RUNTIMES.get(device.type, Runtime)(device)


def host_count() -> int:
    return max((runtime.host_count() for runtime in _RUNTIMES.values()), default=1)


def sync_devices_of(tensors: Iterable[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors}:
        runtime_of(device).sync()
