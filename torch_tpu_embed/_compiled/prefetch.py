"""`prefetch`: lets a kernel ask for memory before it needs it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Starts loading the first cache line of `array[index]`, to be written. An index out of range does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        fields = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(
            context.cast(builder, arguments[1], index, types.intp), builder.extract_value(fields.strides, 0)
        )
        address = builder.gep(builder.bitcast(fields.data, cgutils.voidptr_t), [offset])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, cgutils.int32_t(1), cgutils.int32_t(3), cgutils.int32_t(1)])

    return types.void(array, index), generate
