"""Storage, lookup and update of one stack, behind the interface in `base`."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from torch_tpu_embed._backends import sparsecore
from torch_tpu_embed._backends.base import Backend
from torch_tpu_embed._backends.plain import PlainBackend
from torch_tpu_embed._backends.xla import XlaBackend
from torch_tpu_embed._config import TableConfig
from torch_tpu_embed._distributed.exchange import ALONE
from torch_tpu_embed._distributed.placement import Placement
from torch_tpu_embed._plan import WEIGHT, Stack


def check_tables(tables: Sequence[TableConfig], placement: Placement) -> None:
    """Refuses tables that the chosen backend cannot hold, before any is allocated."""
    if placement.backend == "sparsecore":
        sparsecore.check_tables(tables)


def make_backend(stack: Stack, placement: Placement, *, abstract: bool = False) -> Backend:
    """Storage for a stack with a rule, with its contents unset. `abstract` storage is only traced."""
    if placement.backend == "sparsecore":
        return sparsecore.make_backend(stack, placement, abstract=abstract)
    if placement.device.type == "xla":
        return XlaBackend.allocate(stack, placement.exchange, placement.device, abstract=abstract)
    return PlainBackend.allocate(stack, placement.exchange, placement.device)


def parameter_backend(stack: Stack, parameter: Tensor) -> Backend:
    """Lookups in the ordinary Parameter of a table with no rule."""
    if tuple(parameter.shape) != (*stack.row_map.sizes, stack.dim):
        raise ValueError(
            f"The weight has shape {list(parameter.shape)}, but the table is "
            f"{[*stack.row_map.sizes, stack.dim]}. To resize a table, make a new module."
        )
    if stack.dtype != parameter.dtype:
        stack = dataclasses.replace(stack, dtype=parameter.dtype)
    if parameter.device.type == "xla":
        return XlaBackend(stack, ALONE, parameter.device, parameter=parameter.detach())
    return PlainBackend(stack, ALONE, {WEIGHT: parameter.detach()})
