"""The Parameter through which PyTorch sees a table."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._tables.autograd import guard
from torch_tpu_embed._tables.gradient_tensor import GradientTensor, Unanswerable, Values, assign_data
from torch_tpu_embed._tables.handle_tensor import HandleParameter, set_own_gradient
from torch_tpu_embed._tables.notices import Notices

if TYPE_CHECKING:
    from torch_tpu_embed._tables.tables import StoredTable

HANDLE = "handle"
_MAX_UNSTEPPED = 8


class SharedParameter:
    """A Parameter that tied modules all register. If a move replaces it, they all get the new one."""

    def __init__(self, name: str, parameter: nn.Parameter) -> None:
        self.name = name  # in each module's `_parameters`
        self.as_list = [parameter]  # An optimizer's group can hold this list, and so stay current.
        self._registries: list[dict[str, Any]] = []

    @property
    def parameter(self) -> nn.Parameter:
        return self.as_list[0]

    def register_in(self, registry: dict[str, Any]) -> None:
        registry[self.name] = self.parameter
        self._registries.append(registry)

    def unregister_from(self, registry: dict[str, Any]) -> None:
        self._registries = [other for other in self._registries if other is not registry]

    def replace(self, parameter: nn.Parameter) -> None:
        self.as_list[0] = parameter
        for registry in self._registries:
            registry[self.name] = parameter


class Handle(SharedParameter):
    """The empty Parameter of a table with a rule. It carries the table's freezing, and whether it has gradients."""

    table: "weakref.ref[StoredTable]"  # The table sets it.

    def __init__(self, table_name: str, parameter: nn.Parameter) -> None:
        super().__init__(HANDLE, parameter)
        self.table_name = table_name
        self.notices = Notices()
        self.has_optimizer = False
        self.is_marked = False  # False again once any `zero_grad` has reached the handle
        self.was_zeroed = False  # by a zero_grad other than its EmbeddingOptimizer's, while it had gradients
        self.unstepped = 0  # how often that has happened since its EmbeddingOptimizer last stepped
        self.shows_gradient = False  # whether `.grad` is the marker
        self._marker: GradientTensor | None = None
        self._own_gradient: Tensor | None = None
        self._expects_copy = False
        self._adopt(parameter)

    def _adopt(self, parameter: nn.Parameter) -> None:
        guard(parameter, functools.partial(_refuse_stray, self.table_name))
        HandleParameter.adopt(parameter, self)

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Goes where the table's storage has gone, keeping its identity where `nn.Module.to` would."""
        old, empty = self.parameter, _empty(device, dtype)
        old.grad = self._own_gradient = None
        HandleParameter.release(old)
        if _torch_compat.can_assign_data(old, empty):
            old.data = empty
            HandleParameter.adopt(old, self)
        else:
            self.replace(nn.Parameter(empty, old.requires_grad))
            self._adopt(self.parameter)

    # The gradient

    def mark(self) -> None:
        """Shows that the table has gradients."""
        if self._own_gradient is None:
            self._own_gradient = _empty(self.parameter.device, self.parameter.dtype)
        set_own_gradient(self.parameter, self._own_gradient)
        self.is_marked, self.shows_gradient, self.was_zeroed = True, True, False

    def unmark(self) -> None:
        self.assign_gradient(None)
        self.was_zeroed = False

    def note_zeroed(self) -> None:
        """Counts that the row gradients were discarded by a `zero_grad` other than the `EmbeddingOptimizer`'s."""
        self.was_zeroed = True
        self.unstepped += 1
        if self.unstepped >= _MAX_UNSTEPPED:
            self.warn_unstepped(f"Gradients were zeroed {self.unstepped} times with no step in between")

    def warn_unstepped(self, cause: str) -> None:
        self.notices.warn(
            "unstepped",
            f"{cause}, so table {self.table_name!r} does not train. In the training loop, call step() and zero_grad() "
            "of the EmbeddingOptimizer, which also steps and zeroes the optimizer that it was given as dense=.",
        )

    def hide_gradient(self) -> None:
        """Makes `.grad` None and keeps the row gradients, until `shows_gradient` is set again."""
        self.shows_gradient = False
        set_own_gradient(self.parameter, None)

    def marker(self) -> GradientTensor:
        """What `.grad` gives. It is made only when someone asks."""
        if self._marker is None:
            assert self._own_gradient is not None
            self._marker = GradientTensor.over(_LiveGradient(self), self._own_gradient)
        return self._marker

    def is_current(self, source: object) -> bool:
        """Whether `.grad` is still the marker that has this source."""
        return self._marker is not None and self._marker.source is source

    def assign_gradient(self, gradient: Tensor | None) -> None:
        """Does `parameter.grad = gradient`."""
        if gradient is not None and (self.is_marked or (self.shows_gradient and isinstance(gradient, GradientTensor))):
            if gradient is not (old := self.marker()):
                self._marker = old.alias()
                assign_data(self._marker, gradient)
            return
        if isinstance(gradient, GradientTensor) and not self.is_current(gradient.source):
            self.warn_of_use("Assigning an earlier gradient, or another table's,")
            gradient = None
        set_own_gradient(self.parameter, gradient)
        self.is_marked, self.shows_gradient, self._marker = False, False, None

    # Uses that take the handle for the table

    def warn_of_use(self, action: str) -> None:
        self.notices.warn(
            HANDLE,
            f"{action} does not reach table {self.table_name!r}: in parameters(), a table with a rule is only an "
            "empty handle. Read, write and initialise it through its module's .weight, copy and average it through "
            "state_dict(), and decay it with the rule's weight_decay_factor. To leave tables out on purpose, skip "
            "the parameters with numel() == 0.",
        )

    def expect_copy(self) -> None:
        """Says that the Parameter is about to be copied or pickled together with its table."""
        self._expects_copy = True

    def take_expected_copy(self) -> bool:
        expected, self._expects_copy = self._expects_copy, False
        return expected


class _LiveGradient:
    """The source of a marker. It keeps no table alive, and serves until the gradients are consumed or set to None."""

    def __init__(self, handle: Handle) -> None:
        self.table_name, self.notices, self._handle = handle.table_name, handle.notices, weakref.ref(handle)

    def _table(self) -> "StoredTable":
        handle = self._handle()
        if handle is None or not handle.is_current(self) or (table := handle.table()) is None:
            raise Unanswerable(
                "This .grad was taken before a step() or a zero_grad(), which consume the row gradients. Use it "
                "before the step, or keep a clone() of it."
            )
        return table

    def read(self) -> Values:
        table = self._table()
        return table.gradients.read(table.rows)

    def write(self, values: Values) -> None:
        table = self._table()
        table.gradients.write(table.rows, values)

    def zero(self) -> None:
        if (handle := self._handle()) is not None and handle.is_current(self):
            handle.is_marked = False


def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    """It is made on the CPU. Made on XLA, it would be an output of the first step's graph, and cost a compile."""
    return torch.empty(0, dtype=dtype, device="cpu").to(device)


def _refuse_stray(name: str, gradient: Tensor | None) -> None:
    if gradient is not None:  # Lookups send None.
        raise RuntimeError(
            f"A gradient reached the empty handle of table {name!r}, as from a penalty over parameters(), and "
            "would be lost. Skip parameters with numel() == 0, and use the rule's weight_decay_factor, or "
            "penalise the looked-up rows or .weight."
        )
