"""The two kinds of table: the library stores one that has a rule, and one that has none is an ordinary Parameter."""

import abc
import dataclasses
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed._config import Initializer, TableConfig
from torch_tpu_embed._core.initial import InitialValues, initial_values, is_elementwise
from torch_tpu_embed._core.locking import COPY, TableLock
from torch_tpu_embed._core.lookups import Lookups
from torch_tpu_embed._core.stack import Contribution, Stack, WholeGradient
from torch_tpu_embed._core.store import refuse_freed
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._core.table_set import TableSet
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._devices import stack_over
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules import WEIGHT, Formula
from torch_tpu_embed._runtime import outside_inference_mode
from torch_tpu_embed._tables.autograd import attach
from torch_tpu_embed._tables.copies import Copies
from torch_tpu_embed._tables.gradients import RowGradients
from torch_tpu_embed._tables.handle import SharedParameter
from torch_tpu_embed._tables.rate import Rate


class Table(abc.ABC):
    """What the two kinds share. Where a method takes `members`, the table answers for its whole stack."""

    def __init__(self, config: TableConfig, shared: SharedParameter, lock: TableLock) -> None:
        self.config, self.shared, self.lock = config, shared, lock
        self.name, self.shape = str(config.name), (config.vocabulary_size, config.dim)
        self.padding_ids: set[int] = set()  # These rows start at zero.
        self.key_map: KeyMap | None = None  # of a table with a Vocabulary
        # A function that may depend on the table's shape cannot fill a few rows.
        self.draws_by_row = not callable(config.initializer) or is_elementwise(config.initializer)

    @property
    def parameter(self) -> nn.Parameter:
        return self.shared.parameter

    def set_key_map(self, key_map: KeyMap) -> None:
        self.key_map = key_map

    def forget_keys(self) -> None:
        """Empties the vocabulary, if there is one, and seeds it anew. Every rank must call."""
        if self.key_map:
            self.key_map.restart()

    def set_initializer(self, initializer: Initializer | None) -> None:
        """Sets what fills the table when it next leaves the meta device."""
        self.config = dataclasses.replace(self.config, initializer=initializer)

    def release_initializer(self) -> None:
        """Lets go of an initializer that has done its work, if it may be large or unpicklable."""
        if not is_elementwise(self.config.initializer):
            self.set_initializer(None)

    def initial_values(self) -> InitialValues:
        """A vocabulary starts as zeros, since it draws each row when its key arrives."""
        return initial_values(self.name, nn.init.zeros_ if self.key_map else self.config.initializer, *self.shape)

    def check_draws_by_row(self) -> None:
        if not self.draws_by_row:
            raise ValueError(
                f"The initializer of table {self.name!r} may depend on the table's shape, so it cannot draw single "
                "rows. Use write_rows, or one of torch.nn.init's normal_, uniform_, trunc_normal_, zeros_, ones_ and "
                "constant_, with any arguments bound by functools.partial."
            )

    def copy_of(self, weight: Tensor) -> Tensor:
        """What is saved beside the keys of a vocabulary with no rule, whose rows may go on to other keys."""
        refuse_freed(weight, f"The weight of table {self.name!r}")
        return weight.detach().clone()

    def check(self, name: str, values: object) -> None:
        """Refuses values that cannot be the whole of the field `name`."""
        shape = self.shapes()[name]
        if not isinstance(values, Tensor) or tuple(values.shape) != shape or values.is_meta:
            found = f"{list(values.shape)} on {values.device}" if isinstance(values, Tensor) else type(values)
            raise ValueError(
                f"size mismatch for {name} of table {self.name!r}: expected a tensor of shape "
                f"{list(shape)}, but received {found}."
            )
        if values.layout != torch.strided:
            raise ValueError(
                f"{name} of table {self.name!r} cannot be a {values.layout} tensor. Call to_dense() first."
            )

    # Loads. A table refuses all other use from `begin_load` of a field until `end_load` of it.

    @property
    def partly_loaded(self) -> frozenset[str]:
        return self.lock.partly_loaded.get(self.name, frozenset())

    def begin_load(self, fields: Iterable[str]) -> None:
        if marked := self.partly_loaded.union(fields):
            self.lock.partly_loaded[self.name] = marked

    def end_load(self, fields: Iterable[str]) -> None:
        if marked := self.partly_loaded.difference(fields):
            self.lock.partly_loaded[self.name] = marked
        else:
            self.lock.partly_loaded.pop(self.name, None)

    @abc.abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of the weights and of each slot."""

    @abc.abstractmethod
    def slots(self) -> dict[str, Tensor]:
        """The rule's whole slots."""

    @abc.abstractmethod
    def initialize(self) -> None:
        """Fills the table from its initializer."""

    @abc.abstractmethod
    def stack_for(self, tensor: Tensor) -> Stack:
        """The stack to look rows up in. `tensor` is what the module now holds as this table's Parameter."""

    @abc.abstractmethod
    def check_backward(self, stack: Stack, members: frozenset[int]) -> None:
        """Refuses the gradient of a lookup in `stack`, before any table has received one."""

    @abc.abstractmethod
    def receive(self, stack: Stack, contribution: Contribution) -> Tensor | None:
        """Takes the gradient of a lookup, and returns what autograd should pass to the Parameter."""


class DenseTable(Table):
    """A table with no rule. Its module passes the tensor to each lookup, and autograd gets a dense gradient."""

    def __init__(self, config: TableConfig, plan: StackPlan, parameter: nn.Parameter, lock: TableLock) -> None:
        super().__init__(config, SharedParameter(WEIGHT, parameter), lock)
        self._plan = plan

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {WEIGHT: self.shape}

    def slots(self) -> dict[str, Tensor]:
        return {}

    def initialize(self) -> None:
        old = self.parameter
        self.forget_keys()
        with torch.no_grad():
            values = self.initial_values()(0, self.shape[0]).to(old.dtype, copy=not callable(self.config.initializer))
            values[sorted(self.padding_ids)] = 0
        self.shared.replace(nn.Parameter(values.contiguous().to(old.device), old.requires_grad))
        self.release_initializer()

    def resize(self, config: TableConfig, plan: StackPlan) -> None:
        self.config, self._plan, self.shape = config, plan, (config.vocabulary_size, config.dim)
        self.padding_ids = {row for row in self.padding_ids if row < config.vocabulary_size}

    def note_move(self, parameter: nn.Parameter, *, was_meta: bool) -> None:
        """Takes the Parameter that `nn.Module.to` has left in a module."""
        self.shared.replace(parameter)
        self.lock.move_to(parameter.device)
        if was_meta and not parameter.is_meta:
            self.initialize()

    def stack_for(self, tensor: Tensor) -> Stack:
        if tuple(tensor.shape) != self.shape:
            raise ValueError(
                f"The weight has shape {list(tensor.shape)}, but the table is {list(self.shape)}. To resize a "
                "table, make a new module."
            )
        return stack_over(self._plan, tensor)

    def check_backward(self, stack: Stack, members: frozenset[int]) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True is not supported for a table's own gradient. Leave the table out of the "
                "inputs, or keep it a torch.nn module with convert's skip."
            )

    def receive(self, stack: Stack, contribution: Contribution) -> Tensor:
        with stack.runtime.tracing():
            (every_row,) = stack.merge([contribution])
            return every_row.values.to(stack.plan.dtype)


class StoredTable(Table):
    """A table with a rule. Its rows are in a `TableSet`, and its gradients wait in a ledger for the step."""

    def __init__(
        self, config: TableConfig, table_set: TableSet, lookups: Lookups, gradients: RowGradients, lock: TableLock
    ) -> None:
        assert config.optimizer is not None
        self._stack_number, self.member = table_set.locations[str(config.name)]
        self.handle = gradients.handles[self.member]
        self.handle.table = weakref.ref(self)
        super().__init__(config, self.handle, lock)
        self._table_set, self._lookups, self.gradients = table_set, lookups, gradients
        self.formula, self.rate = Formula.of(config.optimizer), Rate(config.optimizer, self.handle)
        # These are the `Weight`s that stand for this table, by their identity.
        self.live_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.live_weights_lock = threading.RLock()
        self.copies = Copies(self.handle)
        self.is_unshared_copy = False  # A spawned process shares its parent's Parameters, but not a vocabulary.

    @property
    def rows(self) -> TableRows:
        return TableRows(self._table_set.stacks[self._stack_number], self.member)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.rows.shapes()

    def set_key_map(self, key_map: KeyMap) -> None:
        super().set_key_map(key_map)
        self.gradients.key_maps[self.member] = key_map

    def forget_keys(self) -> None:
        """The gradients go too, since their rows will go to other keys."""
        if self.key_map:
            self.gradients.discard(self.member)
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

    # Lookups

    def stack_for(self, tensor: Tensor) -> Stack:
        return self._table_set.stacks[self._stack_number]

    def check_backward(self, stack: Stack, members: frozenset[int]) -> None:
        self.gradients.check_backward(members)
        if stack is not self.rows.stack:
            raise RuntimeError("The tables were moved after this lookup. Repeat it before using its gradients.")

    def receive(self, stack: Stack, contribution: Contribution) -> None:
        self.gradients.add(contribution)

    # The whole table

    @outside_inference_mode
    def read(self, names: Sequence[str], *, beside_keys: bool = False) -> dict[str, Tensor]:
        """Whole fields in the shapes that users see. Every rank must call, inside a `COPY`.

        Those that are saved `beside_keys` of a vocabulary are always copies, since its rows go on to other keys.
        """
        self._lookups.raise_device_errors()
        self._lookups.agree_before(f"reading {self.name!r} of")
        self.copies.warn_if_written()
        shapes, fields = self.shapes(), self.rows.read_all(names)
        for name, whole in fields.items():
            if self.rows.view(name) is None:
                fields[name] = self.copies.watch(name, whole)
            elif beside_keys and self.key_map:
                fields[name] = self.copies.watch(name, whole.clone())
        return {name: whole.view(shapes[name]) for name, whole in fields.items()}

    def slots(self) -> dict[str, Tensor]:
        return COPY.run([self.lock], self.read, [slot.name for slot in self.formula.slots])

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, whole in values.items():
            self.check(name, whole)
        self.rows.write_all({name: whole.cpu().reshape(self.shape[0], -1) for name, whole in values.items()})
        self.copies.forgive(values)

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

    def weight(self) -> Tensor:
        """The whole table on its device. Its gradient joins the row gradients."""
        self.lock.require_loaded()
        self._lookups.agree_before(f"reading {self.name!r} of")
        self.copies.warn_if_written()
        with self.lock.lookup_lock:  # A sharded table is gathered a block at a time.
            whole, parameter = self.rows.weight_on_device(), self.parameter
        return attach([whole], [parameter.requires_grad], [parameter], self._receive_whole)[0]

    def _receive_whole(self, gradients: Sequence[Tensor | None], needs_gradient: Sequence[bool]) -> list[None]:
        if self.rows.is_sharded:
            raise RuntimeError(
                f"A gradient reached .weight of table {self.name!r}, which is sharded, so it would need "
                "the whole table on one device. Look up the rows that the loss needs, use .weight.detach(), or "
                "leave this table unsharded."
            )
        if gradients[0] is not None and needs_gradient[0]:
            members = frozenset([self.member])
            self.rows.stack.check_whole_gradient(self.name)
            self.gradients.check_backward(members)
            values = gradients[0].detach().to_dense().to(torch.float32, copy=True)
            self.gradients.add(Contribution(WholeGradient(values), members))
        return [None]
