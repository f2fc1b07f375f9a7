"""`StoredTable`: a table whose rows the library keeps. It has a rule, or is sparse and borrows one."""

import dataclasses
import weakref
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._callers import Notices
from torch_tpu_embed._config import TableConfig
from torch_tpu_embed._core.locking import COPY, TableLock
from torch_tpu_embed._core.lookups import Lookups
from torch_tpu_embed._core.table_gradient import TableGradient, Term
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._core.table_set import TableSet
from torch_tpu_embed._rules import WEIGHT, Formula
from torch_tpu_embed._runtime import outside_inference_mode
from torch_tpu_embed._tables.copies import Copies
from torch_tpu_embed._tables.rate import Rate
from torch_tpu_embed._tables.table import Table
from torch_tpu_embed._tensors.gradient import RowTensor, rows_in
from torch_tpu_embed._tensors.wrapper import plain
from torch_tpu_embed._torch_compat import without_subclass_overrides

_LARGE_BYTES = 64 << 20  # A step that costs the whole of a larger table warns.
_MAX_UNSTEPPED = 8


class StoredTable(Table):
    """Its Parameter keeps it alive, so it refers to that only weakly.

    Attributes:
        is_sparse: Whether a torch optimizer steps it. `config.optimizer` is then the rule that it last borrowed.
        cells: What the live wrappers of each field read it through.
        optimizers: The live `EmbeddingOptimizer`s that step it.
        hidden_gradient: Its `.grad`, while a torch optimizer that must skip the table takes a step.
        has_unclaimed_slots: Whether a sparse table has slots, loaded or new, that no optimizer has taken yet.
    """

    def __init__(
        self, config: TableConfig, table_set: TableSet, lookups: Lookups, lock: TableLock, *, is_sparse: bool
    ) -> None:
        assert config.optimizer is not None
        super().__init__(config, lock)
        self.table_set, self.lookups, self.is_sparse = table_set, lookups, is_sparse
        self.stack_number, self.member = table_set.locations[self.name]
        self.rate = Rate(config.optimizer, self.name, counts_steps=is_sparse)
        self.copies, self.notices = Copies(self.name), Notices()
        self.cells: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.hidden_gradient: Tensor | None = None
        self.gradient_hook: Any = None
        self.has_unclaimed_slots = False
        self.is_unshared_copy = False  # A spawned process shares its parent's Parameters, but not a vocabulary.
        self.densifying_op: str | None = None
        self.written_by_ops = 0  # how often a torch op has written to its weights
        self.was_zeroed = False  # whether its last gradient was discarded by other than its EmbeddingOptimizer
        self.unstepped = 0  # how often that has happened since the last step
        self._pending: weakref.ref[Term] | None = None  # the last gradient, until it is stepped or found zeroed
        self._parameter: weakref.ref[nn.Parameter] | None = None

    @property
    def parameter(self) -> nn.Parameter:
        return self._parameter and self._parameter()  # type: ignore[return-value]

    def _keep(self, parameter: nn.Parameter) -> None:
        self._parameter = weakref.ref(parameter)

    @property
    def rows(self) -> TableRows:
        return TableRows(self.table_set.stacks[self.stack_number], self.member)

    @property
    def formula(self) -> Formula:
        assert self.config.optimizer is not None
        return Formula.of(self.config.optimizer)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.rows.shapes()

    def agree_before(self, action: str) -> None:
        self.lookups.agree_before(f"{action} {self.name!r} in" if len(self.table_set.locations) > 1 else action)

    def forget_keys(self) -> None:
        """The gradient goes too, since its rows will go to other keys."""
        if self.key_map:
            self.drop_gradient()
        super().forget_keys()

    def initialize(self) -> None:
        self.fill(self.rows)
        self.release_initializer()

    def fill(self, rows: TableRows) -> None:
        """Writes this table's initial values into `rows`, which need not be its own yet."""
        self.forget_keys()
        rows.initialize(self.initial_values())
        for row_id in sorted(self.padding_ids):
            rows.zero_row(row_id)

    def resize(self, size: int, dim: int) -> None:
        super().resize(size, dim)
        self.config = dataclasses.replace(self.config, dtype=self.rows.stack.plan.dtype)

    # The gradient

    def _grad(self) -> Tensor | None:
        with without_subclass_overrides():
            gradient = None if (parameter := self.parameter) is None else parameter.grad
        return self.hidden_gradient if gradient is None else gradient

    @property
    def has_gradient(self) -> bool:
        """Whether `.grad` is there, and has not been zeroed."""
        rows = rows_in(gradient := self._grad())
        return gradient is not None and not (rows and not rows.terms and rows.fill == 0)

    @property
    def has_dense_gradient(self) -> bool:
        rows = rows_in(gradient := self._grad())
        return gradient is not None and not (
            rows and rows.fill == 0 and all(one.whole_table is None for one in rows.terms)
        )

    @property
    def cause_of_dense_step(self) -> str:
        return f"{self.densifying_op}()" if self.densifying_op else "a hook or an assignment to .grad"

    def gradient(self) -> TableGradient | None:
        """`.grad` in the form that a step takes. If it has become dense, all rows step."""
        rows, table = rows_in(gradient := self._grad()), self.rows
        if gradient is None or (rows and rows.can_step and rows.table.has_layout_of(table)):
            return rows
        table.stack.check_whole_gradient(self.name)
        self.warn_of_dense_step(self.cause_of_dense_step)
        with table.stack.runtime.tracing():
            return TableGradient.of_dense(table, plain(gradient, "step").detach().to_dense())

    def warn_of_dense_step(self, cause: str, fix: str = "Look up the rows that you need instead.") -> None:
        if (size := self.shape[0] * self.shape[1] * self.config.dtype.itemsize) > _LARGE_BYTES:
            self.notices.warn(
                "dense step",
                f"Because of {cause}, the step of table {self.name!r} is dense: it costs all {size >> 20:,} MB of the "
                f"table rather than the rows of the batch. {fix}",
            )

    def set_gradient(self, gradient: TableGradient | None) -> None:
        self.hidden_gradient = None
        if (parameter := self.parameter) is not None:
            with without_subclass_overrides():
                parameter.grad = None if gradient is None else RowTensor.of(self, gradient, parameter.dtype)

    def show_gradient(self) -> None:
        if (gradient := self.hidden_gradient) is not None:
            with without_subclass_overrides():
                self.parameter.grad, self.hidden_gradient = gradient, None

    def drop_gradient(self) -> None:
        """A vocabulary may then evict the rows that had one."""
        self.set_gradient(None)
        self._pending, self.was_zeroed, self.densifying_op = None, False, None
        if self.key_map:
            self.key_map.note_step()

    def drop_gradient_of_rows(self, local_rows: Sequence[np.ndarray]) -> None:
        """`local_rows` are by part."""
        if gradient := self.has_gradient and self.gradient():
            with gradient.table.stack.runtime.tracing():
                self.set_gradient(gradient.without_rows(local_rows))

    def expect_step(self, term: Term) -> None:
        """Notes that autograd is about to add `term` to `.grad`."""
        self._pending, self.was_zeroed, self.hidden_gradient = weakref.ref(term), False, None

    def notice_zeroing(self) -> None:
        """Finds out if a `zero_grad` has discarded a gradient, and if so lets a vocabulary evict its rows."""
        if self._pending is None or self.has_gradient:
            return
        if _torch_compat.current_backward() is not None and self._pending() is not None:  # It may be on its way.
            return
        self._pending, self.was_zeroed = None, True
        if self.key_map:
            self.key_map.note_step()
        self.unstepped += bool(self.optimizers)
        if self.unstepped >= _MAX_UNSTEPPED:
            self.warn_unstepped(f"Gradients were zeroed {self.unstepped} times with no step in between")

    def warn_unstepped(self, cause: str) -> None:
        self.notices.warn(
            "unstepped",
            f"{cause}, so table {self.name!r} does not train. In the training loop, call step() and zero_grad() of "
            "the EmbeddingOptimizer, which also steps and zeroes the optimizer that it was given as dense=.",
        )

    # The whole table

    @outside_inference_mode
    def read(self, names: Sequence[str], *, beside_keys: bool = False) -> dict[str, Tensor]:
        """Whole fields in the shapes that users see. Every rank must call, inside a `COPY`.

        Those that are saved `beside_keys` of a vocabulary are always copies, since its rows go on to other keys.
        """
        self.lookups.raise_device_errors()
        self.agree_before("reading")
        self.land_writes(may_raise=False)
        rows = self.rows
        shapes, fields = rows.shapes(), rows.read_all(names)
        for name, whole in fields.items():
            if rows.view(name) is None:
                fields[name] = self.copies.watch(name, whole, rows, can_land=not self.key_map)
            elif beside_keys and self.key_map:
                fields[name] = self.copies.watch(name, whole.clone(), rows, can_land=False)
        return {name: whole.view(shapes[name]) for name, whole in fields.items()}

    def land_writes(self, *, may_raise: bool = True) -> None:
        """Passes on to the table what torch's ops have written to copies of it. Every rank must call."""
        if self.copies.may_land:
            self.copies.land(self.rows, may_raise=may_raise)

    def slots(self) -> dict[str, Tensor]:
        return COPY.run([self.lock], self.read, [name for name in self.rows.fields if name != WEIGHT])

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, whole in values.items():
            self.check(name, whole)
        self.rows.write_all({name: whole.cpu().reshape(self.shape[0], -1) for name, whole in values.items()})
        self.note_load(values)
        if WEIGHT in values:
            self.note_write()

    def note_load(self, names: Container[str]) -> None:
        """Each rank keeps its own rows of what it was given, so the next exchange checks that all were given some."""
        self.copies.note_load(names)
        if WEIGHT in names and self.rows.is_on_several_ranks:
            self.lookups.unconfirmed_loads.add(self.name)

    def note_write(self) -> None:
        """Makes autograd refuse a backward that has saved the old weights."""
        if (parameter := self.parameter) is not None:
            torch.autograd.graph.increment_version(parameter)

    def load_weight(self, values: Tensor) -> None:
        """Call it inside a `LOAD`. Slots that an earlier load has left half written start afresh."""
        self.begin_load([WEIGHT])
        self.write({WEIGHT: values})
        if self.has_partly_loaded_slots:
            self.rows.write_all(self.rows.initial_slots(self.shape[0]))
            self.rate.restore_steps(None)
        self.end_load(self.shapes())

    @property
    def has_partly_loaded_slots(self) -> bool:
        return bool(self.partly_loaded - {WEIGHT})
