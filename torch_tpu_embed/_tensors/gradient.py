"""`RowTensor`: the `.grad` of a stored table. It has the table's shape, and holds only some rows.

Sums of two, elementwise functions and reductions over all elements cost what those rows cost. Any other op reads it
as a dense tensor, and if that op writes to it, it stays dense.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.table_gradient import Reduction, TableGradient
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._tensors import dtensors
from torch_tpu_embed._tensors.wrapper import Cell, Wrapper, without_functional_wrapper

aten = torch.ops.aten


class Owner(Protocol):
    """The table that a gradient was made for."""

    name: str
    densifying_op: str | None  # the latest op that has needed all rows

    @property
    def rows(self) -> TableRows: ...

    def agree_before(self, action: str) -> None:
        """Raises on all ranks unless all are about to take this action."""


class RowCell(Cell):
    """Some rows, until an op writes to others. From then on it is an ordinary tensor, whole on every rank."""

    def __init__(self, owner: Owner, values: TableGradient | Tensor, dtype: torch.dtype) -> None:
        self.owner, self.values, self.dtype = owner, values, dtype
        if isinstance(values, Tensor):
            self.shape, self.device = tuple(values.shape), values.device
        else:
            stack, member = values.table
            self.shape, self.device = (stack.plan.row_map.sizes[member], stack.plan.dim), stack.device

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.values, TableGradient) and self.values.table.is_sharded

    def memory(self) -> Tensor | None:
        return self.values if isinstance(self.values, Tensor) and self.values.is_cpu else None

    def read(self, op: str, *, to_write: bool = False) -> Tensor:
        if isinstance(gradient := self.values, Tensor):
            return gradient
        if to_write and gradient.terms and not isinstance(gradient.table.stack, RowStack):
            raise RuntimeError(
                f"{op}() cannot change the gradient of table {self.owner.name!r}: with backend='sparsecore' it can "
                "only be added to, scaled and zeroed. Use the rule's clipvalue, or backend='auto'."
            )
        with gradient.table.stack.runtime.tracing():
            if gradient.terms:
                self.owner.agree_before(f"running {op}() on the gradient of")
            dense = gradient.dense()
            is_shared = bool(gradient.terms) and gradient.summed is not None and dense is gradient.summed.values
            dense = dense.to(self.dtype, copy=to_write and is_shared)
        if to_write:
            self.values = dense
        if gradient.terms and _torch_compat.current_backward() is not None:  # Autograd adds what another op has caused.
            self.owner.densifying_op = self.owner.densifying_op or op
        elif gradient.terms and to_write:
            self.owner.densifying_op = op
        return dense

    def write(self, op: str, whole: Tensor, rows: range) -> None:
        pass  # It was changed in place.


class RowTensor(Wrapper):
    @classmethod
    def of(cls, owner: Owner, gradient: TableGradient, dtype: torch.dtype) -> "RowTensor":
        return cls.over(RowCell(owner, gradient, dtype))

    @classmethod
    def like(cls, owner: Owner, table: TableRows, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`zeros_like` or `full_like` of a matrix in the table's shape, or else `NotImplemented`."""
        like = args[0]
        is_alike = kwargs.get("dtype") in (None, like.dtype) and kwargs.get("device") in (None, like.device)
        if name not in ("zeros_like", "full_like") or not is_alike or kwargs.get("layout") not in (None, torch.strided):
            return NotImplemented
        fill = args[1] if name == "full_like" else 0
        fill = fill if like.is_floating_point() else torch.tensor(fill, dtype=like.dtype, device="cpu").item()
        return cls.of(owner, TableGradient(table, (), fill), like.dtype)

    def share_memory_(self) -> Tensor:  # type: ignore[override]
        raise RuntimeError("A row gradient has no memory to share. Send torch.empty(shape).copy_(gradient) instead.")

    @classmethod
    def cheap_form(cls, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (first := next(filter(None, map(rows_in, _torch_compat.operands(args, kwargs))), None)) is None:
            return NotImplemented
        with first.table.stack.runtime.tracing():
            return _row_form(op, op.overloadpacket.__name__, args, kwargs)


class Constant(RowTensor):
    """`zeros_like` or `full_like` of a table. It turns into an ordinary tensor when it is first used.

    So the state that an optimizer's constructor makes takes no memory. As a table's `.grad` it is a `RowTensor`.
    """

    _DESCRIBING = frozenset(["__get__", "size", "dim", "numel", "is_floating_point", "is_complex", "__hash__"])

    @classmethod
    @_torch_compat.not_compiled_inside
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in cls._DESCRIBING and getattr(getattr(func, "__self__", 0), "__name__", "") not in _VIEWS:
            return super().__torch_function__(func, types, args, kwargs)
        for one in _torch_compat.operands(args, kwargs or {}):
            if type(one) is Constant:
                one.become_ordinary()
        return func(*args, **(kwargs or {}))

    def become_ordinary(self) -> None:
        with _torch_compat.without_subclass_overrides(), _torch_compat.inference_mode(False):
            self.cell.read("", to_write=True)
            _torch_compat.swap_contents(self, self.plain("").detach().requires_grad_(self.requires_grad))
        del self.cell, self.views, self.has_memory

    def __getattribute__(self, name: str) -> Any:
        if name in _TAKING_MEMORY:
            self.become_ordinary()
        return object.__getattribute__(self, name)


_VIEWS = frozenset(["data", "T", "mT", "H", "mH", "real"])
_TAKING_MEMORY = frozenset(["numpy", "tolist", "share_memory_", "set_", "__dlpack__", "__deepcopy__", "__reduce_ex__"])


def rows_in(value: object) -> TableGradient | None:
    """The rows of a `RowTensor` that has not become dense, and is no view."""
    if type(value) is RowTensor and not value.views and isinstance(cell := value.cell, RowCell):
        return cell.values if isinstance(cell.values, TableGradient) else None
    return None


def set_rows(tensor: Any, gradient: TableGradient) -> None:
    """Changes in place a tensor that has `rows_in` it."""
    tensor.cell.values = gradient


def constant_in(value: object) -> float | None:
    """The one value of a `Constant`."""
    values = getattr(value.cell, "values", None) if type(value) is Constant and not value.views else None
    return values.fill if isinstance(values, TableGradient) else None


def _rows(tensor: Any) -> TableGradient:
    return tensor.cell.values


def _like(tensor: Any, gradient: TableGradient, dtype: torch.dtype | None = None) -> RowTensor:
    return RowTensor.of(tensor.cell.owner, gradient, dtype or tensor.dtype)


def _row_form(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if "out" in kwargs:
        options = {key: value for key, value in kwargs.items() if key != "out"}
        return _assign(kwargs["out"], lambda: _elementwise(name, args, options))
    if name.endswith("_"):
        return _assign(args[0], lambda: _in_place(name, args, kwargs))
    if rows_in(first := args[0]):
        if name in _REDUCTIONS:
            return _reduction(op, name, args, kwargs)
        if name == "clone" or (name == "new_empty_strided" and args[1] == list(first.shape)):
            return _like(first, _rows(first))  # Autograd copies a gradient with the latter, if a hook holds it.
        if name.endswith("_like"):
            return RowTensor.like(first.cell.owner, _rows(first).table, name, args, kwargs)
        if name == "_to_copy" and kwargs.get("device") in (None, first.device) and "dtype" in kwargs:
            return _map(lambda tensor: tensor.to(kwargs["dtype"]), [first], {})
    return _elementwise(name, args, kwargs) if torch.Tag.pointwise in op.tags else NotImplemented


def _in_place(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What an in-place op would leave in its first argument."""
    target, *rest = args
    if name == "zero_" or (name == "fill_" and not isinstance(rest[0], Tensor) and rest[0] == 0):
        return _like(target, TableGradient(_rows(target).table))
    if name == "copy_":
        return rest[0] if rows_in(rest[0]) else NotImplemented
    if name == "index_put_" and len(rest[0]) == 1 and rows_in(mask := rest[0][0]) and mask.dtype == torch.bool:
        return NotImplemented if any(rest[2:]) else _elementwise("masked_fill", (target, mask, rest[1]), {})
    return _elementwise(name[:-1], args, kwargs)


def _assign(target: Any, compute: Callable[[], Any]) -> Any:
    if not (old := rows_in(target)):
        return NotImplemented
    new = rows_in(result := compute())
    if not new or result.dtype != target.dtype or not new.table.has_layout_of(old.table):
        return NotImplemented
    if old.terms and not new.can_step and not isinstance(old.table.stack, RowStack):
        return NotImplemented
    set_rows(target, new)
    return target


# Elementwise functions


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(aten, name, None)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags} if packet else set()
    return torch.Tag.pointwise in tags and not tags & {
        torch.Tag.nondeterministic_seeded,
        torch.Tag.data_dependent_output,
    }


def _elementwise(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not _is_elementwise(name):
        return NotImplemented
    if name in ("add", "sub") and (total := _sum_of_two(name, args[0], args[1], kwargs.get("alpha", 1))) is not None:
        return total
    if name == "mul" and not rows_in(args[0]):
        args = args[::-1]
    is_scaling = name in ("mul", "div") and not rows_in(args[1]) and bool(rows_in(args[0])) and not _rows(args[0]).fill
    if is_scaling and not kwargs and _rows(args[0]).can_step and not isinstance(_rows(args[0]).table.stack, RowStack):
        return _scaled(name, *args)
    if is_scaling and name == "mul" and (product := _masked(*args)) is not None:
        return product
    return _map(getattr(aten, name), args, kwargs, keeps_zeros=is_scaling)


def _sum_of_two(name: str, first: Any, second: Any, alpha: float) -> RowTensor | None:
    """It only joins their terms, which are added when the sum is needed."""
    a, b = rows_in(first), rows_in(second)
    if not (a and b and a.can_step and b.can_step and a.table.has_layout_of(b.table)):
        return None
    if not first.dtype == second.dtype == a.table.stack.plan.dtype:
        return None
    factor = alpha if name == "add" else -alpha
    return _like(first, a.plus(b if factor == 1 else _rows(_elementwise("mul", (second, factor), {}))))


def _masked(tensor: Any, mask: Any) -> RowTensor | None:
    """A product with a factor for each row, column or element, as in a hook that freezes some rows."""
    rows = _rows(tensor)
    if (
        _is_scalar(mask)
        or type(mask) is not Tensor
        or rows.table.is_sharded
        or not isinstance(rows.table.stack, RowStack)
    ):
        return None
    is_alike = mask.device == tensor.device and torch.promote_types(mask.dtype, tensor.dtype) == tensor.dtype
    if not is_alike or rows.summed is None or torch.broadcast_shapes(mask.shape, tensor.shape) != tensor.shape:
        return None
    factors = rows.at_own_rows(mask) if mask.ndim == 2 and len(mask) > 1 else mask
    return _like(tensor, rows.with_values(rows.summed.values * factors, 0))


def _scaled(name: str, tensor: Any, scalar: Any) -> Any:
    """For a stack that takes no gradient by row. Clipping gives all tables one factor, so they still step as one."""
    if not _is_scalar(scalar):
        return NotImplemented
    if _torch_compat.is_xla(scalar) and name == "mul":
        identity: object = _torch_compat.inside_functional(scalar)
    else:
        identity = scalar = _interned(float(scalar) if name == "mul" else 1 / float(scalar))
    return _like(tensor, _rows(tensor).scaled(torch.as_tensor(scalar).float().reshape(()), identity))


@functools.lru_cache(maxsize=1)
def _interned(number: float) -> float:
    return number


def _is_scalar(value: object) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and value.ndim <= 2 and not isinstance(value, Wrapper))


def _map(func: Any, args: Sequence[Any], kwargs: dict[str, Any], *, keeps_zeros: bool = False) -> Any:
    """A function of scalars and of gradients that have the same rows. It runs once more, for all other rows."""
    operands = _torch_compat.operands(args, kwargs)
    tensors = [one for one in operands if rows_in(one)]
    if not tensors or not all(rows_in(one) or _is_scalar(one) for one in operands):
        return NotImplemented
    summed = [_rows(one).summed for one in tensors]
    if len({None if one is None else (id(one.rows), id(one.live)) for one in summed}) > 1:
        return NotImplemented

    def call(of_rows: Callable[[Any], Any], of_scalar: Callable[[Tensor], Tensor]) -> Tensor:
        def operand(tensor: Tensor) -> Any:
            return of_rows(tensor) if rows_in(tensor) else of_scalar(tensor)

        own_args, own_kwargs = _torch_compat.map_operands(operand, args, kwargs)
        return func(*own_args, **own_kwargs)

    # As in torch's sparse tensors, scaling leaves zeros as they are. So its factor is not fetched from the device.
    on_host = functools.partial(torch.ones_like, device="cpu") if keeps_zeros else Tensor.cpu
    fill = call(lambda one: torch.full((1, 1), _rows(one).fill, dtype=one.dtype, device="cpu"), on_host)
    if not isinstance(fill, Tensor):
        return NotImplemented
    values = None if summed[0] is None else call(lambda one: one.cell.values.summed.values, lambda scalar: scalar)
    if values is not None and values.dtype == torch.bfloat16:  # Stacks take float32.
        values = values.float()
    return _like(tensors[0], _rows(tensors[0]).with_values(values, 0 if keeps_zeros else fill.item()), fill.dtype)


# Reductions over all elements

Reduce = Callable[[Reduction, Callable[[Tensor], Tensor]], Tensor]  # It reduces a function of each element.


def _norm(reduce: Reduce, size: int, order: float | None = 2) -> Tensor:
    order = 2 if order is None else order
    if order == 2:
        return reduce("sum", lambda x: x * x).sqrt()
    if math.isinf(order):
        return reduce("amax" if order > 0 else "amin", torch.abs)
    return reduce("sum", lambda x: x != 0) if order == 0 else reduce("sum", lambda x: x.abs() ** order) ** (1 / order)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda reduce, size: reduce("sum", torch.detach),
    "mean": lambda reduce, size: reduce("sum", torch.detach) / size,
    "count_nonzero": lambda reduce, size: reduce("sum", lambda x: x != 0),
    "any": lambda reduce, size: reduce("sum", lambda x: x != 0) > 0,
    "all": lambda reduce, size: reduce("sum", lambda x: x == 0) == 0,
    **dict.fromkeys(["max", "amax"], lambda reduce, size: reduce("amax", torch.detach)),
    **dict.fromkeys(["min", "amin"], lambda reduce, size: reduce("amin", torch.detach)),
    **dict.fromkeys(["norm", "linalg_vector_norm"], _norm),
}


def _reduction(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, gradient = args[0], _rows(args[0])
    order = args[1:2] if "norm" in name else ()
    if not all(_is_every_axis(one) for one in args[1 + len(order) :]) or kwargs.keys() - {"dtype"}:
        return NotImplemented
    dtype = op(torch.zeros(1, 1, dtype=tensor.dtype, device="cpu"), *args[1:], **kwargs).dtype

    def reduce(reduction: Reduction, function: Callable[[Tensor], Tensor]) -> Tensor:
        values = None if gradient.summed is None else function(gradient.summed.values)
        fill = function(torch.tensor(gradient.fill, dtype=torch.float64, device="cpu")).item()
        return gradient.with_values(values, fill).reduce(reduction)

    tensor.cell.owner.agree_before(f"running {name}() on the gradient of")
    return _REDUCTIONS[name](reduce, tensor.numel(), *order).to(dtype)


def _is_every_axis(argument: object) -> bool:
    """Whether a `dim` or a `keepdim` leaves a reduction one of all elements to a scalar."""
    return argument is None or argument is False or (isinstance(argument, list) and argument in ([], [0, 1], [-2, -1]))


# torch's Python functions


@Wrapper.implements(_torch_compat.unscale_gradients)
def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler`'s op. With a process group, all ranks skip the step if one has overflowed."""
    if ordinary := [one for one in gradients if not isinstance(one, Wrapper)]:
        _torch_compat.unscale_gradients(ordinary, found_inf, inverse_scale)
    for gradient in gradients:
        if isinstance(gradient, Wrapper):
            found_inf.masked_fill_(~gradient.isfinite().all(), 1)
            gradient.mul_(inverse_scale)


@Wrapper.implements(Tensor.mul_)
def _multiply(tensor: Tensor, factor: Any) -> Any:
    """Beside FSDP2's gradients, torch's clipping has a DTensor for its factor."""
    return tensor.mul_(dtensors.whole(factor)) if dtensors.is_dtensor(factor) else NotImplemented


def assign_data(tensor: Wrapper, values: Tensor, owner: Owner) -> None:
    """`tensor.data = values`, for any wrapper but a table's own Parameter."""
    values = without_functional_wrapper(values)
    is_wrapper = isinstance(values, Wrapper)
    tensor.point_at(values.detach() if is_wrapper else tensor.over(RowCell(owner, values.detach(), values.dtype)))  # type: ignore[arg-type]
