"""Checks on ids that are already on a lazy device, which report without splitting the step's graph."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed._callers import warn
from torch_tpu_embed._inputs import errors
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._runtime import runtime_of

_ZEROS = "This was an earlier lookup of device ids; the entry read zeros."


class _Check(NamedTuple):
    report: Tensor  # int64: whether an entry is bad, and then the first one's details
    make_error: Callable[..., Exception]
    outcome: str


class DeviceChecks:
    """Each `valid_` method marks what is valid, and keeps a report that is read once the graph has run."""

    def __init__(self) -> None:
        self._checks: list[_Check] = []
        self.overdue: list[_Check] = []  # of steps that have been taken
        self._shapes: dict[object, set[object]] | None = {}

    def __bool__(self) -> bool:
        return bool(self._checks or self.overdue)

    def add(self, bad: Tensor, make_error: Callable[..., Exception], *details: Tensor, outcome: str = _ZEROS) -> None:
        """Keeps `make_error` of the first `bad` entry's details. `outcome` tells the user what became of the entry."""
        if count := bad.shape[0]:
            entries = torch.arange(count, dtype=torch.int32, device=bad.device)
            first = entries == entries.masked_fill(~bad, count).amin(0)
            columns = torch.stack([torch.ones_like(entries).long(), *(detail.long() for detail in details)])
            self._checks.append(_Check((columns * first).sum(1), make_error, outcome))
        else:  # Every process must have checks to agree on, even one with no ids.
            self._checks.append(_Check(torch.zeros(1, device="cpu"), make_error, outcome))

    def valid_ids(self, feature: Feature, ids: Tensor, samples: Tensor) -> Tensor:
        size = feature.vocabulary_size
        bad = (ids < 0) | (ids >= size)
        subject, table = feature.subject, feature.table_name
        self.add(bad, lambda sample, value: errors.invalid_id(subject, sample, value, table, size), samples, ids)
        return ~bad

    def valid_weights(self, feature: Feature, weights: Tensor, samples: Tensor) -> Tensor:
        valid = weights.detach().abs() < torch.inf
        self.add(~valid, lambda sample: errors.invalid_weight(feature.subject, sample, "not finite"), samples)
        return valid

    def valid_offsets(self, feature: Feature, offsets: Tensor, count: int, ends_at_count: bool) -> Tensor:
        """A scalar: whether the offsets divide `count` ids into bags."""
        index = torch.arange(offsets.shape[0], device=offsets.device)
        bad = (offsets < torch.cat([offsets[:1], offsets[:-1]])) | (offsets > count)
        bad |= (index == 0) & (offsets != 0)
        if ends_at_count:
            bad |= (index == offsets.shape[0] - 1) & (offsets != count)
        self.add(
            bad,
            lambda at, value: errors.invalid_splits(feature.subject, "offsets", at, value, count),
            index,
            offsets,
        )
        return ~bad.any()

    def take_error(self) -> Exception | None:
        """The first failure among the checks that have run."""
        if not self:
            return None
        done = [not runtime_of(check.report.device).is_pending(check.report) for check in self.overdue + self._checks]
        return self._take(done)

    def take_overdue_error(self) -> Exception | None:
        """The first failure among the checks of earlier steps, which run if need be. A step's own do not stop it."""
        return self._take([True] * len(self.overdue) + [False] * len(self._checks))

    def note_step(self) -> None:
        self.overdue, self._checks = self.overdue + self._checks, []

    def _take(self, taken_now: list[bool]) -> Exception | None:
        checks, overdue = self.overdue + self._checks, len(self.overdue)
        self.overdue = [check for check, taken in zip(checks[:overdue], taken_now) if not taken]
        self._checks = [check for check, taken in zip(checks[overdue:], taken_now[overdue:]) if not taken]
        for check in itertools.compress(checks, taken_now):
            failed, *details = check.report.cpu().tolist()
            if failed:
                error = check.make_error(*details)
                return type(error)(f"{error} {check.outcome}")
        return None

    def note_shape(self, shape: tuple[int, ...], bags: int | None) -> None:
        """Warns once about ids whose shape keeps changing. Two shapes are a batch and a last batch."""
        if self._shapes is None:
            return
        seen = self._shapes.setdefault(len(shape), set())
        lengths = self._shapes.setdefault(("bags", bags), set())
        seen.add(shape)
        lengths.add(shape if bags is not None else None)
        if len(seen) > 2 or len(lengths) > 1:
            self._shapes = None
            warn(
                "Ids on an XLA device have changed length, and XLA compiles anew for each shape. Pad them to a "
                "fixed shape, or leave them on the host, where the table pads them for you."
            )
