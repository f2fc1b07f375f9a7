"""Chooses between the real ops and their emulation."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import torch

from torch_tpu_embed._callers import warn
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import RowMap, StackPlan
from torch_tpu_embed._rules import SGD, Adagrad, Formula
from torch_tpu_embed._runtime import resolve_runtime
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.mesh import MeshExchange
from torch_tpu_embed._xla.sparsecore.check import check_ops
from torch_tpu_embed._xla.sparsecore.emulation import Emulation
from torch_tpu_embed._xla.sparsecore.generations import V5P, V6E, Generation, generation_named
from torch_tpu_embed._xla.sparsecore.hardware import Hardware
from torch_tpu_embed._xla.sparsecore.ops import CoreOps
from torch_tpu_embed._xla.sparsecore.stack import SparseCoreStack
from torch_tpu_embed._xla.sparsecore.support import check_every_chip_runs, check_placement

_target = contextvars.ContextVar("target", default=V5P)
_checked: set[object] = set()


def cores_per_chip(generation: str) -> int:
    return generation_named(generation).cores


@contextlib.contextmanager
def compiling_for(generation: str) -> Iterator[None]:
    """Sets the generation of tables on placeholders, and of emulated ones."""
    token = _target.set(generation_named(generation))
    try:
        yield
    finally:
        _target.reset(token)


def _ops_here(exchange: Exchange) -> tuple[Generation, type[CoreOps]]:
    """The ops for this machine's device. It raises if the real ones could not run over `exchange`."""
    if (name := adapter.tpu_generation()) is None:
        return _target.get(), Emulation
    generation = generation_named(name)
    check_every_chip_runs(exchange)
    return generation, Hardware


@functools.cache
def _say_emulated() -> None:
    warn(
        "This device has no SparseCore, so backend='sparsecore' is emulated in ordinary XLA ops. That is for "
        "trying a model out; backend='auto' does less work here."
    )


def make_stack(plan: StackPlan, exchange: Exchange) -> SparseCoreStack:
    """On a TPU, the first stack of each width and rule has the ops checked before it is allocated."""
    check_placement(plan, exchange)
    device = exchange.runtime.device
    if device.type == "meta":
        # It only reserves capacity. What is enough for the fewest cores is enough for any.
        return SparseCoreStack(plan, exchange, V6E, Emulation)
    generation, core_ops = _ops_here(exchange) if exchange.runtime.holds_values else (_target.get(), Hardware)
    stack = SparseCoreStack(plan, exchange, generation, core_ops)
    kind = (core_ops, device, plan.dim, plan.formula)
    if core_ops is Emulation:
        _say_emulated()
    elif exchange.runtime.holds_values and kind not in _checked:
        check_ops(plan, exchange, generation, core_ops)
        _checked.add(kind)
    stack.store.allocate()
    return stack


def self_check(device: torch.device) -> None:
    """The first-use check for both rules, over all devices under SPMD. Off a TPU, both sides are emulated."""
    runtime, count = resolve_runtime(device), adapter.devices_per_program()
    exchange = MeshExchange(runtime, range(count)) if adapter.is_spmd() and count > 1 else Exchange(runtime)
    generation, core_ops = _ops_here(exchange)
    for rule in (SGD(), Adagrad()):
        plan = StackPlan((0,), RowMap((1,)), 20, torch.float32, Formula.of(rule), None)
        check_placement(plan, exchange)
        check_ops(plan, exchange, generation, core_ops)
