"""One merged update of every table that has gradients, for the optimizer and for `apply_gradients`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._backends.base import Backend, Contribution
from torch_tpu_embed._engine.autograd import device_work
from torch_tpu_embed._engine.engine import Engine, Lookup
from torch_tpu_embed._engine.handle import Handle
from torch_tpu_embed._engine.pending import Pending, merge


class _Rates:
    """The learning rates of one step. A callable that tables share is called once."""

    def __init__(self) -> None:
        self._called: dict[int, float] = {}
        self._shown: list[tuple[Handle, float]] = []

    def of(self, handle: Handle) -> float:
        assert handle.rule is not None
        schedule, rate = handle.rule.learning_rate, handle.group["lr"]
        if callable(schedule):
            if rate != handle.last_called_rate:
                raise RuntimeError(
                    f"Table {handle.name!r} has a callable learning rate, which overrides the 'lr' of {rate} "
                    "that its group was given. Use either the callable, or a number and a scheduler."
                )
            if id(schedule) not in self._called:
                self._called[id(schedule)] = _number(handle, schedule())
            rate = self._called[id(schedule)]
            self._shown.append((handle, rate))
        rate = _number(handle, rate)
        handle.rule._check_rate(rate)
        return rate

    def show(self) -> None:
        """Puts the called rates into their groups, for loggers."""
        for handle, rate in self._shown:
            handle.group["lr"] = handle.last_called_rate = rate


def _number(handle: Handle, rate: Any) -> float:
    if type(rate) is float and math.isfinite(rate):
        return rate
    rate = rate.item() if isinstance(rate, Tensor | np.ndarray) else rate
    return _checks.finite(f"The learning rate of table {handle.name!r}", rate)


class _Job(NamedTuple):
    backend: Backend
    merged: Callable[[], Any]
    rates: np.ndarray


class Step:
    """Gathers and checks updates first, so that one that is refused leaves every table unchanged."""

    def __init__(self) -> None:
        self._rates = _Rates()
        self._jobs: list[_Job] = []
        self._engines: list[Engine] = []
        self._consumed: list[Pending] = []

    def add_pending(self, engine: Engine) -> None:
        """The gradients that autograd has left."""
        if engine.deferred.any_overdue:
            engine.placement.exchange.agree((), engine.deferred.take_overdue_error())
        self._engines.append(engine)
        for number, backend in engine.backends.items():
            pending = engine.pending[number]
            self._consumed.append(pending)
            if members := pending.trainable_members():
                self._add(engine, backend, members, pending.contributions, pending.merged)

    def add_lookups(self, engine: Engine, lookups: Sequence[Lookup], gradients: Sequence[Tensor | None]) -> None:
        """The gradients of one batch's activations."""
        for number, backend in engine.backends.items():
            handles = [engine.handles[table] for table in backend.stack.tables]
            if members := frozenset(m for m, handle in enumerate(handles) if handle.parameter.requires_grad):
                own = [engine.contribution(number, lookups[number], gradients, members)]
                self._add(engine, backend, members, own, lambda backend, own=own: merge(backend, own, {}))  # type: ignore[misc]

    def _add(
        self,
        engine: Engine,
        backend: Backend,
        members: frozenset[int],
        contributions: Sequence[Contribution],
        merged: Callable[[Backend], Any],
    ) -> None:
        engine.placement.check_replicas()
        by_member = {m: self._rates.of(engine.handles[backend.stack.tables[m]]) for m in sorted(members)}
        spare = by_member[min(members)]  # for tables that do not step
        rates = np.array([by_member.get(m, spare) for m in range(len(backend.stack.tables))], np.float32)
        backend.check_update(contributions, rates)
        self._jobs.append(_Job(backend, lambda: merged(backend), rates))

    def apply(self) -> None:
        for backend, merged, rates in self._jobs:
            with device_work(backend.device):
                backend.update(merged(), rates)
        self._rates.show()
        for pending in self._consumed:
            pending.clear()
        for engine in self._engines:
            engine.deferred.note_step()


def clip_gradients(engines: Sequence[Engine], dense: Sequence[Tensor], max_norm: float) -> Tensor:
    """Scales the row gradients and the `dense` ones to a joint norm of at most `max_norm`; returns the old."""
    stacks, squares = [], [_squared_norm(gradient) for gradient in dense]
    for engine in engines:
        for number, backend in engine.backends.items():
            if members := engine.pending[number].trainable_members():
                with device_work(backend.device):
                    merged = engine.pending[number].merged(backend)
                    squares.append(backend.squared_norm(merged))
                stacks.append((engine.pending[number], backend, members, merged))
    if not squares:
        return torch.tensor(0.0)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for pending, backend, members, merged in stacks:
        pending.replace([backend.scaled(gradient, factor) for gradient in merged], members)
    for gradient in dense:
        gradient.mul_(factor.to(gradient.device))
    return norm


def _squared_norm(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values.abs().float().square().sum()
