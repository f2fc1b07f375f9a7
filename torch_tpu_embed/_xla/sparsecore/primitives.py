"""The real ops as jax functions. Importing this module needs the `sparsecore` extra.

The lookup is jax-tpu-embedding's primitive. The update is the custom call that its primitives emit, around our
own rule: theirs for SGD and Adagrad have no epsilon, decay or gradient clipping, and theirs for any rule needs a
later jax than torch-xla does.
"""

import functools
import json
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from jax_tpu_embedding.sparsecore.lib.core.constants import PADDING_VALUE
from jax_tpu_embedding.sparsecore.lib.core.primitives.sparse_dense_matmul_csr import (
    tpu_sparse_dense_matmul_csr_primitive,
)

from torch_tpu_embed._rules import Formula
from torch_tpu_embed._xla.sparsecore.csr import Limits
from torch_tpu_embed._xla.sparsecore.rule import step

Array = Any


def lookup(csr: list[Array], limits: Limits, width: int, bags: int, table: Array) -> Array:
    return tpu_sparse_dense_matmul_csr_primitive.bind(
        *csr,
        np.int32(1),  # minibatches
        table.reshape(-1, width),
        device_batch_size=bags,
        max_ids_per_partition=limits.ids,
        max_unique_ids_per_partition=limits.distinct,
    )


def update(
    csr: list[Array], limits: Limits, formula: Formula, gradient: Array, rate: Array, *tables: Array
) -> list[Array]:
    """Takes the tables in reverse, and returns them in order."""
    as_rows = [table.reshape(-1, gradient.shape[1]) for table in reversed(tables)]
    updated = _update.bind(*csr, gradient, *as_rows, rate.reshape(()), limits=limits, formula=formula)
    return [table.reshape(tables[0].shape) for table in updated]


def _lower_update(context: Any, *operands: Any, limits: Limits, formula: Formula) -> list[Any]:
    table_types = [operand.type for operand in operands[5:-1]]
    sizes = {
        "max_ids_per_partition": limits.ids,
        "max_unique_ids_per_partition": limits.distinct,
        "num_slot_variables": len(table_types) - 1,
        "num_hyperparameters": 1,
        "pad_value": PADDING_VALUE,
        "sharding_strategy": 1,  # rows are dealt to the cores in turn
    }
    call = stablehlo.CustomCallOp(
        [ir.TupleType.get_tuple(table_types)],
        operands,
        "SparseDenseMatmulGradOpWithOptimizerUpdate",
        backend_config=ir.StringAttr.get(
            json.dumps({"sparse_dense_matmul_config": sizes, "device_type": "DEVICE_TYPE_SPARSECORE"})
        ),
        called_computations=ir.ArrayAttr.get([ir.FlatSymbolRefAttr.get(_define_rule(context, formula))]),
    )
    results = [stablehlo.GetTupleElementOp(call.result, index) for index in range(len(table_types))]
    for result in results:
        on_cores = {"_xla_compute_type": ir.StringAttr.get("sparse")}
        result.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(on_cores)
    return [result.result for result in results]


def _define_rule(context: Any, formula: Formula) -> str:
    """Adds the function that the op calls on each row to the module, and returns its name."""
    fields, row = len(context.avals_out), jax.core.ShapedArray((1, context.avals_out[0].shape[1]), np.float32)
    row_type = ir.RankedTensorType.get(list(row.shape), ir.F32Type.get())
    signature = ([row_type] * (fields + 2), [ir.TupleType.get_tuple([row_type] * fields)])
    function = func.FuncOp("rule", signature, visibility="private", ip=context.module_context.ip)  # type: ignore[call-arg]
    with ir.InsertionPoint(body := function.add_entry_block()):
        inner = context.replace(primitive=None, avals_in=[row] * (fields + 2), avals_out=[row] * fields)
        results = mlir.lower_fun(functools.partial(step, formula))(inner, *body.arguments)
        func.ReturnOp([stablehlo.tuple(list(results))])
    return "rule"


# Its operands are the four buffers of `csr`, the gradient, the tables and the rate.
_update = Primitive("sparsecore_update")
_update.multiple_results = True
_update.def_abstract_eval(lambda *operands, **_: operands[5:-1])
mlir.register_lowering(_update, _lower_update)
