"""What the SparseCore backend refuses when a module is made or moved."""

from collections.abc import Sequence

import torch

from torch_tpu_embed import _xla
from torch_tpu_embed._backends.sparsecore.generations import MAX_DIM
from torch_tpu_embed._config import TableConfig
from torch_tpu_embed._distributed.placement import Placement
from torch_tpu_embed._plan import Stack
from torch_tpu_embed._rules import SGD, Adagrad


def _refusal(fix: str, problem: str) -> ValueError:
    return ValueError(f"backend='sparsecore' {problem}. {fix}, or use backend='auto'.")


def check_tables(tables: Sequence[TableConfig]) -> None:
    for table in tables:
        name = f"table {table.name!r}"
        if not isinstance(table.optimizer, SGD | Adagrad):
            rule = type(table.optimizer).__name__ if table.optimizer else "no update rule"
            raise _refusal("Give it one of those", f"supports SGD and Adagrad, but {name} has {rule}")
        if table.dtype != torch.float32:
            raise _refusal("Make it float32", f"supports only float32, but {name} is {table.dtype}")
        if table.quantization_config:
            raise _refusal("Leave it out", f"does not support the quantization_config of {name}")
        if table.dim > MAX_DIM:
            raise _refusal("Split it by columns", f"supports a dim up to {MAX_DIM}, but {name} has {table.dim}")


def check_placement(stack: Stack, placement: Placement) -> None:
    """The ops exchange rows among all devices of their program, in the program's order, whatever we ask."""
    exchange, device = placement.exchange, placement.device
    if stack.dtype != torch.float32:
        raise _refusal("Keep the tables in float32", f"supports only float32, not {stack.dtype}")
    if device.type not in ("xla", "meta"):
        raise _refusal("Keep the tables on 'xla'", f"cannot hold tables on '{device}'")
    if exchange.parts != exchange.shards:
        raise _refusal("Pass a mesh", f"cannot shard over a process_group of {exchange.shards} ranks")
    if exchange.shards.bit_count() != 1:
        raise _refusal("Choose another slice", f"needs a number of chips that is a power of two, not {exchange.shards}")
    if not exchange.in_device_order:
        raise _refusal("Make the mesh from range(devices)", "needs a mesh whose device ids ascend")
    if device.type == "xla" and (devices := _xla.devices_per_program()) != exchange.shards:
        raise _refusal(
            "Pass an SPMD mesh of all devices",
            f"shards over every device of a program, but this one has {devices} and the tables are on "
            f"{exchange.shards}",
        )
