"""A table's initial values, made on the host a block at a time."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._config import Initializer
from torch_tpu_embed._keys.distributions import ELEMENTWISE
from torch_tpu_embed._runtime import runtime_of

InitialValues = Callable[[int, int], Tensor]  # from a range of ids to their rows


def _default(block: Tensor) -> None:
    edge = math.erf(math.sqrt(2))  # two deviations
    block.uniform_(-edge, edge).erfinv_().mul_(math.sqrt(2 / block.shape[1]))


def is_elementwise(initializer: Initializer | None) -> bool:
    """Whether it is one of the small, picklable functions that can fill any rows by themselves."""
    function = initializer.func if isinstance(initializer, functools.partial) else initializer
    return function is None or any(function is known for known in ELEMENTWISE)


def initial_values(name: str, initializer: Initializer | None, size: int, dim: int) -> InitialValues:
    """Ask for the ranges in order: the same seed then gives the same table on every device and sharding."""
    if isinstance(initializer, np.ndarray):
        return lambda start, stop: torch.from_numpy(np.array(initializer[start:stop], np.float32))
    if isinstance(initializer, Tensor):
        values = initializer.detach()
        if runtime_of(values.device).static_shapes:  # Each block's slice would compile.
            values = values.cpu()
        return lambda start, stop: values[start:stop].cpu()

    fill = initializer or _default
    if is_elementwise(initializer):

        def block(start: int, stop: int) -> Tensor:
            values = torch.empty(stop - start, dim, dtype=torch.float32, device="cpu")
            fill(values)
            return values

        return block

    whole = torch.full((size, dim), torch.nan, dtype=torch.float32, device="cpu")
    fill(whole)
    if whole.amax().isnan():
        raise ValueError(
            f"The initializer of table {name!r} left values unset, or NaN. It must fill its argument in place, "
            "as torch.nn.init.normal_ does. To give values, pass the array itself."
        )
    return lambda start, stop: whole[start:stop]
