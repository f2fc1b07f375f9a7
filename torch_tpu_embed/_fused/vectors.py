"""LLVM code that works on a row 16 columns at a time, whatever its width. LLVM fits that to the processor."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

LANES = 16
INT16, INT32, INT64, FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, _HALVES, _WORDS = (ir.VectorType(kind, LANES) for kind in (FLOAT, INT16, INT32))

Mask: TypeAlias = ir.Value | None  # the lanes that are inside the row, or None for all


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    blank = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, INT32(0)), blank, _WORDS(None))


def floats(value: float) -> ir.Constant:
    return FLOATS([float(value)] * LANES)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: Any) -> ir.Value:
    """Calls one of LLVM's own functions."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def for_columns(builder: ir.IRBuilder, dim: ir.Value, body: Callable[[ir.Value, Mask], None]) -> None:
    """Emits `body(column, mask)` for each run of columns."""
    whole = builder.and_(dim, INT64(-LANES))
    with cgutils.for_range_slice(builder, INT64(0), whole, INT64(LANES)) as (column, _):
        body(column, None)
    with builder.if_then(builder.icmp_signed("<", whole, dim)):
        rest = splat(builder, builder.trunc(builder.sub(dim, whole), INT32))
        body(whole, builder.icmp_signed("<", _WORDS(list(range(LANES))), rest))


def _pointer(builder: ir.IRBuilder, address: ir.Value, column: ir.Value, kind: ir.VectorType) -> ir.Value:
    return builder.bitcast(
        builder.gep(builder.inttoptr(address, kind.element.as_pointer()), [column]), kind.as_pointer()
    )


def _suffix(kind: ir.VectorType) -> str:
    return f"v{LANES}{'f32' if kind is FLOATS else 'i16'}.p0"


def load(builder: ir.IRBuilder, address: ir.Value, column: ir.Value, mask: Mask, half: bool = False) -> ir.Value:
    """Columns of a float32 row, or if `half` a bfloat16 one, as float32. Lanes outside the row are 0."""
    kind = _HALVES if half else FLOATS
    pointer = _pointer(builder, address, column, kind)
    if mask is None:
        values = builder.load(pointer, align=1)
    else:
        values = call(builder, f"llvm.masked.load.{_suffix(kind)}", kind, pointer, INT32(1), mask, kind(None))
    return builder.bitcast(builder.shl(builder.zext(values, _WORDS), _words(16)), FLOATS) if half else values


def store(
    builder: ir.IRBuilder, values: ir.Value, address: ir.Value, column: ir.Value, mask: Mask, half: bool = False
) -> None:
    kind = _HALVES if half else FLOATS
    pointer, values = _pointer(builder, address, column, kind), _rounded(builder, values) if half else values
    if mask is None:
        builder.store(values, pointer, align=1)
    else:
        call(builder, f"llvm.masked.store.{_suffix(kind)}", ir.VoidType(), values, pointer, INT32(1), mask)


def _words(value: int) -> ir.Constant:
    return _WORDS([value] * LANES)


def _rounded(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The bits of the nearest bfloat16, with ties to even, as torch rounds."""
    bits = builder.bitcast(values, _WORDS)
    is_odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))
    nearest = builder.lshr(builder.add(builder.add(bits, _words(0x7FFF)), is_odd), _words(16))
    return builder.trunc(
        builder.select(builder.fcmp_unordered("uno", values, values), _words(0x7FC0), nearest), _HALVES
    )
