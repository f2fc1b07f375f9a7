"""`kernel`: compiles a function for the types that its annotations give, once for each machine."""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from torch_tpu_embed._compiled import sources

Function = TypeVar("Function", bound=Callable[..., Any])


def array(dtype: type, axes: int = 1, *, written: bool = False) -> types.Array:
    """Numba's type of a contiguous array. One that is not `written` may be read-only."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, "C", readonly=not written)


Int32s = Annotated[np.ndarray, array(np.int32)]
Int64s = Annotated[np.ndarray, array(np.int64)]
Floats = Annotated[np.ndarray, array(np.float32)]
OutInt32s = Annotated[np.ndarray, array(np.int32, written=True)]
OutInt64s = Annotated[np.ndarray, array(np.int64, written=True)]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_FUNCTIONS: list[Any] = []  # Their addresses are in use.

# A child that was forked during another thread's compile would wait for this lock for ever.
if hasattr(os, "register_at_fork"):
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


def inlined(function: Function) -> Function:
    """A function for kernels to call. It is compiled into each, for whatever types they pass."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def kernel(function: Function, variant: str = "") -> Function:
    """A function for Python to call. It is compiled at its first call, runs without the GIL, and checks no bounds.

    It refuses other types than those of its annotations. `variant` tells closures over different values apart.
    """

    @functools.cache
    def compiled() -> Any:
        return compile_now(function, variant, parameter_types(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return compiled()(*arguments)

    return cast(Function, call)


def parameter_types(function: Any) -> tuple[types.Type, ...]:
    hints = typing.get_type_hints(function, include_extras=True)
    names = inspect.signature(function).parameters
    return tuple(_SCALARS.get(hints[name]) or hints[name].__metadata__[0] for name in names)


def specialized(function: Any, **names: Any) -> Any:
    """A copy of `function` that sees more global names. Numba would not find a closure's code on disk again."""
    copy = FunctionType(function.__code__, {**function.__globals__, **names}, function.__name__)
    copy.__annotations__ = function.__annotations__
    return copy


def function_address(function: Any, variant: str) -> int:
    """Where kernels can call a function that returns nothing, with C's convention. It is compiled now."""
    signature = types.void(*parameter_types(function))
    with global_compiler_lock:
        compiled = _cached(function, variant, functools.partial(numba.cfunc, signature, error_model="numpy"))
    _FUNCTIONS.append(compiled)
    return int(compiled.address)


def compile_now(function: Any, variant: str, signature: tuple[types.Type, ...], *callees: Any) -> Any:
    """`callees` are the functions that it calls from files which its own does not import."""
    with global_compiler_lock:
        return _cached(function, variant, functools.partial(numba.njit, [signature], **_OPTIONS), *callees)


def _cached(function: Any, variant: str, compiler: Callable[..., Any], *callees: Any) -> Any:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set, but torch_tpu_embed's kernels run only compiled. Unset it.")
    source = sources.digest(*(Path(inspect.getfile(one)) for one in (function, *callees)))
    if source is None:
        return compiler()(function)
    # Numba names its files after the function, and processes that add to one file can mix its entries up. With all
    # that the code depends on in the name, a file has one entry, and whoever writes it writes the same.
    digest = hashlib.sha256(repr((variant, _machine(), source)).encode()).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:20]}"
    try:
        with _checked_files(Path(FunctionCache(function).cache_path), function.__qualname__):
            return compiler(cache=True)(function)
    except (RuntimeError, OSError):  # No folder can be written, or another process has just removed a file.
        return compiler()(function)


@contextlib.contextmanager
def _checked_files(folder: Path, name: str) -> Iterator[None]:
    """Removes a function's files unless they match their checksum, since Numba would run damaged code."""

    def files() -> list[Path]:
        return sorted(folder.glob(f"*{name}*.nb[ic]"))

    def checksum() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in files())).digest()

    record = folder / f"{name}.sha256"
    recorded = record.read_bytes() if record.exists() else None
    if recorded != checksum():
        for path in files():
            path.unlink(missing_ok=True)
    yield
    with contextlib.suppress(OSError):  # The next process then compiles again.
        if (current := checksum()) != recorded:
            record.write_bytes(current)


@functools.cache
def _machine() -> tuple[str | None, ...]:
    """The compiler, and the processor that it compiles for."""
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    host = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    return *versions, *host, numba.config.CPU_NAME, numba.config.CPU_FEATURES  # type: ignore[attr-defined]
