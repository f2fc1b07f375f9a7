"""Tensors whose first size is known only on the device, and the checks that wait for those sizes."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import torch

MAX_ROWS = 2**31 - 1


class ShapeMismatchError(ValueError, RuntimeError):
    """Two sizes that depend on data had to be equal, and were not.

    It is a `RuntimeError`, like PyTorch's broadcasting error, and a `ValueError`, as the input is at fault.
    """


@dataclasses.dataclass(frozen=True)
class Check:
    """Raise `error(value, expected)` unless the two are equal once they have been computed."""

    value: torch.Tensor
    expected: torch.Tensor | int
    error: Callable[[int, int], Exception]


# The checks of the `shape_checked` call in progress.
pending_checks: contextvars.ContextVar[list[Check] | None] = contextvars.ContextVar("checks", default=None)


def defer(check: Check) -> None:
    checks = pending_checks.get()
    assert checks is not None
    checks.append(check)


class Padded(torch.Tensor):
    """Stands in for a tensor whose rows are the first `count` of `rows`. It holds no data of its own.

    `rows` has at least one row. Its padding is arbitrary, so rules read it through `filled`.
    """

    rows: torch.Tensor
    count: torch.Tensor

    @staticmethod
    def of(rows: torch.Tensor, count: torch.Tensor) -> "Padded":
        padded = torch.Tensor._make_subclass(Padded, torch.empty(0, device="meta"))
        padded.rows, padded.count = rows, count
        return padded

    def with_rows(self, rows: torch.Tensor) -> "Padded":
        return Padded.of(rows, self.count)

    def live(self) -> torch.Tensor:
        """A mask of the true rows, which broadcasts against `rows`."""
        return live_mask(self.rows, self.count)

    def filled(self, value: float) -> torch.Tensor:
        """`rows` with `value` as padding. No gradient, not even NaN, flows back into the padding."""
        return fill_padding(self.rows, self.count, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.rows.dtype} tensor padded to {list(self.rows.shape)}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(
            "a padded tensor was used outside its shape_checked call; "
            "return it from the function, alone or in a tuple, list or dict"
        )


def positions(rows: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(rows), dtype=torch.int32, device=rows.device)


def live_mask(rows: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return (positions(rows) < count).reshape(-1, *[1] * (rows.dim() - 1))


def fill_padding(rows: torch.Tensor, count: torch.Tensor, value: float) -> torch.Tensor:
    filler = torch.full((), value, dtype=rows.dtype, device=rows.device)
    return torch.where(live_mask(rows, count), rows, filler)


def as_padded(tensor: torch.Tensor) -> Padded:
    """Treat a tensor of rank 1 or more as padded, whether or not it is."""
    if isinstance(tensor, Padded):
        return tensor
    if len(tensor) > MAX_ROWS:
        raise ValueError(f"shape_checked handles up to {MAX_ROWS} rows, got {len(tensor)}; split the input")
    count = torch.full((), len(tensor), dtype=torch.int32, device=tensor.device)
    if len(tensor) == 0:
        tensor = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])
    return Padded.of(tensor, count)


def rows_of(value: Any) -> Any:
    return value.rows if isinstance(value, Padded) else value


def require_same_count(op: str, first: Padded, other: Padded) -> None:
    def error(a: int, b: int) -> Exception:
        return ShapeMismatchError(f"the operands of {op} have different sizes: {a} and {b} rows")

    if first.count is not other.count:
        defer(Check(first.count, other.count, error))


def refuse(op: str, detail: str = "on a tensor whose size depends on data") -> NoReturn:
    raise NotImplementedError(
        f"shape_checked has no rule for {op} {detail}; return the tensor and apply {op} outside the function"
    )
