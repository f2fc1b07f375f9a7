"""Compiles a rule's trace into a function that steps one row in place."""

import functools
import math
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_tpu_embed._compiled import jit
from torch_tpu_embed._fused import vectors
from torch_tpu_embed._fused.vectors import FLOAT, FLOATS, INT32, INT64, LANES, Mask
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._rules.trace import ARITHMETIC, Operation, Trace, Untraceable, bounding_operators, trace

_EXPONENTS = (-2, -1, -0.5, 0.5, 1, 2, 3)  # These powers have faster forms, so they are compiled in.
_NORMS = (1, 2, math.inf)


def compile_rule(plan: StackPlan) -> tuple[int, np.ndarray]:
    """Raises `Untraceable` for a rule that must run as torch ops.

    The width and the rule's numbers are operands, so that rules of one form share their code.
    """
    assert plan.formula is not None
    recorded = trace(plan.formula, plan.dim)
    recorded.check(_OPERATORS)
    constants: list[float] = []
    operations = tuple(_without_numbers(operation, constants) for operation in recorded.operations)
    rowwise = tuple(field.rowwise for field in plan.fields.values())
    address = _compile(recorded._replace(operations=operations), rowwise, plan.dtype == torch.bfloat16)
    with np.errstate(over="ignore"):
        return (address, np.array(constants, np.float32))


class _Constant(NamedTuple):
    """An entry of the constants that `compile_rule` returns."""

    number: int


def _without_numbers(operation: Operation, constants: list[float]) -> Operation:
    name, arguments, keywords = operation
    if name == "linalg_vector_norm" and arguments[1] not in _NORMS:
        raise Untraceable(f"uses a norm of order {arguments[1]}")
    if name == "linalg_vector_norm" or (name == "pow" and arguments[1] in _EXPONENTS):
        return operation

    def replace(argument: Any) -> Any:
        if not isinstance(argument, int | float):
            return argument
        constants.append(argument)
        return _Constant(len(constants) - 1)

    given = tuple((key, value if value in (1, -1) else replace(value)) for key, value in keywords)
    return Operation(name, tuple(map(replace, arguments)), given)


def _step_row(tables: int, row: int, gradient: int, rate: int, constants: int, dim: int) -> None:
    """All but `row` and `dim` are addresses. `tables` is that of the addresses of one table's fields."""
    emit_step(tables, row, gradient, rate, constants, dim)  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _compile(steps: Trace, rowwise: tuple[bool, ...], half: bool) -> int:
    @intrinsic
    def emit_step(typing: Any, tables: Any, row: Any, gradient: Any, rate: Any, constants: Any, dim: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
            _Emitter(builder, rowwise, half, *arguments).emit(steps)

        return types.void(tables, row, gradient, rate, constants, dim), emit

    return jit.function_address(jit.specialized(_step_row, emit_step=emit_step), repr((steps, rowwise, half)))


# A trace is first replayed into expressions, since each loop over the columns needs only some of its values.


def _arithmetic(name: str, *, reflected: bool = False) -> Callable[..., "_Expression"]:
    return (lambda a, b: _Expression(name, b, a)) if reflected else (lambda a, b: _Expression(name, a, b))


class _Expression:
    """`name` is one of `_Emitter`'s instructions, or an LLVM function. A condition is 1 where it holds, or else 0."""

    def __init__(self, name: str, *operands: Any, varies: bool | None = None) -> None:
        self.name, self.operands = name, operands
        self.inputs = [operand for operand in operands if isinstance(operand, _Expression)]
        self.varies: bool = (
            any(one.varies for one in self.inputs) if varies is None else varies
        )  # from column to column

    __add__, __radd__ = _arithmetic("fadd"), _arithmetic("fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul"), _arithmetic("fmul", reflected=True)
    __truediv__ = _arithmetic("fdiv")

    def __rtruediv__(self, other: Any) -> "_Expression":
        if other == 1 and self.name == "fdiv" and self.operands[0] == 1 and self.operands[1].name == "sqrt":
            return self.operands[1]
        return _Expression("fdiv", other, self)


def _function(name: str) -> Callable[..., _Expression]:
    return functools.partial(_Expression, name)


_sqrt, _abs, _where, _max, _min = map(_function, ("sqrt", "fabs", "where", "max", "min"))


def _reduce(name: str, values: _Expression) -> _Expression:
    return _Expression("reduce", values, name, varies=False)


def _compare(relation: str) -> Callable[..., _Expression]:
    return lambda a, b: _Expression("compare", a, b, relation)


_less, _differs = _compare("<"), _compare("!=")


def _pow(base: _Expression, exponent: Any) -> _Expression:
    if isinstance(exponent, _Expression):
        return _Expression("pow", base, exponent)
    if exponent < 0:
        return 1 / _pow(base, -exponent)
    return _sqrt(base) if exponent == 0.5 else functools.reduce(operator.mul, [base] * int(exponent))


def _lerp(start: _Expression, end: _Expression, weight: _Expression) -> _Expression:
    """As in torch, it goes from the nearer side, so that a large value on the other does not round it away."""
    span = end - start
    return _where(_less(_abs(weight), 0.5), start + weight * span, end - span * (1 - weight))


def _norm(values: _Expression, order: float) -> _Expression:
    if order == 2:
        return _sqrt(_reduce("fadd", values * values))
    return _reduce("fadd" if order == 1 else "max", _abs(values))


_RELATIONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OPERATORS: dict[str, Callable[..., _Expression]] = {
    **ARITHMETIC,
    **bounding_operators(_max, _min),
    **{name: _function(name) for name in ("sqrt", "exp", "log", "where")},
    **{name: _compare(relation) for name, relation in _RELATIONS.items()},
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _differs(a, 0) * _differs(b, 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _max(_differs(a, 0), _differs(b, 0))),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: 1 - _differs(a, 0)),
    **dict.fromkeys(("sign", "sgn"), lambda a: _less(0, a) - _less(a, 0)),
    "constant": lambda a: a,
    "isnan": lambda a: _differs(a, a),
    "masked_fill": lambda a, condition, value: _where(condition, value, a),
    "abs": _abs,
    "rsqrt": lambda a: 1 / _sqrt(a),
    "sigmoid": lambda a: 1 / (1 + _Expression("exp", -1 * a)),
    "pow": _pow,
    "lerp": _lerp,
    "sum": functools.partial(_reduce, "fadd"),
    "mean": lambda a: _reduce("fadd", a) / _Expression("dim"),
    "amax": functools.partial(_reduce, "max"),
    "amin": functools.partial(_reduce, "min"),
    "linalg_vector_norm": _norm,
}
_IDENTITIES = {"fadd": 0.0, "max": -math.inf, "min": math.inf}


def _in_order(expressions: Sequence[_Expression], known: Container[_Expression]) -> Iterator[_Expression]:
    """They and all that they need, unless it is known, each after its inputs. A rule may be too deep to recurse."""
    waiting, done = list(reversed(expressions)), set()
    while waiting:
        if (expression := waiting[-1]) in done or expression in known:
            waiting.pop()
        elif missing := [one for one in expression.inputs if one not in done and one not in known]:
            waiting.extend(reversed(missing))
        else:
            done.add(expression)
            yield expression


class _Emitter:
    """Emits one loop over the columns for each reduction, and a last one that stores the results.

    Every value is a vector. One that does not vary has equal lanes, and is computed before the loop that needs it.
    """

    def __init__(self, builder: ir.IRBuilder, rowwise: tuple[bool, ...], half: bool, *arguments: ir.Value) -> None:
        tables, row, self._gradient, self._rate, self._constants, self._dim = arguments
        self._builder, self._rowwise = builder, rowwise
        self._halves = [half, *(False for _ in rowwise[1:])]
        self._fields = []  # the address of this row in each
        for number, (is_rowwise, is_half) in enumerate(zip(rowwise, self._halves)):
            elements = row if is_rowwise else builder.mul(row, self._dim)
            offset = builder.mul(elements, INT64(2 if is_half else 4))
            self._fields.append(builder.add(builder.load(self._pointer(tables, number, INT64)), offset))
        self._known: dict[_Expression, ir.Value] = {}

    def emit(self, steps: Trace) -> None:
        fields = [
            _Expression("scalar", address, 0) if is_rowwise else _Expression("row", address, is_half, varies=True)
            for address, is_rowwise, is_half in zip(self._fields, self._rowwise, self._halves)
        ]
        gradient = _Expression("row", self._gradient, False, varies=True)
        operators = {name: functools.partial(self._apply, function) for name, function in _OPERATORS.items()}
        results = steps.replay(operators, [gradient, *fields, _Expression("scalar", self._rate, 0)])
        self._prepare(results)

        def store(column: ir.Value, mask: Mask) -> None:
            known = dict(self._known)
            values = [self._value(result, known, column, mask) for result in results]
            for value, address, is_rowwise, is_half in zip(values, self._fields, self._rowwise, self._halves):
                if not is_rowwise:
                    vectors.store(self._builder, value, address, column, mask, is_half)

        vectors.for_columns(self._builder, self._dim, store)
        for result, address, is_rowwise in zip(results, self._fields, self._rowwise):
            if is_rowwise:
                first = self._builder.extract_element(self._known[result], INT32(0))
                self._builder.store(first, self._pointer(address, 0, FLOAT))

    def _apply(self, function: Callable[..., _Expression], *arguments: Any, **keywords: Any) -> _Expression:
        def load(argument: Any) -> Any:
            is_constant = isinstance(argument, _Constant)
            return _Expression("scalar", self._constants, argument.number) if is_constant else argument

        return function(*map(load, arguments), **{key: load(value) for key, value in keywords.items()})

    def _pointer(self, address: ir.Value, index: int, kind: ir.Type) -> ir.Value:
        return self._builder.gep(self._builder.inttoptr(address, kind.as_pointer()), [INT64(index)])

    def _prepare(self, expressions: list[_Expression]) -> None:
        """Computes all that they need which does not vary."""
        for expression in _in_order(expressions, ()):
            if expression.name == "reduce":
                self._known[expression] = self._reduce(*expression.operands)
            elif not expression.varies:
                self._value(expression, self._known, None, None)

    def _reduce(self, expression: _Expression, name: str) -> ir.Value:
        builder, identity = self._builder, vectors.floats(_IDENTITIES[name])
        total = cgutils.alloca_once_value(builder, identity)

        def accumulate(column: ir.Value, mask: Mask) -> None:
            value = self._value(expression, dict(self._known), column, mask)
            value = value if mask is None else builder.select(mask, value, identity)
            builder.store(self._instruction(name, builder.load(total), value), total)

        vectors.for_columns(builder, self._dim, accumulate)
        value = builder.load(total)
        for distance in (1 << power for power in range(LANES.bit_length() - 1)):
            partners = ir.VectorType(INT32, LANES)([lane ^ distance for lane in range(LANES)])
            value = self._instruction(name, value, builder.shuffle_vector(value, value, partners))
        return value

    def _value(self, expression: Any, known: dict[_Expression, ir.Value], column: Any, mask: Mask) -> Any:
        if not isinstance(expression, _Expression):
            return expression if isinstance(expression, str) else vectors.floats(expression)
        for needed in _in_order([expression], known):
            builder, name, operands = self._builder, needed.name, needed.operands
            if name == "row":
                known[needed] = vectors.load(builder, operands[0], column, mask, operands[1])
            elif name == "scalar":
                known[needed] = vectors.splat(builder, builder.load(self._pointer(*operands, FLOAT)))  # type: ignore[call-arg]
            elif name == "dim":
                known[needed] = vectors.splat(builder, builder.sitofp(self._dim, FLOAT))
            else:
                known[needed] = self._instruction(name, *(self._value(one, known, column, mask) for one in operands))
        return known[expression]

    def _instruction(self, name: str, *operands: Any) -> ir.Value:
        builder = self._builder
        if name in ("fadd", "fsub", "fmul", "fdiv"):
            return getattr(builder, name)(*operands)
        if name == "compare":
            a, b, relation = operands
            compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
            return builder.uitofp(compare(relation, a, b), FLOATS)
        if name == "where":
            return builder.select(builder.fcmp_unordered("!=", operands[0], vectors.floats(0)), *operands[1:])
        if name in ("max", "min"):  # As in torch, a NaN wins.
            a, b = operands
            wins = builder.fcmp_ordered(">" if name == "max" else "<", a, b)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("uno", a, a)), a, b)
        return vectors.call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, *operands)
