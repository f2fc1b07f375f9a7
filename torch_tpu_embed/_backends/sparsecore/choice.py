"""Chooses between the real ops and their emulation."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator

import numpy as np
import torch

from torch_tpu_embed import _xla
from torch_tpu_embed._backends.sparsecore.backend import SparseCoreBackend
from torch_tpu_embed._backends.sparsecore.check import check_kernels
from torch_tpu_embed._backends.sparsecore.emulation import Emulation
from torch_tpu_embed._backends.sparsecore.generations import V5P, V6E, Generation, generation_named
from torch_tpu_embed._backends.sparsecore.hardware import Hardware
from torch_tpu_embed._backends.sparsecore.kernels import Kernels
from torch_tpu_embed._backends.sparsecore.support import check_placement
from torch_tpu_embed._distributed.placement import Placement, place
from torch_tpu_embed._plan import RowMap, Stack
from torch_tpu_embed._rules import SGD, Adagrad

_target = contextvars.ContextVar("target", default=V5P)
_checked: set[object] = set()


def cores_per_chip(generation: str) -> int:
    return generation_named(generation).cores


@contextlib.contextmanager
def compiling_for(generation: str) -> Iterator[None]:
    """Sets the generation of abstract tables, and of emulated ones."""
    token = _target.set(generation_named(generation))
    try:
        yield
    finally:
        _target.reset(token)


def _ops_here() -> tuple[Generation, type[Kernels]]:
    name = _xla.tpu_generation()
    return (_target.get(), Emulation) if name is None else (generation_named(name), Hardware)


def is_emulated(device: torch.device) -> bool:
    return device.type != "xla" or _xla.tpu_generation() is None


@functools.cache
def _say_emulated() -> None:
    warnings.warn(
        "This device has no SparseCore, so backend='sparsecore' is emulated in ordinary XLA ops. That is for "
        "trying a model out; backend='auto' does less work here.",
        stacklevel=2,
    )


def make_backend(stack: Stack, placement: Placement, *, abstract: bool) -> SparseCoreBackend:
    """On a TPU, the first stack of each width and rule has the ops checked before it is allocated."""
    check_placement(stack, placement)
    exchange, device = placement.exchange, placement.device
    if device.type == "meta":
        # It only reserves capacity. What is enough for the fewest cores is enough for any.
        return SparseCoreBackend(stack, exchange, device, V6E, Emulation)
    if abstract:
        return SparseCoreBackend(stack, exchange, device, _target.get(), Hardware).allocate(abstract=True)
    generation, kernels = _ops_here()
    backend = SparseCoreBackend(stack, exchange, device, generation, kernels)
    assert stack.rule is not None
    kind = (kernels, device, stack.dim, stack.rule._without_rate())
    if kernels is Emulation:
        _say_emulated()
    elif kind not in _checked:
        check_kernels(stack, exchange, device, generation, kernels)
        _checked.add(kind)
    return backend.allocate()


def self_check(device: torch.device) -> None:
    """The first-use check for both rules, over all devices under SPMD. Off a TPU, both sides are emulated."""
    generation, kernels = _ops_here()
    mesh = None
    if _xla.is_spmd():
        count = _xla.devices_per_program()
        mesh = _xla.package().distributed.spmd.Mesh(np.arange(count), (count,))
    placement = place(device, mesh, None, "mean", "sparsecore")
    for rule in (SGD(), Adagrad()):
        stack = Stack((0,), RowMap((1,)), 20, torch.float32, rule, None)
        check_placement(stack, placement)
        check_kernels(stack, placement.exchange, placement.device, generation, kernels)
