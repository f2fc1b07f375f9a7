"""Registers each kind of device with its runtime, its stores and its kernels, and reads the placement keywords."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._config import TableConfig
from torch_tpu_embed._core.kernels import Kernels
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.scan import Scan
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.store import Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._exchange.group import GroupExchange
from torch_tpu_embed._fused.kernels import FusedKernels
from torch_tpu_embed._plain.kernels import TorchKernels
from torch_tpu_embed._plain.scan import TorchScan
from torch_tpu_embed._plain.store import DenseStore
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._runtime import register_runtime, resolve_runtime, runtime_of
from torch_tpu_embed._xla import adapter, products, sparsecore
from torch_tpu_embed._xla.kernels import XlaKernels
from torch_tpu_embed._xla.mesh import MeshExchange
from torch_tpu_embed._xla.runtime import XlaRuntime
from torch_tpu_embed._xla.scan import XlaScan
from torch_tpu_embed._xla.store import PackedStore, TensorStore

Device = torch.device | str | int | None


class Components(NamedTuple):
    """What a `RowStack` is made of on one kind of device."""

    store: Callable[[StackPlan, Exchange], Store]
    kernels: Callable[[StackPlan, Exchange], Kernels]
    scan: Callable[[Stack, int], Scan]
    # These serve a table with no rule.
    store_over_tensor: Callable[[StackPlan, Tensor], Store]
    kernels_over_tensor: Callable[[StackPlan, Exchange], Kernels]
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.mm


register_runtime("xla", XlaRuntime)
PLAIN = Components(DenseStore.allocate, TorchKernels, TorchScan, DenseStore.over, TorchKernels)
BY_DEVICE_TYPE = {
    "cpu": PLAIN._replace(kernels=FusedKernels),
    "xla": Components(PackedStore, XlaKernels, XlaScan, TensorStore, XlaKernels, products.matmul),
}


def check_tables(tables: Sequence[TableConfig], placement: Placement) -> None:
    """Refuses tables that the chosen backend cannot hold, before any is allocated."""
    if placement.backend == "sparsecore":
        sparsecore.check_tables(tables)


def make_stack(plan: StackPlan, placement: Placement, store: Store | None = None) -> Stack:
    """A stack over `store`, or else with storage of its own, whose contents are unset."""
    if placement.backend == "sparsecore":
        return sparsecore.make_stack(plan, placement.exchange)
    if plan.formula is None:
        weight = torch.zeros(plan.row_map.rows, plan.dim, dtype=plan.dtype, device=placement.runtime.device)
        return stack_over(plan, weight)
    components = BY_DEVICE_TYPE.get(placement.runtime.device.type, PLAIN)
    return RowStack(store or components.store(plan, placement.exchange), components.kernels(plan, placement.exchange))


def stack_over(plan: StackPlan, weight: Tensor) -> RowStack:
    """A stack that looks rows up in a tensor that someone else owns."""
    components = BY_DEVICE_TYPE.get(weight.device.type, PLAIN)
    if plan.dtype != weight.dtype:
        plan = dataclasses.replace(plan, dtype=weight.dtype)
    kernels = components.kernels_over_tensor(plan, Exchange(runtime_of(weight.device)))
    return RowStack(components.store_over_tensor(plan, weight.detach()), kernels)


def make_scan(stack: RowStack, member: int) -> Scan:
    """What scores queries against one table of a stack."""
    return BY_DEVICE_TYPE.get(stack.device.type, PLAIN).scan(stack, member)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of two matrices, at the precision of their dtype or of autocast, in the backward too."""
    return BY_DEVICE_TYPE.get(a.device.type, PLAIN).matmul(a, b)


def place(device: Device, mesh: Any, process_group: Any, gradient_reduction: str, backend: str) -> Placement:
    _checks.choice("gradient_reduction", gradient_reduction, ("mean", "sum"))
    _checks.choice("backend", backend, ("auto", "sparsecore"))
    if mesh is not None and process_group is not None:
        raise ValueError("Pass mesh (one program for all devices) or process_group (one each), not both.")
    device_ids = [] if mesh is None else adapter.mesh_device_ids(mesh)
    if device is None:
        device = _torch_compat.default_device()
        if (mesh is not None or backend == "sparsecore") and device.type != "meta":
            device = "xla"
    runtime = resolve_runtime(device)
    if process_group is not None:
        exchange: Exchange = GroupExchange(runtime, process_group, gradient_reduction)
    else:
        exchange = MeshExchange(runtime, device_ids) if len(device_ids) > 1 else Exchange(runtime)
    return Placement(exchange, backend, mesh is not None or process_group is not None)


def restore_placement(device: torch.device, exchange: Any, backend: str, is_distributed: bool) -> Placement:
    """The placement of a copied or unpickled module. `exchange` is what `Exchange.pickled` gave."""
    runtime = resolve_runtime(device)
    if isinstance(exchange, Exchange):
        return Placement(exchange.on(runtime), backend, is_distributed)
    return Placement(
        Exchange(runtime) if exchange is None else MeshExchange(runtime, exchange), backend, is_distributed
    )
