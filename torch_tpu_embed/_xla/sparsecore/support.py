"""What the SparseCore backend refuses when a module is made or moved."""

from collections.abc import Sequence

import torch

from torch_tpu_embed._config import TableConfig, Vocabulary
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules import SGD, Adagrad, CustomRule, Formula
from torch_tpu_embed._rules.trace import Untraceable
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.sparsecore.generations import MAX_DIM
from torch_tpu_embed._xla.sparsecore.rule import check_rule


def _refusal(fix: str, problem: str) -> ValueError:
    return ValueError(f"backend='sparsecore' {problem}. {fix}, or use backend='auto'.")


def check_tables(tables: Sequence[TableConfig]) -> None:
    for table in tables:
        name = f"table {table.name!r}"
        if not isinstance(table.optimizer, SGD | Adagrad | CustomRule):
            rule = type(table.optimizer).__name__ if table.optimizer else "no update rule"
            raise _refusal("Give it one of those or a CustomRule", f"supports SGD and Adagrad, but {name} has {rule}")
        if table.dtype != torch.float32:
            raise _refusal("Make it float32", f"supports only float32, but {name} is {table.dtype}")
        if table.quantization_config:
            raise _refusal("Leave it out", f"does not support the quantization_config of {name}")
        if isinstance(table.keys, Vocabulary):
            raise _refusal("Give it keys=Hashed()", f"does not support the Vocabulary of {name}")
        if table.dim > MAX_DIM:
            raise _refusal("Split it by columns", f"supports a dim up to {MAX_DIM}, but {name} has {table.dim}")
        formula = Formula.of(table.optimizer)
        try:
            check_rule(formula, table.dim)
        except Untraceable as error:
            problem = f"cannot express the rule {formula.name!r} of {name}, which {error}"
            raise _refusal("Rewrite the rule", problem) from None


def check_placement(plan: StackPlan, exchange: Exchange) -> None:
    """The ops exchange rows among all devices of their program, in the program's order, whatever we ask."""
    device = exchange.runtime.device
    if plan.dtype != torch.float32:
        raise _refusal("Keep the tables in float32", f"supports only float32, not {plan.dtype}")
    if device.type not in ("xla", "meta"):
        raise _refusal("Keep the tables on 'xla'", f"cannot hold tables on '{device}'")
    if exchange.parts != exchange.shards:
        raise _refusal("Pass a mesh", f"cannot shard over a process_group of {exchange.shards} ranks")
    if exchange.shards.bit_count() != 1:
        raise _refusal("Choose another slice", f"needs a number of chips that is a power of two, not {exchange.shards}")
    if not exchange.in_device_order:
        raise _refusal("Make the mesh from range(devices)", "needs a mesh whose device ids ascend")
    if device.type == "xla" and (devices := adapter.devices_per_program()) != exchange.shards:
        raise _refusal(
            "Pass an SPMD mesh of all devices",
            f"shards over every device of a program, but this one has {devices} and the tables are on "
            f"{exchange.shards}",
        )


def check_every_chip_runs(exchange: Exchange) -> None:
    """The real ops exchange rows among all chips that they were compiled for, and wait for one that does not run."""
    if (chips := adapter.device_count()) != exchange.shards:
        raise _refusal(
            "Call torch_xla.runtime.use_spmd() and pass a mesh of all chips, or start the process on one chip with "
            "TPU_VISIBLE_CHIPS=0 TPU_CHIPS_PER_PROCESS_BOUNDS=1,1,1 TPU_PROCESS_BOUNDS=1,1,1",
            f"needs a mesh where there are {chips} chips, since torch-xla compiles its ops to wait for all of them",
        )
