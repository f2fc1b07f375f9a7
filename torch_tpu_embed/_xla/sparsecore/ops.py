"""The interface that the real ops and their emulation share."""

import abc
from collections.abc import Sequence

from torch import Tensor

from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._rules import Formula
from torch_tpu_embed._xla.sparsecore.csr import Grid, Limits


class CoreOps(abc.ABC):
    """Two ops on local tensors. Each moves rows between chips by itself.

    `csr` is one chip's share of the buffers of `csr.pack`. A table is `[lines, 128]`, and holds `[cores, rows,
    width]` values in that order. Activations and their gradients are `[cores * samples, width]`.
    """

    def __init__(self, exchange: Exchange, grid: Grid, width: int, formula: Formula) -> None:
        self.exchange, self.grid, self.width, self.formula = exchange, grid, width, formula

    @abc.abstractmethod
    def lookup(self, csr: Sequence[Tensor], limits: Limits, table: Tensor, samples: int) -> Tensor:
        """For each sample, the sum of its rows times their gains."""

    @abc.abstractmethod
    def update(
        self, csr: Sequence[Tensor], limits: Limits, gradient: Tensor, rate: Tensor, tables: Sequence[Tensor]
    ) -> list[Tensor]:
        """The weights and slots after one step of each row in `csr`. `rate` is `[1]`.

        The tables have one size, so XLA pairs their donated buffers with the results by order alone. The results
        come in the order of `tables`, and torch-xla numbers parameters from a node's last operand to its first.
        So any node that reads several tables must take them last, and in reverse.
        """
