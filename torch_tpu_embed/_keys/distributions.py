"""`Distribution`: what an initializer draws from, in a form that can be drawn for one key at a time."""

import functools
import inspect
import math
from typing import Any, NamedTuple

import torch
from torch.nn import init

from torch_tpu_embed import _checks

# These treat every element alike. Any other function may depend on the shape, so it needs the whole table.
ELEMENTWISE = (init.normal_, init.uniform_, init.trunc_normal_, init.zeros_, init.ones_, init.constant_)


class Distribution(NamedTuple):
    """A value is `mean + scale * f(centre + radius * u)`, kept within the bounds, for `u` uniform in (-1, 1).

    `f` is the inverse error function for a normal distribution, and otherwise the identity.
    """

    is_normal: bool
    mean: float
    scale: float
    centre: float = 0.0
    radius: float = 1.0
    lower: float = -math.inf
    upper: float = math.inf


def distribution_of(initializer: Any, dim: int) -> Distribution:
    """It refuses an initializer that is not known to treat every element alike."""
    if initializer is None:
        std = 1 / math.sqrt(dim)
        return _normal(0.0, std, -2 * std, 2 * std)
    partial = initializer if isinstance(initializer, functools.partial) else None
    function = partial.func if partial else initializer
    if not any(function is known for known in ELEMENTWISE):
        raise ValueError(
            "A Vocabulary draws each row when its key arrives, so its initializer must work row by row: None, or "
            f"torch.nn.init's {', '.join(known.__name__ for known in ELEMENTWISE)}, with any arguments given as in "
            f"functools.partial(torch.nn.init.normal_, std=0.01). Received: {_checks.show(initializer)}. To start "
            "keys from given values, use write_rows."
        )
    initializer(torch.empty(0, device="cpu"))  # torch checks the arguments, and draws nothing.
    call = inspect.signature(function).bind(None, **(partial.keywords if partial else {}))
    call.apply_defaults()
    given = call.arguments
    if given.get("generator") is not None:
        raise ValueError("A Vocabulary seeds its rows from torch's generator. Leave the initializer's generator out.")
    if function is init.uniform_:
        lower, upper = float(given["a"]), float(given["b"])
        return Distribution(False, (lower + upper) / 2, (upper - lower) / 2, lower=lower, upper=upper)
    if function in (init.normal_, init.trunc_normal_):
        bounds = given.get("a", -math.inf), given.get("b", math.inf)
        return _normal(*map(float, (given["mean"], given["std"], *bounds)))
    return Distribution(False, float(given.get("val", function is init.ones_)), 0.0)


def _normal(mean: float, std: float, lower: float, upper: float) -> Distribution:
    if not std:
        return Distribution(False, mean, 0.0, lower=lower, upper=upper)
    scale = std * math.sqrt(2)
    low, high = math.erf((lower - mean) / scale), math.erf((upper - mean) / scale)
    return Distribution(True, mean, scale, (low + high) / 2, (high - low) / 2, lower, upper)
