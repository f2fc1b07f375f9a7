"""The `.grad` of a handle: an empty tensor that answers for the table's dense gradient, at the cost of the batch.

That gradient is the merged rows, and zeros everywhere else. So whatever treats all elements alike can be answered:
elementwise functions, reductions over all elements, and changes in place that leave zeros as they are. Any other call
warns, and runs on the empty tensor.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._core.table_gradient import Piece
from torch_tpu_embed._runtime import runtime_of
from torch_tpu_embed._tables.notices import Notices
from torch_tpu_embed._tables.reductions import find_reduction
from torch_tpu_embed._tables.tensor_calls import arguments_of_type, is_metadata, name_of, names
from torch_tpu_embed._torch_compat import never_compiled, without_subclass_overrides

_SCALING = names("mul multiply div divide true_divide __mul__ __rmul__ __truediv__")
_CLAMPING = names("clamp clip clamp_min clamp_max minimum maximum")
_CONVERSIONS = names("to type type_as cpu cuda float double half bfloat16 bool int long contiguous conj")
_ELEMENTWISE = (_SCALING | _CLAMPING | _CONVERSIONS) | names(
    """clone abs absolute neg negative sign sgn square sqrt pow exp log log1p log2 log10 tanh round add sub subtract
    isfinite isnan isinf isposinf isneginf nan_to_num masked_fill fill where eq ne lt le gt ge logical_not logical_and
    logical_or __add__ __radd__ __sub__ __rsub__ __pow__ __eq__ __ne__ __invert__ __and__ __or__"""
)
_AUGMENTED = {"__imul__": "mul_", "__idiv__": "div_", "__itruediv__": "div_", "__ipow__": "pow_"}


class Unanswerable(Exception):
    """A call needs more than the row gradients can tell. The text, if any, says why."""


class Values(NamedTuple):
    """What a `GradientTensor` stands for, beyond the elements of its own."""

    pieces: list[Piece]
    layout: object  # The pieces of two values line up if this is equal.
    background: Tensor | None  # a host scalar: what the rows with no gradient hold, if the host knows


class Source(Protocol):
    """Where a `GradientTensor` keeps its values. `read` and `write` may raise `Unanswerable`."""

    table_name: str
    notices: Notices

    def read(self) -> Values: ...

    def write(self, values: Values) -> None: ...

    def zero(self) -> None: ...


class _Computed:
    """The result of a function of gradients, which no longer follows them."""

    def __init__(self, origin: Source, values: Values) -> None:
        self.table_name, self.notices, self._values = origin.table_name, origin.notices, values

    def read(self) -> Values:
        return self._values

    def write(self, values: Values) -> None:
        self._values = _copied(values)

    def zero(self) -> None:
        pieces = [piece._replace(values=torch.zeros_like(piece.values)) for piece in self._values.pieces]
        self._values = Values(pieces, self._values.layout, zero_background())


def _copied(values: Values) -> Values:
    """What a source reads may share its memory."""
    return values._replace(pieces=[piece._replace(values=piece.values.clone()) for piece in values.pieces])


def zero_background() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


class GradientTensor(Tensor):
    """It has elements of its own only where `torch.cat` has joined dense gradients to it."""

    cell: list[Source]  # It holds the source. Tensors that would share memory in torch share it.

    @staticmethod
    def over(source: Source, own: Tensor) -> "GradientTensor":
        tensor = _torch_compat.as_subclass(GradientTensor, own)
        tensor.cell = [source]
        return tensor

    @property
    def source(self) -> Source:
        return self.cell[0]

    @never_compiled
    def alias(self) -> "GradientTensor":
        with without_subclass_overrides():
            tensor = _torch_compat.as_subclass(GradientTensor, Tensor.detach(self))
        tensor.cell = self.cell
        return tensor

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if is_metadata(name):
            with without_subclass_overrides():
                return func(*args, **kwargs)
        return _call(func, name, args, kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, values: Tensor) -> None:
        assign_data(self, values)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the row gradients of table {self.source.table_name!r}>"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        _warn(self, "Pickling", Unanswerable())
        with without_subclass_overrides():
            return self.detach().__reduce_ex__(protocol)


@never_compiled
def assign_data(target: GradientTensor, values: Tensor) -> None:
    """Does `target.data = values`. As in torch, the two are then one, and earlier aliases keep the old values."""
    try:
        if not isinstance(values, GradientTensor):
            raise Unanswerable
        with without_subclass_overrides():
            if isinstance(source := target.source, _Computed):
                Tensor.data.__set__(target, values)  # type: ignore[attr-defined]
            elif values.cell is not target.cell:
                former = _Computed(source, _copied(source.read()))
                source.write(values.source.read())
                target.cell[0], values.cell[0] = former, source
        target.cell = values.cell
    except Unanswerable as reason:
        _warn(target, "Assignment", reason)


def _call(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        raise RuntimeError(
            "GradScaler is not supported, since it does not unscale row gradients. "
            "Use bfloat16 autocast, which needs no scaling, or pass enabled=False."
        )
    method = name.removeprefix("_foreach_")
    is_foreach = method != name and hasattr(Tensor, method) and isinstance(args[0], list | tuple)
    if is_foreach and not method.startswith("addc"):  # These take scalars in another way.
        return _for_each(method, args, kwargs)
    try:
        with without_subclass_overrides():
            return _answer(func, _AUGMENTED.get(name, name), args, kwargs)
    except Unanswerable as reason:
        _warn(next(arguments_of_type(GradientTensor, args, kwargs)), f"{name}()", reason)
    with without_subclass_overrides():
        return func(*args, **kwargs)


def _warn(tensor: GradientTensor, action: str, reason: Unanswerable) -> None:
    if tensor.source.notices.is_in_other_optimizer():
        return
    why = str(reason) or (
        "That .grad is empty, and stands for the row gradients only in norms and other reductions over all elements, "
        "tests, scaling, clamping and zeroing. Read rows with table.read_rows(ids, 'gradient'), change them with a "
        "hook on the module's output, or give the table no rule."
    )
    source = tensor.source
    source.notices.warn(why, f"{action} does not reach the gradient of table {source.table_name!r}. {why}")


def _for_each(method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = {"p" if key == "ord" else key: value for key, value in kwargs.items()}
    results = [
        getattr(tensor, method)(*(one[index] if isinstance(one, list | tuple) else one for one in args[1:]), **kwargs)
        for index, tensor in enumerate(args[0])
    ]
    return args[0] if method.endswith("_") else tuple(results)


def _answer(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (out := kwargs.get("out")) is not None:
        return _assign(out, _answer(func, name, args, {**kwargs, "out": None}))
    kwargs = {key: value for key, value in kwargs.items() if key != "out"}
    if name in ("cat", "concat") and args:
        return _join(func(*args, **kwargs), args[0])
    if name in _ELEMENTWISE:
        return _map(func, name, args, kwargs)
    if not args or not isinstance(tensor := args[0], GradientTensor):
        raise Unanswerable
    rest = args[1:]
    if name == "detach" or _flattens(name, rest, kwargs):
        return tensor.alias()
    if name == "zero_" or (name == "fill_" and rest and isinstance(rest[0], numbers.Real) and rest[0] == 0):
        tensor.source.zero()
        return tensor.zero_()
    if name == "copy_" and rest:
        return _assign(tensor, rest[0])
    if name == "__setitem__" and isinstance(rest[0], GradientTensor):
        return _assign(tensor, _map(torch.masked_fill, "masked_fill", args, kwargs))
    if name.endswith("_") and name[:-1] in _ELEMENTWISE:
        return _assign(tensor, _map(getattr(torch, name[:-1]), name[:-1], args, kwargs))
    if name in ("dot", "vdot"):
        return _reduce(_map(torch.mul, "mul", args, {}), "sum", (), {})
    return _reduce(tensor, name, rest, kwargs)


def _flattens(name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name in ("view", "reshape"):
        return rest in ((-1,), ((-1,),), ([-1],))
    return name in ("flatten", "ravel") and not rest and not kwargs


def _reduce(tensor: GradientTensor, name: str, rest: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    if (reduction := find_reduction(name, rest, kwargs)) is None:
        raise Unanswerable
    pieces = [piece for piece in tensor.source.read().pieces if piece.values.shape[0]]
    if tensor.numel():
        pieces.append(Piece(tensor.reshape(1, -1)))
    result = reduction(pieces)
    return result.to(kwargs.get("dtype") or (tensor.dtype if result.is_floating_point() else result.dtype))


def _join(own: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    sources = [tensor.source for tensor in tensors if isinstance(tensor, GradientTensor)]
    pieces = [piece for source in sources for piece in _copied(source.read()).pieces]
    return GradientTensor.over(_Computed(sources[0], Values(pieces, object(), None)), own)


def _map(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An elementwise function of gradients that line up, and of scalars."""
    if name in _CONVERSIONS:
        if (converted := func(*args, **kwargs)) is args[0] or not isinstance(args[0], GradientTensor):
            return converted
        if not isinstance(converted, Tensor):  # `type()` gives a name.
            return converted
        # The target may have been given as a tensor, which is no operand.
        func, args, kwargs = lambda tensor: tensor.to(converted.device, converted.dtype), args[:1], {}
    operands = list(arguments_of_type(Tensor, args, kwargs))
    gradients = [one for one in operands if isinstance(one, GradientTensor)]
    if any(one.numel() != 1 or one.ndim > 1 for one in operands if not isinstance(one, GradientTensor)):
        raise Unanswerable
    if name == "where" and len(args) + len(kwargs) == 1:  # It gives indices.
        raise Unanswerable
    if name == "clone" and gradients[0].source.notices.is_in_other_optimizer():  # It would be kept as its state.
        raise Unanswerable
    values = {id(one): one.source.read() for one in gradients}
    first = values[id(gradients[0])]
    if any(one.layout != first.layout for one in values.values()):
        raise Unanswerable

    def apply(substitute: Callable[[Any], Any]) -> Tensor:
        return func(*map(substitute, args), **{key: substitute(value) for key, value in kwargs.items()})

    own, pieces = func(*args, **kwargs), []
    for index, (old, counts) in enumerate(first.pieces):
        new = apply(lambda one, index=index: values[id(one)].pieces[index].values if id(one) in values else one)  # type: ignore[misc]
        pieces.append(Piece(new.clone() if new is old else new, None if counts is None else counts.to(new.device)))
    result = Values(pieces, first.layout, _background(name, values, operands, apply))
    return GradientTensor.over(_Computed(gradients[0].source, result), own)


def _background(
    name: str, values: dict[int, Values], operands: Sequence[Tensor], apply: Callable[[Callable[[Any], Any]], Tensor]
) -> Tensor | None:
    """What an elementwise function makes of the rows with no gradient, found without running a graph.

    Scaling is taken to leave zeros as they are, and so is clamping to bounds that the host cannot read.
    """
    backgrounds = [one.background for one in values.values()]
    if any(one is None for one in backgrounds):
        return None
    if name in _CONVERSIONS:
        return backgrounds[0]
    are_zeros = not any(backgrounds)
    if name in _SCALING and len(values) == 1 and are_zeros and id(operands[0]) in values:
        return backgrounds[0]
    if any(id(one) not in values and runtime_of(one.device).is_lazy for one in operands):
        return backgrounds[0] if are_zeros and name in _CLAMPING | {"mul"} else None

    def on_host(one: Any) -> Any:
        if id(one) in values:
            return values[id(one)].background
        return one.cpu().reshape(()) if isinstance(one, Tensor) else one

    return apply(on_host)


def _assign(target: Tensor, tensor: object) -> Tensor:
    if not isinstance(target, GradientTensor) or not isinstance(tensor, GradientTensor):
        raise Unanswerable
    if tensor.cell is not target.cell:
        target.source.write(tensor.source.read())
        if target.numel():
            target.copy_(tensor)
    return target
