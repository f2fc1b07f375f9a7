"""`Table`: what all tables share. `DenseTable`: one that is an ordinary Parameter."""

import abc
import dataclasses
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torch_tpu_embed._config import Initializer, TableConfig
from torch_tpu_embed._core.initial import InitialValues, initial_values, is_elementwise
from torch_tpu_embed._core.locking import TableLock
from torch_tpu_embed._core.store import refuse_freed
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._rules import WEIGHT

# Under this name a module keeps its table's Parameter alive, while a tool such as `weight_norm` has taken it out.
OWN_WEIGHT = "_own_weight"


class Table(abc.ABC):
    """A table's name, shape, keys and first values, and the modules that hold its Parameter."""

    def __init__(self, config: TableConfig, lock: TableLock) -> None:
        self.config, self.lock = config, lock
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.name, self.shape = str(config.name), (config.vocabulary_size, config.dim)
        self.padding_ids: set[int] = set()  # These rows start at zero.
        self.key_map: KeyMap | None = None  # of a table with a Vocabulary
        # A function that may depend on the table's shape cannot fill a few rows.
        self.draws_by_row = not callable(config.initializer) or is_elementwise(config.initializer)

    @property
    @abc.abstractmethod
    def parameter(self) -> nn.Parameter: ...

    @abc.abstractmethod
    def _keep(self, parameter: nn.Parameter) -> None: ...

    def set_parameter(self, parameter: nn.Parameter) -> None:
        """The modules that are tied through the old Parameter all get the new one."""
        for module in self.modules:
            if module._parameters.get(WEIGHT) is self.parameter:
                module._parameters[WEIGHT] = parameter
            vars(module)[OWN_WEIGHT] = parameter
        self._keep(parameter)

    def resize(self, size: int, dim: int) -> None:
        self.config, self.shape = dataclasses.replace(self.config, vocabulary_size=size, dim=dim), (size, dim)
        self.padding_ids = {row for row in self.padding_ids if row < size}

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

    def check(self, name: str, values: object, shape: tuple[int, ...] | None = None) -> None:
        """Refuses values that cannot be the whole of the field `name`, or would not have `shape`."""
        shape = shape or self.shapes()[name]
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


class DenseTable(Table):
    """A table that has no rule and is not sparse. Autograd gets a dense gradient, for any torch optimizer."""

    _parameter: nn.Parameter

    @property
    def parameter(self) -> nn.Parameter:
        return self._parameter

    def _keep(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter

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
        self.set_parameter(nn.Parameter(values.contiguous().to(old.device), old.requires_grad))
        self.release_initializer()

    def note_move(self, parameter: nn.Parameter, *, was_meta: bool) -> None:
        """Takes the Parameter that `nn.Module.to` has left in a module."""
        self.set_parameter(parameter)
        self.lock.move_to(parameter.device)
        if was_meta and not parameter.is_meta:
            self.initialize()
