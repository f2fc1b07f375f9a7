"""The real ops, placed in torch-xla's graph by `call_jax`."""

from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.sparsecore.csr import Limits
from torch_tpu_embed._xla.sparsecore.ops import CoreOps


def _in_jax() -> ModuleType:
    try:
        from torch_tpu_embed._xla.sparsecore import primitives
    except ImportError as error:
        raise ImportError(
            "SparseCore ops need jax-tpu-embedding: pip install 'torch-tpu-embed[sparsecore]', on Python 3.11 or 3.12"
        ) from error
    return primitives


class Hardware(CoreOps):
    def lookup(self, csr: Sequence[Tensor], limits: Limits, table: Tensor, samples: int) -> Tensor:
        function, bags = _in_jax().lookup, self.grid.cores * samples
        return adapter.builder().call_jax(function, (list(csr), limits, self.width, bags, table))

    def update(
        self, csr: Sequence[Tensor], limits: Limits, gradient: Tensor, rate: Tensor, tables: Sequence[Tensor]
    ) -> list[Tensor]:
        function = _in_jax().update
        return adapter.builder().call_jax(
            function, (list(csr), limits, self.formula, gradient, rate, *reversed(tables))
        )
