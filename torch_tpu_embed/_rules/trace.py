"""Records a rule as a list of operators, for the targets that cannot run torch ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._rules.base import Formula


class Untraceable(Exception):
    """Says what a rule does that a trace, or its target, cannot. The text follows the rule's name."""


@dataclass(frozen=True)
class Value:
    """An operand, or after them the result of an operation, by number.

    The operands are the gradient, the rows, each slot and the rate.
    """

    number: int


class Operation(NamedTuple):
    name: str  # ATen's, without the underscore of an in-place operator
    arguments: tuple[Any, ...]  # `Value`s and plain values
    keywords: tuple[tuple[str, Any], ...] = ()


class Trace(NamedTuple):
    """A step of one row. Each value has either an entry for every column, or one that broadcasts to them."""

    operations: tuple[Operation, ...]
    results: tuple[Value, ...]  # the rows, and each slot

    def check(self, operators: Mapping[str, Any]) -> None:
        if missing := sorted({operation.name for operation in self.operations}.difference(operators)):
            raise Untraceable(f"uses {', '.join(missing)}")

    def replay(self, operators: Mapping[str, Callable[..., Any]], operands: Sequence[Any]) -> list[Any]:
        """The results, computed with a target's own operators on its own kind of value."""
        values = list(operands)

        def resolve(argument: Any) -> Any:
            return values[argument.number] if isinstance(argument, Value) else argument

        for name, arguments, keywords in self.operations:
            values.append(operators[name](*map(resolve, arguments), **{key: resolve(one) for key, one in keywords}))
        return [values[result.number] for result in self.results]


# These serve every target whose values have Python's arithmetic.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -1 * a,
    "reciprocal": lambda a: 1 / a,
    "addcmul": lambda a, b, c, value=1: a + value * b * c,
    "addcdiv": lambda a, b, c, value=1: a + value * b / c,
    "lerp": lambda a, b, weight: a + weight * (b - a),
}


def bounding_operators(maximum: Callable[..., Any], minimum: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The operators that follow from a target's own elementwise maximum and minimum."""

    def clamp(values: Any, low: Any = None, high: Any = None) -> Any:
        values = values if low is None else maximum(values, low)
        return values if high is None else minimum(values, high)

    return {
        "maximum": maximum,
        "minimum": minimum,
        "clamp": clamp,
        "clamp_min": maximum,
        "clamp_max": minimum,
        "relu": lambda a: maximum(a, 0),
    }


CONDITIONS: tuple[str, ...] = ("gt", "ge", "lt", "le", "eq", "ne", "isnan")
CONDITIONS += tuple(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not"))
REDUCTIONS = ("sum", "mean", "amax", "amin", "linalg_vector_norm")  # of each row; only the norm keeps an argument

_SAME_VALUES = ("alias", "clone", "detach", "expand", "squeeze", "unsqueeze", "view", "_to_copy", "_unsafe_view")
_FILLS = (
    "zeros_like",
    "ones_like",
    "full_like",
    "zeros",
    "ones",
    "full",
    "new_zeros",
    "new_ones",
    "new_full",
    "scalar_tensor",
    "lift_fresh",
)
# These reach a tensor's memory without an operator, so a trace would miss what is done with it.
_UNSEEN = frozenset(
    ("numpy", "tolist", "apply_", "map_", "map2_", "data_ptr", "untyped_storage", "__array__", "__dlpack__")
)


def trace(formula: Formula, dim: int) -> Trace:
    """It raises `Untraceable` unless batches of two sizes, with other values, give one trace."""
    with _torch_compat.inference_mode(False):  # That mode would hide which operators a function is made of.
        first, second = (_Recorder(count, dim).record(formula) for count in [n for n in (2, 3, 4) if n != dim][:2])
    if first != second:
        raise Untraceable("takes other steps for other values or numbers of rows")
    return first


def sample_operands(formula: Formula, count: int, dim: int) -> list[Tensor]:
    """Operands of `count` rows, in the order of `Value`. Each count has values of its own."""
    options: dict[str, Any] = {"generator": torch.Generator("cpu").manual_seed(count), "dtype": torch.float32}
    gradient, rows = (torch.randn(count, dim, device="cpu", **options) for _ in range(2))
    widths = [*(1 if slot.rowwise else dim for slot in formula.slots), 1]
    return [gradient, rows, *(torch.rand(count, width, device="cpu", **options) + 0.5 for width in widths)]


def signature(formula: Formula, operands: Sequence[Tensor]) -> list[Any]:
    """What a step calls, with which numbers, and its results. It changes when the trace does, and costs much less."""
    gradient, rows, *slots, rate = operands
    with torch.no_grad(), torch.device("cpu"), _Calls() as calls:
        rows, new_slots = formula.step(rows, tuple(slots), gradient, rate)
    return [*calls.made, *(tensor.detach().numpy().tobytes() for tensor in (rows, *new_slots))]


class _Calls(TorchFunctionMode):
    """Lists the name of each torch function that is called, with the text of its arguments other than tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[str, list[Any]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.made.append((getattr(func, "__name__", ""), _texts([*args, *kwargs.items()] if kwargs else args)))
        return func(*args, **(kwargs or {}))


def _texts(values: Sequence[Any]) -> list[Any]:
    plain = [value for value in values if not isinstance(value, Tensor)]
    return [_texts(value) if isinstance(value, (tuple, list)) else repr(value) for value in plain]


class _Recorder:
    """Values are found by their memory, so that a change in place also reaches the views of a tensor."""

    def __init__(self, count: int, dim: int) -> None:
        self._count, self._dim = count, dim
        self._values: dict[int, Value] = {}
        self._tensors: list[Tensor] = []  # They are kept, so that no two have one address.
        self._operations: list[Operation] = []
        self._value_count = 0

    def record(self, formula: Formula) -> Trace:
        gradient, rows, *slots, rate = sample_operands(formula, self._count, self._dim)
        for operand in (gradient, rows, *slots, rate):
            self._define(operand)
        with torch.no_grad(), torch.device("cpu"), _Calls() as calls, _torch_compat.observing_operators(self._observe):
            rows, new_slots = formula.step(rows, tuple(slots), gradient, rate)
        if unseen := _UNSEEN.intersection(name for name, _ in calls.made):
            raise Untraceable(f"reads a tensor's memory, with {min(unseen)}")
        return Trace(tuple(self._operations), tuple(map(self._argument, (rows, *new_slots))))

    def _define(self, tensor: Tensor, value: Value | None = None) -> None:
        self._tensors.append(tensor)
        self._values[tensor.untyped_storage().data_ptr()] = value or Value(self._value_count)
        self._value_count += value is None

    def _argument(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return tuple(map(self._argument, argument)) if isinstance(argument, list) else argument
        if (value := self._values.get(argument.untyped_storage().data_ptr())) is None:
            raise Untraceable("reads a tensor that is none of its arguments")
        return value

    def _observe(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any) -> None:
        name, count, dim = name.removesuffix("_"), self._count, self._dim
        if not isinstance(result, Tensor):
            raise Untraceable("reads the value of a tensor, or splits one")
        if result.shape not in ((), (count,), (count, 1), (count, dim)):
            raise Untraceable(f"uses {name} for something other than a value for each row or element")
        is_condition = name in CONDITIONS or (name in _SAME_VALUES and arguments[0].dtype == torch.bool)
        if result.dtype != torch.float32 and not (is_condition and result.dtype == torch.bool):
            raise Untraceable(f"uses {name} in {result.dtype}")
        if name in _SAME_VALUES:
            self._define(result, self._argument(arguments[0]))
            return
        if name == "lift_fresh" and result.ndim:
            raise Untraceable("reads a tensor that is none of its arguments")
        if name in _FILLS:
            operation = Operation("constant", (result.flatten()[0].item(),))
        elif name in REDUCTIONS:
            operation = self._reduction(name, arguments, result)
        else:
            given = tuple((key, self._argument(value)) for key, value in keywords.items() if value is not None)
            if any(key not in ("alpha", "value") for key, _ in given):
                raise Untraceable(f"uses {name} with {', '.join(keywords)}")
            operation = Operation(name, tuple(map(self._argument, arguments)), given)
        self._operations.append(operation)
        self._define(result)

    def _reduction(self, name: str, arguments: Sequence[Any], result: Tensor) -> Operation:
        if arguments[0].shape != (self._count, self._dim) or result.numel() != self._count:
            raise Untraceable(f"uses {name} over something other than the elements of each row")
        order = (arguments[1],) if name == "linalg_vector_norm" else ()
        return Operation(name, (self._argument(arguments[0]), *order))
