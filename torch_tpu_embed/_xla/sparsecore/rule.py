"""A rule's trace in the few jax operators that the update op has been compiled with."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from torch_tpu_embed._rules import Formula
from torch_tpu_embed._rules.trace import ARITHMETIC, Untraceable, bounding_operators, trace
from torch_tpu_embed._xla.sparsecore.csr import ALIGNMENT, round_up

Array = Any


def check_rule(formula: Formula, dim: int) -> None:
    """Raises `Untraceable` for a rule that the op cannot take. It needs no jax."""
    steps = trace(formula, dim)
    steps.check(_OPERATORS)
    for name, arguments, _ in steps.operations:
        if name == "pow" and arguments[1] not in _POWERS:
            raise Untraceable(f"uses a power other than {list(_POWERS)}")
    if steps != trace(formula, round_up(dim, ALIGNMENT)):
        raise Untraceable(f"depends on the width of a row, which is padded to a multiple of {ALIGNMENT}")


def step(formula: Formula, *operands: Array) -> list[Array]:
    """`Formula.step` on jax arrays: (gradient, row, *slots, rate) to (row, *slots)."""
    shape = operands[0].shape
    results = trace(formula, shape[1]).replay(_OPERATORS, operands)
    return [one if np.shape(one) == shape else _lax("broadcast", np.float32(one), shape) for one in results]


def _lax(name: str, *operands: Any) -> Array:
    import jax

    return getattr(jax.lax, name)(*(np.float32(one) if isinstance(one, int | float) else one for one in operands))


_rsqrt, _max, _min = (functools.partial(_lax, name) for name in ("rsqrt", "max", "min"))


_POWERS: dict[float, Callable[[Array], Array]] = {2: lambda a: a * a, 0.5: lambda a: 1 / _rsqrt(a), -0.5: _rsqrt}
_OPERATORS: dict[str, Callable[..., Array]] = {
    **ARITHMETIC,
    **bounding_operators(_max, _min),
    "constant": np.float32,
    "rsqrt": _rsqrt,
    "sqrt": _POWERS[0.5],
    "pow": lambda a, exponent: _POWERS[exponent](a),
    "abs": lambda a: _max(a, -1 * a),
}
