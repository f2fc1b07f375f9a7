"""The device that a script runs on."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from training.errors import UserError


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    description: str
    mesh: Any = None

    def upload(self, column: np.ndarray) -> Tensor:
        """One column of a batch on the device, with its samples spread over the mesh."""
        tensor = torch.from_numpy(column).to(self.device)
        if self.mesh is not None:
            import torch_xla.distributed.spmd as xs

            xs.mark_sharding(tensor, self.mesh, ("data", *[None] * (tensor.ndim - 1)))
        return tensor

    def download(self, tensor: Tensor) -> np.ndarray:
        """Ends the step, and brings its result to the host."""
        if self.mesh is not None:
            import torch_xla.distributed.spmd as xs

            # Gathered within the step: `.cpu()` of a sharded tensor compiles on every call.
            xs.mark_sharding(tensor, self.mesh, (None,) * tensor.ndim)
        self.end_step()
        return tensor.cpu().numpy()

    def end_step(self) -> None:
        """Runs what XLA has traced since the last call."""
        if self.device.type == "xla":
            import torch_xla

            torch_xla.sync()


def start(device: str, *, shard: bool) -> Runtime:
    """The runtime for `device`: "xla", "cpu", or "auto" for XLA if it is installed.

    torch-xla chooses among its own devices: PJRT_DEVICE if set, else a TPU if the PCI bus has one, else the CPU.
    """
    if device == "cpu":
        return Runtime(torch.device("cpu"), "the plain CPU backend")
    if importlib.util.find_spec("torch_xla") is None:
        if device == "xla":
            raise UserError("--device=xla needs torch-xla. Install the `xla` or `tpu` extra, or pass --device=cpu.")
        return Runtime(torch.device("cpu"), "the plain CPU backend, since torch-xla is not installed")

    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    kind, devices = xr.device_type(), xr.global_runtime_device_count()
    if devices == 1 or not shard:
        return Runtime(torch_xla.device(), f"XLA's {kind} device")
    xr.use_spmd()
    mesh = xs.Mesh(np.arange(devices), (devices,), ("data",))
    return Runtime(torch_xla.device(), f"{devices} of XLA's {kind} devices, with the tables sharded over them", mesh)
