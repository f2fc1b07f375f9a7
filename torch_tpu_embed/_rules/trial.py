"""Runs a user's step function on a few rows, to refuse one that would train wrongly."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed import _checks, _torch_compat


class _Broken(Exception):
    """Says what the function does, and what it should."""


def run(step: Callable[..., Any], slots: Mapping[str, float], dim: int, name: str) -> None:
    """Raises a `ValueError`. If the function itself raised, that is the cause."""
    try:
        with torch.no_grad(), torch.device("cpu"), _torch_compat.without_autocast():
            _check(step, slots, dim)
    except _Broken as broken:
        raise ValueError(f"The step function of CustomRule {name!r} {broken}") from None
    except Exception as error:
        raise ValueError(
            f"The step function of CustomRule {name!r} failed on CPU rows of width {dim}, with "
            f"{type(error).__name__}: {error}. It gets (rows, slots, gradient, rate), with the slots {list(slots)}, "
            "and a rate that is a tensor."
        ) from error


def _check(step: Callable[..., Any], slots: Mapping[str, float], dim: int) -> None:
    count, generator = 6 if dim == 5 else 5, torch.Generator().manual_seed(0)
    # The rows differ in scale, so that a bound on the norm of them all shows.
    scales = torch.logspace(-2, 3, count, dtype=torch.float32)[:, None]
    rows, gradient, *noise = torch.randn(2 + len(slots), count, dim, generator=generator, dtype=torch.float32) * scales
    rate = torch.linspace(0.1, 0.2, count, dtype=torch.float32)[:, None]
    operands = [rows, *(initial + one.abs() for initial, one in zip(slots.values(), noise)), gradient, rate]

    def call(tensors: list[Tensor]) -> Tensor:
        rows, *values, gradient, rate = given = [tensor.clone() for tensor in tensors]
        results = _checked(step(rows, dict(zip(slots, values)), gradient, rate), list(slots), rows.shape)
        if not all(map(torch.equal, given, tensors)):
            raise _Broken("changes its arguments in place. Return new tensors, as in `rows - rate * gradient`.")
        return torch.stack(results)

    together = call(operands)
    if not torch.allclose(together, call(operands), rtol=0, atol=0, equal_nan=True):
        raise _Broken(
            "gives other results for the same arguments. Keep its state in slots, and draw nothing at random."
        )
    alone = torch.cat([call([operand[row : row + 1] for operand in operands]) for row in range(count)], 1)
    # Sums round differently in other batches, by a share of the row's largest value.
    tolerance = 1e-4 * together.nan_to_num(0, 0, 0).abs().amax(2, keepdim=True)
    if not (((together - alone).abs() <= tolerance) | torch.isclose(together, alone, equal_nan=True)).all():
        raise _Broken(
            "mixes rows: a row's result depends on which others step with it. Reduce only along dim=1, as in "
            "`gradient.norm(dim=1, keepdim=True)`."
        )


def _checked(result: Any, names: list[str], shape: torch.Size) -> list[Tensor]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise _Broken(f"must return (rows, slots), with the slots in a dict. It returned: {_checks.show(result)}")
    rows, slots = result
    if set(slots) != set(names):
        raise _Broken(f"returns the slots {list(slots)}, but the rule has {names}. Declare and return the same ones.")
    tensors = {"the rows": rows, **{f"slot {name!r}": slots[name] for name in names}}
    for subject, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (shape, torch.float32):
            found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else _checks.show(tensor)
            raise _Broken(f"returns {found} as {subject}, which must be float32 {list(shape)}, like the rows.")
    return list(tensors.values())
