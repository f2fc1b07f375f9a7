"""The operands of an elementwise operator in one dtype, by PyTorch's rules.

torch-xla has rules of its own: it would compute `ids.clamp(0.5)` in integers, and `1.0 - ids` in float64.
"""

from typing import Any

import torch
from torch import Tensor

_MASKS = ("condition", "mask")
_NUMBER_OPERANDS = ("self", "other", "exponent")  # other numbers are options, such as `alpha` and `eps`
# XLA has these for booleans. Any other operator gets them as the integers 0 and 1.
_FOR_BOOLEANS = ("bitwise_", "logical_", "__and__", "__or__", "__xor__", "where", "masked_fill", "clone")
# PyTorch does not round their factor to 16 bits, so a float16 can be scaled by more than 65504.
SCALINGS = ("mul", "div", "floor_divide", "lerp")


def promoted(name: str, arguments: dict[str, Any], result: torch.dtype) -> dict[str, Any]:
    """`arguments` with each operand in the dtype that the operator works in. `result` is the dtype that it gives."""
    operands = {key: value for key, value in arguments.items() if _is_operand(key, value)}
    tensors = [value for value in operands.values() if isinstance(value, Tensor)]
    if not tensors:
        return arguments
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    dtype = _common_dtype(list(operands.values()), result)
    working = dtype
    if dtype == torch.bool and not name.startswith(_FOR_BOOLEANS):
        working = torch.uint8
    elif result == torch.float16 and name in SCALINGS:
        working = torch.float32

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dim():
                return value.to(dtype).to(working)
            return (value if name in SCALINGS else value.to(dtype)).to(device, working)  # it may be on the host
        number = _number_as(value, working)
        return torch.full((), number, dtype=working, device=device) if key == "self" else number

    return arguments | {key: convert(key, value) for key, value in operands.items()}


def _is_operand(key: str, value: Any) -> bool:
    if isinstance(value, Tensor):
        return key not in _MASKS
    return key in _NUMBER_OPERANDS and isinstance(value, int | float | complex)


def _common_dtype(operands: list[Any], result: torch.dtype) -> torch.dtype:
    """A comparison gives booleans, and `abs` a real number, whatever they work in."""
    is_complex = any(isinstance(value, Tensor) and value.is_complex() for value in operands)
    if result != torch.bool and (result.is_complex or not is_complex):
        return result
    return torch.result_type(operands[0], operands[-1])


def _number_as(number: Any, dtype: torch.dtype) -> Any:
    """An integer wraps around, as in PyTorch: to a `uint8`, 300 is 44."""
    if dtype == torch.bool:
        return bool(number)
    if dtype == torch.float16:
        return torch.tensor(float(number), dtype=dtype, device="cpu").item()
    if dtype.is_floating_point:
        return float(number)
    if dtype.is_complex:
        return number
    limits = torch.iinfo(dtype)
    return (int(number) - limits.min) % 2**limits.bits + limits.min
