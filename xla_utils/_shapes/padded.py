"""Tensors whose first size is known only on the device, and the checks that wait for those sizes."""

import contextvars
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

MAX_ROWS = 2**31 - 1


class ShapeMismatchError(ValueError, RuntimeError):
    """Two sizes that depend on data had to be equal, and were not.

    It is a `RuntimeError`, like PyTorch's broadcasting error, and a `ValueError`, as the input is at fault.
    `shape_checked` raises it, with a message as its one argument.

    Example:
        >>> import xla_utils as xu
        >>> xu.shape_checked(lambda x: x[x > 0] + x[x > 1])(torch.tensor([1, 2, 3]))
        Traceback (most recent call last):
        xla_utils._shapes.padded.ShapeMismatchError: the operands of add have different sizes: 3 and 2 rows
    """


@dataclasses.dataclass(frozen=True)
class Check:
    """Once `sizes` have been computed, raise `error(*sizes)` unless `holds(*sizes)`."""

    sizes: Sequence[torch.Tensor | int]
    error: Callable[..., Exception]
    holds: Callable[..., bool] = operator.eq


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
    is_aliased = False  # whether eager PyTorch would share its storage with another tensor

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

    def repeating(self) -> torch.Tensor:
        """`rows` with the first as padding, or zeros if none is true: valid wherever the true rows are."""
        rows = self.filled(0)
        return torch.where(self.live(), rows, rows[:1].detach())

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
        defer(Check((first.count, other.count), error))


def align(op: str, tensors: Sequence[torch.Tensor]) -> list[Padded]:
    """Tensors that must have equally many rows, with one count and equally much padding."""
    operands = [as_padded(tensor) for tensor in tensors]
    first = next((tensor for tensor in tensors if isinstance(tensor, Padded)), operands[0])
    for operand in operands:
        require_same_count(op, first, operand)
    bound = min(len(operand.rows) for operand in operands)
    return [first.with_rows(operand.rows[:bound]) for operand in operands]


def overwrite(op: str, target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Finish an in-place operator, given its result."""
    if not isinstance(target, Padded):
        return target.copy_(value)
    if target.is_aliased:
        refuse(op, "in place, on a view of a tensor whose size depends on data, or its base (clone it first)")
    if target.rows.requires_grad and not torch.is_grad_enabled():
        refuse(op, "in place under no_grad, on a tensor whose size depends on data")
    target.rows = rows_of(value).to(target.rows.dtype)
    return target


def mark_aliased(*tensors: Any) -> None:
    """Padded tensors share no storage, so a write to one of these would not reach the others."""
    for tensor in tensors:
        if isinstance(tensor, Padded):
            tensor.is_aliased = True


class Unsupported(NotImplementedError):
    """An operator has no rule for padded operands."""

    def __init__(self, op: str, detail: str) -> None:
        super().__init__(op, detail)
        self.op, self.detail = op, detail

    def __str__(self) -> str:
        fix = f"return the tensor and apply {self.op} outside the function"
        return f"shape_checked has no rule for {self.op} {self.detail}; {fix}"


def refuse(op: str, detail: str = "on a tensor whose size depends on data") -> NoReturn:
    raise Unsupported(op, detail)
