"""A table's initial values, made on the host a block at a time."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import init

from torch_tpu_embed._config import Initializer

# These treat every element alike. Any other function may depend on the shape, so it gets the whole table.
_ELEMENTWISE = (init.normal_, init.uniform_, init.trunc_normal_, init.zeros_, init.ones_, init.constant_)

Blocks = Callable[[int, int], Tensor]


def _default(block: Tensor) -> None:
    edge = math.erf(math.sqrt(2))  # two deviations
    block.uniform_(-edge, edge).erfinv_().mul_(math.sqrt(2 / block.shape[1]))


def initial_values(name: str, initializer: Initializer | None, size: int, dim: int) -> Blocks:
    """A function from a range of ids to their rows. Ask for the ranges in order: the same seed then gives
    the same table on every device and sharding."""
    if isinstance(initializer, np.ndarray):
        return lambda start, stop: torch.from_numpy(np.array(initializer[start:stop], np.float32))
    if isinstance(initializer, Tensor):
        # Slicing on an XLA device would compile for every block.
        values = initializer.detach().cpu() if initializer.device.type == "xla" else initializer.detach()
        return lambda start, stop: values[start:stop].cpu()

    fill = initializer or _default
    function = fill.func if isinstance(fill, functools.partial) else fill
    if function is _default or any(function is known for known in _ELEMENTWISE):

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
