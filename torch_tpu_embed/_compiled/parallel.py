"""`parallel`: a kernel whose tasks run on the threads that torch's own ops use.

Those threads spin for a while after each op. So they start at once, and any others would compete with them.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._compiled import jit, process, threads

# Numba checks a signed index for a negative value on every use, and an unsigned one never.
signed: Any = np.int64
unsigned: Any = np.uint64

_TASKS_PER_THREAD = 4  # A thread that is slow or late then takes fewer.
_NEXT_TASK, _TASK_COUNT, _FAILED = range(3)  # the entries of `progress`


def task_count(work: int, least: int) -> int:
    """How many tasks to divide `work` among, if one is worth a thread from `least` on."""
    count = threads.count()
    return 1 if count == 1 else max(min(work // least, _TASKS_PER_THREAD * count), 1)


def in_task(function: jit.Function) -> jit.Function:
    """A function for tasks to call. It counts no references to arrays, since all threads would write those counts."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "error_model": "numpy"}
    return cast(jit.Function, numba.njit(_nrt=False, **options)(function))


@intrinsic(prefer_literal=True)
def stack_int32s(typing: Any, count: Any) -> Any:
    """An array of a constant number of unset values, which lasts until the calling function returns."""
    kind = jit.array(np.int32, written=True)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, _: Any) -> Any:
        array, size = context.make_array(kind)(context, builder), context.get_constant(types.intp, 4)
        values = cgutils.alloca_once(builder, ir.IntType(32), count.literal_value)
        shape = [context.get_constant(types.intp, count.literal_value)]
        context.populate_array(array, data=values, shape=shape, strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(count), emit


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """Turns `task(number, count, *arguments)` into `run(count, *arguments)`, which calls it for each number.

    It is compiled as `jit.kernel` compiles, but can make no new arrays.
    """

    @functools.cache
    def compiled() -> Any:
        launch = jit.specialized(_launch, task=in_task(task))
        launch.__name__ = task.__name__
        arguments = types.Tuple(jit.parameter_types(task)[2:])
        signature = (types.int64, types.int64, jit.array(np.int64, written=True), arguments)
        return jit.compile_now(launch, task.__module__, signature, task)

    @functools.wraps(task)
    def run(count: int, *arguments: Any) -> None:
        launch, progress = compiled(), np.array([0, count, 0], np.int64)
        if count == 1:
            launch(0, 1, progress, arguments)
        elif _openmp_launcher() and not process.is_forked():
            launch(_openmp_launcher(), threads.count(), progress, arguments)
        else:
            threads.run(lambda _: launch(0, 1, progress, arguments), range(count))
        if progress[_FAILED]:
            raise IndexError(f"{task.__name__} met an index out of range. Was its input changed during the call?")

    return run


@functools.cache
def _openmp_launcher() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch has loaded, or 0 if that has none."""
    launcher = getattr(ctypes.CDLL(_torch_compat.library_path()), "GOMP_parallel", None)
    return 0 if launcher is None else ctypes.cast(launcher, ctypes.c_void_p).value or 0


def _launch(launcher: int, thread_count: int, progress: np.ndarray, arguments: tuple[Any, ...]) -> None:
    _run_tasks(launcher, thread_count, progress.ctypes.data, task, arguments)  # type: ignore[name-defined]  # noqa: F821


@intrinsic
def _run_tasks(typing: Any, launcher: Any, thread_count: Any, progress: Any, task: Any, arguments: Any) -> Any:
    """Has each thread take tasks until none is left. With no launcher, this thread does so alone."""
    signature = task.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    compiled = task.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        launcher, thread_count, progress, _, arguments = values
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [progress, arguments]))
        worker = _emit_worker(context, builder.module, shared.type, compiled, signature)
        int32 = ir.IntType(32)
        with builder.if_else(cgutils.is_null(builder, launcher)) as (alone, together):
            with alone:
                builder.call(worker, [shared])
            with together:
                kind = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, int32, int32])
                operands = [worker, shared, builder.trunc(thread_count, int32), int32(0)]
                builder.call(builder.inttoptr(launcher, kind.as_pointer()), operands)

    return types.void(launcher, thread_count, progress, task, arguments), emit


def _emit_worker(context: Any, module: ir.Module, shared_type: ir.Type, task: Any, signature: Any) -> ir.Function:
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_type]), "worker")
    worker.linkage = "internal"
    builder, int64 = ir.IRBuilder(worker.append_basic_block()), ir.IntType(64)
    address, arguments = cgutils.unpack_tuple(builder, builder.load(worker.args[0]), 2)
    progress = [builder.gep(builder.inttoptr(address, int64.as_pointer()), [int64(entry)]) for entry in range(3)]
    count = builder.load(progress[_TASK_COUNT])
    take, work, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)
    with builder.goto_block(take):
        number = builder.atomic_rmw("add", progress[_NEXT_TASK], int64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", number, count), work, done)
    builder.position_at_end(work)
    operands = [number, count, *cgutils.unpack_tuple(builder, arguments)]
    status, _ = context.call_internal_no_propagate(builder, task.fndesc, signature, operands)
    with builder.if_then(status.is_error):
        builder.store(int64(1), progress[_FAILED])
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()
    return worker
