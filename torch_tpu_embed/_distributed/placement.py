"""The placement keywords that every module takes."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from torch_tpu_embed import _checks, _xla
from torch_tpu_embed._distributed.exchange import ALONE, Exchange
from torch_tpu_embed._distributed.group import GroupExchange
from torch_tpu_embed._distributed.mesh import MeshExchange

Device = torch.device | str | int | None


@dataclass(frozen=True)
class Placement:
    device: torch.device
    exchange: Exchange = ALONE
    backend: str = "auto"
    is_distributed: bool = False  # whether the user gave a mesh or a group, be it of one device

    def check_replicas(self) -> None:
        """Refuses to update tables of which each replica has its own unsynchronised copy."""
        if self.is_distributed:
            return
        replicas = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if self.device.type == "xla":
            replicas = max(replicas, _xla.replica_count())
        if replicas > 1:
            raise RuntimeError(
                f"There are {replicas} replicas, but these tables have neither process_group nor mesh, so each "
                "replica's copy would drift apart. Pass process_group=torch.distributed.group.WORLD, or a "
                "group of one rank if separate tables are meant."
            )


def place(device: Device, mesh: Any, process_group: Any, gradient_reduction: str, backend: str) -> Placement:
    _checks.choice("gradient_reduction", gradient_reduction, ("mean", "sum"))
    _checks.choice("backend", backend, ("auto", "sparsecore"))
    if mesh is not None and process_group is not None:
        raise ValueError("Pass mesh (one program for all devices) or process_group (one each), not both.")
    exchange = ALONE
    if mesh is not None and (flat := _xla.flat_mesh(mesh)).size() > 1:
        exchange = MeshExchange(flat)
    elif process_group is not None:
        exchange = GroupExchange(process_group, gradient_reduction)
    if device is None:
        device = torch.get_default_device()
        if (mesh is not None or backend == "sparsecore") and device.type != "meta":
            device = "xla"
    return Placement(resolve_device(device), exchange, backend, mesh is not None or process_group is not None)


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device that a tensor made on `device` reports, index included."""
    device = torch.device(device)
    if device.type == "xla" and device.index is None:
        return _xla.current_device()
    return torch.empty(0, device=device).device
