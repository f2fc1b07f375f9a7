"""The devices and processes that a script runs on."""

import importlib.util
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from training.errors import UserError
from training.ranks import ALONE, Ranks, connect, torchrun_size
from training.rows import Rows, pad, take


@dataclass(frozen=True)
class Runtime:
    """At most one of `mesh` and `group` shards the tables and the batches.

    Attributes:
        mesh: XLA's devices on all hosts. Every rank feeds it the whole batch.
        group: The ranks of the plain backend. Each computes on its own share of a batch.
    """

    device: torch.device
    description: str
    mesh: Any = None
    group: Any = None
    ranks: Ranks = ALONE

    def share(self, rows: Rows, batch_size: int) -> Rows:
        """This rank's samples of a batch, which is first padded so that all shares of all batches are alike."""
        if self.group is None:
            return pad(rows, batch_size)
        size = -(-batch_size // self.ranks.size)
        return pad(take(rows, slice(size * self.ranks.rank, size * (self.ranks.rank + 1))), size)

    def total(self, value: float) -> float:
        """The sum of a value over the shares."""
        if self.group is None:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.group)
        return tensor.item()

    def upload(self, column: np.ndarray) -> Tensor:
        """One column of a batch on the device, with its samples spread over the mesh."""
        tensor = torch.from_numpy(column).to(self.device)
        if self.mesh is not None:
            import torch_xla.distributed.spmd as xs

            xs.mark_sharding(tensor, self.mesh, ("data", *[None] * (tensor.ndim - 1)))
        return tensor

    def download(self, tensor: Tensor) -> np.ndarray:
        """Ends the step, and brings its result for the whole batch to the host."""
        if self.group is not None:
            shares = [torch.empty_like(tensor) for _ in range(self.ranks.size)]
            dist.all_gather(shares, tensor.contiguous(), self.group)
            tensor = torch.cat(shares)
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
    """The runtime for `device`: "xla", "cpu", or "auto" for XLA if it is installed and can span the processes.

    torch-xla chooses among its own devices: PJRT_DEVICE if set, else a TPU if the PCI bus has one, else the CPU.
    With `shard`, this process joins the others of a torchrun job or of a TPU slice.
    """
    if device == "cpu":
        return _plain(shard)
    if importlib.util.find_spec("torch_xla") is None:
        if device == "xla":
            raise UserError("--device=xla needs torch-xla. Install the `xla` or `tpu` extra, or pass --device=cpu.")
        return _plain(shard, ", since torch-xla is not installed")

    import torch_xla.runtime as xr

    if shard and torchrun_size() > 1:
        if xr.device_type() == "CPU":
            if device == "xla":
                raise UserError("XLA's CPU device cannot span torchrun's processes. Pass --device=cpu.")
            return _plain(shard, ", since XLA's CPU device cannot span them")
        if int(os.environ["LOCAL_WORLD_SIZE"]) > 1:
            raise UserError("One process drives all chips of a host. Start the script once on each, without torchrun.")
    return _xla(shard)


def _plain(shard: bool, reason: str = "") -> Runtime:
    if not shard or torchrun_size() == 1:
        return Runtime(torch.device("cpu"), f"the plain CPU backend{reason}")
    ranks = connect("env://")
    description = f"the plain CPU backend in {ranks.size} processes{reason}"
    return Runtime(torch.device("cpu"), description, group=dist.group.WORLD, ranks=ranks)


def _xla(shard: bool) -> Runtime:
    import torch_xla
    import torch_xla.distributed.spmd as xs
    import torch_xla.distributed.xla_backend  # registers xla://
    import torch_xla.runtime as xr

    kind, devices = xr.device_type(), xr.global_runtime_device_count()
    if devices == 1 or not shard:
        return Runtime(torch_xla.device(), f"XLA's {kind} device")
    xr.use_spmd()  # first, so that xla:// counts hosts and not chips
    ranks = connect("env://" if torchrun_size() > 1 else "xla://") if xr.process_count() > 1 else ALONE
    mesh = xs.Mesh(np.arange(devices), (devices,), ("data",))
    hosts = f" on {ranks.size} hosts" if ranks.size > 1 else ""
    description = f"{devices} of XLA's {kind} devices{hosts}, with the tables sharded over them"
    return Runtime(torch_xla.device(), description, mesh, ranks=ranks)
