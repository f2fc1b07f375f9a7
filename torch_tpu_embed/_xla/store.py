"""The stores on XLA: packed buffers for a stack with a rule, and an ordinary tensor for a table with none."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from torch_tpu_embed._core.store import Fields, Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import StackPlan, ceil_div
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._xla import ops
from torch_tpu_embed._xla.buffers import Buffer
from torch_tpu_embed._xla.packing import Packing, plan_packings, read_fields, write_fields


class _PackedBuffer(Buffer):
    """The fields of one `Packing`, for every local row."""

    def __init__(self, packing: Packing, rows: int, exchange: Exchange) -> None:
        super().__init__(ceil_div(rows, packing.records_per_line), packing.line_lanes, torch.int32, exchange)
        self.packing = packing
        self.names = [field.name for field in packing.fields]

    def read(self, rows: Tensor, token: Tensor) -> Fields:
        *fields, token = read_fields(self.local(), rows, token, packing=self.packing)
        self.note_read(token)
        return dict(zip(self.names, fields))

    def write(self, rows: Tensor, values: Mapping[str, Tensor], live: Tensor | None = None) -> None:
        if names := tuple(name for name in self.names if name in values):
            operands = [*(values[name] for name in names), *([] if live is None else [live])]
            options = {"packing": self.packing, "names": names, "masked": live is not None}
            self.replace(*write_fields(self.local(), rows, self.take_token(), *operands, **options))


class PackedStore(Store):
    """Rows in lines of 128 lanes, which a TPU updates in place. `packing` describes the layout."""

    def __init__(self, plan: StackPlan, exchange: Exchange) -> None:
        packings = plan_packings(list(plan.fields.values()))
        self._buffers = [_PackedBuffer(packing, plan.row_map.rows, exchange) for packing in packings]

    def tensors(self) -> list[Tensor]:
        return [buffer.tensor for buffer in self._buffers]

    def buffer_of(self, name: str) -> _PackedBuffer:
        return next(buffer for buffer in self._buffers if name in buffer.names)

    def read(self, rows: Tensor, names: Sequence[str]) -> Fields:
        fields: Fields = {}
        for buffer in self._buffers:
            if any(name in buffer.names for name in names):
                fields |= buffer.read(rows, buffer.blank_token())
        return {name: fields[name] for name in names}

    def write(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        for buffer in self._buffers:
            buffer.write(rows, values)

    def modify(self, rows: Tensor, change: Callable[[Fields], Fields], live: Tensor | None = None) -> None:
        old: Fields = {}
        for buffer in self._buffers:
            old |= buffer.read(rows, buffer.take_token())
        new = change(old)
        for buffer in self._buffers:
            buffer.write(rows, new, live)


class TensorStore(Store):
    """An ordinary `[rows, dim]` tensor, which torch's own optimizers update."""

    def __init__(self, plan: StackPlan, weight: Tensor) -> None:
        self._weight = weight

    def tensors(self) -> list[Tensor]:
        return [self._weight]

    def read(self, rows: Tensor, names: Sequence[str]) -> Fields:
        return {WEIGHT: ops.take(self._weight, rows)[0]}

    def write(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        self._weight.copy_(ops.put_rows(self._weight, rows, values[WEIGHT].to(self._weight.dtype))[0])

    def modify(self, rows: Tensor, change: Callable[[Fields], Fields], live: Tensor | None = None) -> None:
        assert live is None
        self.write(rows, change(self.read(rows, [WEIGHT])))

    def view(self, member: int, name: str) -> Tensor:
        return self._weight

    def replace_memory(self, member: int, name: str, tensor: Tensor) -> None:
        self._weight = tensor.detach()
