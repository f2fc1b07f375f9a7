"""The real ops: jax-tpu-embedding's primitives, placed in torch-xla's graph by `call_jax`."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from torch_tpu_embed import _xla
from torch_tpu_embed._backends.sparsecore.csr import Limits
from torch_tpu_embed._backends.sparsecore.kernels import Kernels
from torch_tpu_embed._rules import Rule

Array = Any  # jax.Array

_ONE_BATCH = np.int32(1)  # the primitives' count of minibatches


@functools.cache
def _library() -> SimpleNamespace:
    try:
        import jax
        from jax_tpu_embedding.sparsecore.lib.core.primitives import (
            sparse_dense_matmul_csr,
            sparse_dense_matmul_optimizer_grad,
        )
    except ImportError as error:
        raise ImportError("SparseCore ops need jax-tpu-embedding: pip install 'torch-tpu-embed[sparsecore]'") from error
    return SimpleNamespace(
        jax=jax,
        lookup=sparse_dense_matmul_csr.tpu_sparse_dense_matmul_csr_primitive,
        update=sparse_dense_matmul_optimizer_grad.tpu_sparse_dense_matmul_optimizer_grad_primitive,
    )


class Hardware(Kernels):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        _library()

    def lookup(self, csr: Sequence[Tensor], limits: Limits, table: Tensor, samples: int) -> Tensor:
        arguments = (list(csr), limits, self.width, self.grid.cores * samples, table)
        return _xla.builder().call_jax(_lookup, arguments)

    def update(
        self, csr: Sequence[Tensor], limits: Limits, gradient: Tensor, rate: Tensor, tables: Sequence[Tensor]
    ) -> list[Tensor]:
        return _xla.builder().call_jax(_update, (list(csr), limits, self.rule, gradient, rate, *reversed(tables)))


def _lookup(csr: list[Array], limits: Limits, width: int, bags: int, table: Array) -> Array:
    return _library().lookup.bind(
        *csr,
        _ONE_BATCH,
        table.reshape(-1, width),
        device_batch_size=bags,
        max_ids_per_partition=limits.ids,
        max_unique_ids_per_partition=limits.distinct,
    )


def _update(csr: list[Array], limits: Limits, rule: Rule, gradient: Array, rate: Array, *tables: Array) -> list[Array]:
    jax, width = _library().jax, gradient.shape[1]
    row = jax.ShapeDtypeStruct((1, width), np.float32)
    updated = _library().update.bind(
        *csr,
        _ONE_BATCH,
        gradient,
        rate,
        *(table.reshape(-1, width) for table in reversed(tables)),
        num_hyperparameters=1,
        jaxpr=jax.make_jaxpr(functools.partial(step_in_jax, rule))(*[row] * (len(tables) + 2)),
        max_ids_per_partition=limits.ids,
        max_unique_ids_per_partition=limits.distinct,
    )
    return [table.reshape(tables[0].shape) for table in updated]


def step_in_jax(rule: Rule, *operands: Array) -> list[Array]:
    """`Rule._apply`, traced and replayed on jax arrays: (gradient, row, *slots, rate) to (row, *slots)."""

    def step(gradient: Tensor, row: Tensor, *rest: Tensor) -> list[Tensor]:
        row, slots = rule._apply(row, rest[:-1], gradient, rest[-1])
        return [row, *slots]

    examples = [torch.ones(1, 1, dtype=torch.float32, device="cpu") for _ in operands]
    return _Replay(make_fx(step)(*examples)).run(*operands)


class _Replay(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Array:
        return _IN_JAX[target.overloadpacket.__name__](*args, **kwargs)


def _clamp(values: Array, low: float | None = None, high: float | None = None) -> Array:
    lax = _library().jax.lax
    values = values if low is None else lax.max(values, np.float32(low))
    return values if high is None else lax.min(values, np.float32(high))


_IN_JAX: dict[str, Any] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "mul": lambda a, b: a * b,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "sqrt": lambda a: _library().jax.lax.sqrt(a),
    "clamp": _clamp,
    "detach": lambda a: a,
}
