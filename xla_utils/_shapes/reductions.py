"""Rules for operators that work along the dimension whose size depends on data."""

import math
from typing import Any

import torch

from xla_utils._shapes import selection
from xla_utils._shapes.padded import Check, Padded, defer
from xla_utils._shapes.rules import Call, Rule, element_count, mean


def _reduce(call: Call, padding: float) -> Any:
    """Reduce with `padding` that changes nothing."""
    return call.run(call.input.filled(padding))


def _with_padding(padding: float) -> Rule:
    return lambda call: _reduce(call, padding)


def _require_rows(call: Call, needed: int = 1) -> None:
    def error(count: int) -> Exception:
        if needed > 1:
            return ValueError(f"{call.name} needs {needed} rows, but {count} are selected; check mask.sum() first")
        return ValueError(f"{call.name} has no result for an empty selection; check mask.any() first")

    defer(Check([call.input.count], error, lambda count: count >= needed))


def _extreme(call: Call) -> Any:
    if "other" in call.arguments:
        return NotImplemented
    _require_rows(call)
    dtype, largest = call.input.rows.dtype, "max" in call.name
    if dtype.is_floating_point:
        return _reduce(call, -math.inf if largest else math.inf)
    if dtype == torch.bool:
        return _reduce(call, not largest)
    return _reduce(call, torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max)


def _mean(call: Call) -> torch.Tensor:
    dtype = call.arguments["dtype"] or call.input.rows.dtype
    if not dtype.is_floating_point:
        raise ValueError(f"mean needs floating-point input, got {dtype}; call .float() first")
    return mean(call.input.with_rows(call.input.rows.to(dtype)), call.dims(), call.arguments.get("keepdim", False))


def _spread(call: Call) -> Any:
    """`var` and `std`, alone or with the mean."""
    dtype, dims, keepdim = call.input.rows.dtype, call.dims(), call.arguments["keepdim"]
    correction = 1 if call.arguments["correction"] is None else call.arguments["correction"]
    source = call.input.with_rows(call.input.filled(0).to(torch.promote_types(dtype, torch.float32)))
    deviations = source.with_rows(source.rows - mean(source, dims, keepdim=True)).filled(0)
    freedom = (element_count(source, dims, source.rows.dtype) - correction).clamp(min=0)
    result = deviations.square().sum(dims, keepdim) / freedom
    if call.name.startswith("std"):  # as in PyTorch, a spread of 0 has a gradient of 0
        result = result.masked_fill(result == 0, 1).sqrt().masked_fill(result == 0, 0)
    return (result.to(dtype), mean(call.input, dims, keepdim)) if call.name.endswith("_mean") else result.to(dtype)


def _norm(call: Call) -> Any:
    order = call.arguments["ord"]
    if order < 0 or order == math.inf:
        _require_rows(call)
    return _reduce(call, math.inf if order < 0 else 0)


def _logsumexp(call: Call) -> torch.Tensor:
    return call.run(call.input.with_rows(call.input.rows.to(call.example.dtype)).filled(-math.inf), dim=call.dims())


def _scan(padding: float) -> Rule:
    """Padding comes last in a scan, and has no weight in a softmax."""
    return lambda call: call.input.with_rows(call.run(call.input.filled(padding)))


def _sort(call: Call) -> tuple[Padded, ...]:
    return tuple(selection.sort(call.input, descending=call.arguments["descending"]))


def _topk(call: Call) -> tuple[torch.Tensor, ...]:
    k = call.arguments["k"]
    _require_rows(call, k)
    first = torch.arange(k, device=call.device).clamp(max=len(call.input.rows) - 1)
    ordered = selection.sort(call.input, descending=call.arguments["largest"])
    return tuple(part.rows.index_select(0, first) for part in ordered)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["sum", "any"], _with_padding(0)),
    **dict.fromkeys(["prod", "all"], _with_padding(1)),
    **dict.fromkeys(["max", "min", "amax", "amin", "argmax", "argmin"], _extreme),
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _spread),
    **dict.fromkeys(["cumsum", "cumprod"], _scan(1)),
    **dict.fromkeys(["_softmax", "_log_softmax"], _scan(-math.inf)),
    "linalg_vector_norm": _norm,
    "logsumexp": _logsumexp,
    "mean": _mean,
    "sort": _sort,
    "topk": _topk,
}
