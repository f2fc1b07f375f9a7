"""Running one ATen operator: by its lowering if it has one, or else by torch-xla's on corrected arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from xla_utils._graph import call_with_names
from xla_utils._lowerings import arithmetic, indexing, promotion, reductions

# Each takes the operator's arguments by their names in its schema. `NotImplemented` leaves it to torch-xla.
LOWERINGS: dict[str, Callable[..., Any]] = {**arithmetic.LOWERINGS, **indexing.LOWERINGS, **reductions.LOWERINGS}
_UNTAGGED_POINTWISE = frozenset({"floor_divide", "hardswish"})


def run_aten(op: OpOverload, arguments: dict[str, Any], result: torch.dtype | None) -> Any:
    """Eager PyTorch's result of an operator that writes to no argument. `result` is its dtype, if it is one tensor."""
    name = op.overloadpacket.__name__
    if is_pointwise(op) and result:
        op, arguments = _with_tensor_first(op), promotion.promoted(name, arguments, result)
    value = _lowered(op, reductions.corrected(name, arguments, result))
    is_narrow = result in (torch.float16, torch.bfloat16) and name not in promotion.SCALINGS
    is_chosen_by_autocast = is_narrow and torch.is_autocast_enabled("xla")
    return value.to(result) if result and isinstance(value, torch.Tensor) and not is_chosen_by_autocast else value


@functools.cache
def _with_tensor_first(op: OpOverload) -> OpOverload:
    """Promotion turns a number that comes first, as in `2 ** x`, into a tensor."""
    if not isinstance(op._schema.arguments[0].type, torch.NumberType) or op._schema.arguments[0].name != "self":
        return op
    packet = op.overloadpacket
    return next(getattr(packet, name) for name in ("Tensor_Tensor", "Tensor", "default") if name in packet.overloads())


def _lowered(op: OpOverload, arguments: dict[str, Any]) -> Any:
    lowering = LOWERINGS.get(op.overloadpacket.__name__)
    if lowering and (value := lowering(**arguments)) is not NotImplemented:
        return value
    if [formal.name for formal in op._schema.returns] == ["values", "indices"] and arguments["self"].requires_grad:
        values, indices = call_with_names(op, arguments | {"self": arguments["self"].detach()})
        return indexing.with_linear_gradient(arguments["self"], arguments["dim"], values, indices), indices
    return call_with_names(op, arguments)


def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED_POINTWISE


def integer_divisor(op: OpOverload, arguments: dict[str, Any], result: torch.dtype | None) -> torch.Tensor | None:
    """The tensor that an operator divides integers by, if any. For a 0 there PyTorch raises, and XLA gives a number."""
    if op.overloadpacket.__name__ not in ("div", "floor_divide", "remainder", "fmod") or result is None:
        return None
    divisor = arguments["other"]
    is_exact = not result.is_floating_point and not result.is_complex
    return divisor.to(result) if is_exact and isinstance(divisor, torch.Tensor) else None
