"""Reads and writes rows by their numbers, in either kind of table. The arguments have been checked."""

import abc
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed._core.chosen_rows import ChosenRows
from torch_tpu_embed._core.store import refuse_freed
from torch_tpu_embed._core.transfer import static_length
from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._modules.table_module import TableModule, table_ref
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import runtime_of
from torch_tpu_embed._tables.step import pending_gradients
from torch_tpu_embed._tables.stored_table import StoredTable


class RowAccess(abc.ABC):
    """Every rank must make the same calls, each with int64 `rows` of its own. Values are `[len(rows), width]`."""

    @abc.abstractmethod
    def read(self, rows: np.ndarray, name: str) -> Tensor: ...

    @abc.abstractmethod
    def gradient(self, rows: np.ndarray) -> Tensor:
        """What the next step would apply."""

    @abc.abstractmethod
    def write(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        """Sets fields from host values. A row that comes twice, on one rank or on two, raises on all."""

    @abc.abstractmethod
    def drop_gradients(self, local_rows: Sequence[np.ndarray]) -> None:
        """Keeps the gradients that wait for a step from reaching some rows, which are by own shard."""

    def check_writable(self) -> None:
        """Raises if `write` would refuse any rows at all."""
        return

    def initial_slots(self, count: int) -> dict[str, Tensor]:
        return {}


def row_access(module: TableModule) -> RowAccess:
    ref = table_ref(module)
    ranks = ref.collection.placement.exchange.ranks
    if ref.is_stored and module.weight is ref.table.parameter:
        return _StoredRows(ref.stored_table, ranks)
    return _ParameterRows(module, ranks)


class _StoredRows(RowAccess):
    def __init__(self, table: StoredTable, ranks: Ranks) -> None:
        self._table, self._ranks = table, ranks

    def read(self, rows: np.ndarray, name: str) -> Tensor:
        return ChosenRows(self._table.rows, rows).read(name)

    def gradient(self, rows: np.ndarray) -> Tensor:
        table = self._table
        gradient = table.gradient() if table.is_sparse else pending_gradients([table]).get(table)
        if gradient is None:
            return torch.zeros(len(rows), table.shape[1], dtype=torch.float32, device="cpu")
        with table.lock.lookup_lock, table.rows.stack.runtime.tracing():
            return gradient.read(rows)

    def write(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        chosen = ChosenRows(self._table.rows, rows)
        with self._ranks.together():
            _refuse_repeats(chosen.own_ids, self._table.name, self._ranks)
        chosen.write(values)
        if WEIGHT in values:
            self._table.note_write()

    def drop_gradients(self, local_rows: Sequence[np.ndarray]) -> None:
        self._table.drop_gradient_of_rows(local_rows)

    def initial_slots(self, count: int) -> dict[str, Tensor]:
        return self._table.rows.initial_slots(count)


class _ParameterRows(RowAccess):
    """Each rank has a copy of the whole table, so all make every rank's writes."""

    def __init__(self, module: TableModule, ranks: Ranks) -> None:
        self._weight: Tensor = module.weight
        self._name, self._ranks = table_ref(module).table.name, ranks
        self._is_computed = module._parameters.get(WEIGHT) is not self._weight
        self._runtime = runtime_of(self._weight.device)
        if type(self._weight) not in (Tensor, nn.Parameter):
            raise TypeError(
                f"The weight of table {self._name!r} is a {type(self._weight).__name__}, whose rows this library "
                "cannot reach. Index .weight itself, or give the table a rule and shard it with process_group."
            )
        refuse_freed(self._weight, f"The weight of table {self._name!r}")

    def _padded(self, values: Tensor) -> Tensor:
        """The values on the device. Where shapes are static, the first is repeated up to one of a few lengths."""
        if self._runtime.static_shapes:
            missing = static_length(len(values)) - len(values)
            values = torch.cat([values, values[:1].expand(missing, *values.shape[1:])])
        return values.to(self._weight.device)

    def _take(self, whole: Tensor, rows: np.ndarray) -> Tensor:
        if not len(rows):
            return torch.empty(0, whole.shape[1], dtype=whole.dtype, device="cpu")
        with self._runtime.tracing():
            self._runtime.sync_if_pending([whole])
            return whole.index_select(0, self._padded(torch.from_numpy(rows))).cpu().to_dense()[: len(rows)]

    def read(self, rows: np.ndarray, name: str) -> Tensor:
        return self._take(self._weight, rows)

    def gradient(self, rows: np.ndarray) -> Tensor:
        self._require_parameter("have a gradient")
        precision = torch.promote_types(self._weight.dtype, torch.float32)
        if self._weight.grad is None:
            return torch.zeros(len(rows), self._weight.shape[1], dtype=precision, device="cpu")
        return self._take(self._weight.grad, rows).to(precision)

    def drop_gradients(self, local_rows: Sequence[np.ndarray]) -> None:
        (rows,), gradient = local_rows, self._weight.grad
        if gradient is not None and len(rows):
            with self._runtime.tracing():
                gradient.index_fill_(0, self._padded(torch.from_numpy(rows)), 0)

    def check_writable(self) -> None:
        self._require_parameter("be written")

    def write(self, rows: np.ndarray, values: Mapping[str, Tensor]) -> None:
        self.check_writable()
        index, new = (
            torch.cat(self._ranks.gather_uneven(own))
            for own in (torch.from_numpy(rows), values[WEIGHT].to(self._weight.dtype))
        )
        _refuse_repeats(index.numpy(), self._name, self._ranks)
        if len(index):
            with self._runtime.tracing():
                self._runtime.sync_if_pending([self._weight])
                self._weight.index_copy_(0, self._padded(index), self._padded(new))
                self._runtime.sync()

    def _require_parameter(self, action: str) -> None:
        if self._is_computed:
            raise RuntimeError(
                f"The weight of table {self._name!r} is computed from other Parameters, so its rows cannot {action}. "
                "Use those Parameters, or remove the parametrization."
            )


def _refuse_repeats(rows: np.ndarray, table: str, ranks: Ranks) -> None:
    ascending = np.sort(rows)
    if len(repeated := ascending[1:][ascending[1:] == ascending[:-1]]):
        by_ranks = ", and on only one rank" if ranks.size > 1 else ""
        raise ValueError(f"Row {repeated[0]} of table {table!r} is written twice. Give each id once{by_ranks}.")
