"""Exposes vector code as Numba intrinsics, compiles kernels and caches them on disk."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import binding
from numba.core import cgutils, config, types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from quantmill.backends import constants
from quantmill.backends.numba.codegen.kernel_cache import VerifiedCache
from quantmill.backends.numba.codegen.kernel_config import KernelConfig
from quantmill.backends.numba.codegen.vectors import BUILDER, F64, I64, Value, to_value
from quantmill.formats import floats, search

# A Numba closure can pass an integer literal to an intrinsic, but not an object, so configs are passed by handle.
_configs_by_handle: dict[int, KernelConfig] = {}
_compile_lock = threading.Lock()
# A forked child would deadlock if it inherited the lock while another thread held it.
os.register_at_fork(
    before=_compile_lock.acquire, after_in_parent=_compile_lock.release, after_in_child=_compile_lock.release
)


def define_intrinsic(returns: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorator that turns a function of vector code into a Numba intrinsic, emitted inline at each call.

    The function receives the KernelConfig first, then numbers as Values and named tuples as tuples of Values.
    `returns` is None, int, float, a named tuple of those, or a tuple of such types.
    """

    def wrap_emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
        def infer_signature(_context: Any, handle: Any, *argument_types: Any) -> Any:
            if not isinstance(handle, types.IntegerLiteral):
                return None
            varargs_type = types.StarArgTuple.from_types(argument_types)

            def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
                token = BUILDER.set(builder)
                try:
                    values = _from_numba_value(arguments[1], varargs_type)
                    result = emit(_configs_by_handle[handle.literal_value], *values)
                    if returns is None:
                        return context.get_dummy_value()
                    return _to_numba_value(context, result, _to_numba_type(returns))
                finally:
                    BUILDER.reset(token)

            return _to_numba_type(returns)(handle, varargs_type), generate_code

        return cast("Callable[..., Any]", intrinsic(prefer_literal=True)(infer_signature))

    return wrap_emitter


def define_inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator for scalar Numba code that is inlined into kernels."""
    return cast("Function", numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)(function))


@functools.cache
def get_cpu_features() -> str:
    """Returns the LLVM feature string of the CPU that Numba compiles for."""
    return str(binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES)


def compile_callback(make_kernel: Callable[[int], Callable[[int], None]], kernel_config: KernelConfig) -> int:
    """Compiles the kernel as a C function that takes one pointer, and returns its address."""
    with _compile_lock:
        return int(_compile_cached(make_kernel, kernel_config, None).address)


def compile_kernel[Function: Callable[..., Any]](
    make_kernel: Callable[[int], Function], kernel_config: KernelConfig, *sample_arguments: Any
) -> Function:
    """Compiles the kernel for the types of `sample_arguments`. The result bypasses Numba's dispatcher."""
    with _compile_lock:
        return cast("Function", _compile_cached(make_kernel, kernel_config, tuple(map(numba.typeof, sample_arguments))))


@functools.cache
def _compile_cached(
    make_kernel: Callable[[int], Any], kernel_config: KernelConfig, signature: tuple[Any, ...] | None
) -> Any:
    # Numba invalidates its cache only when the kernel's own file changes, and two processes that update one cache
    # index can swap their entries. A unique name per config and source digest avoids both problems.
    digest = hashlib.sha256(f"{_compute_source_digest()}{kernel_config!r}".encode()).hexdigest()[:12]
    handle = int(digest, 16)
    _configs_by_handle[handle] = kernel_config
    kernel = make_kernel(handle)
    kernel.__qualname__ = f"{make_kernel.__name__}_{kernel_config}_{digest}"

    def compile_function(cache: bool) -> Any:
        if signature is None:
            function = CFunc(kernel, ((types.int64,), types.void), locals={}, options={"error_model": "numpy"})
        else:
            function = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(kernel)
        if cache:
            function._cache = VerifiedCache(kernel)
        if signature is not None:
            return function.compile(signature)
        function.compile()
        return function

    try:
        return compile_function(cache=True)
    except (RuntimeError, OSError):
        # No cache directory is writable, for example on a read-only or full file system.
        return compile_function(cache=False)


@functools.cache
def _compute_source_digest() -> str:
    """Hashes the Numba backend, and the modules outside it whose constants and record types are compiled in."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    paths += [Path(floats.__file__), Path(constants.__file__), Path(search.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _to_numba_type(returns: Any) -> Any:
    if isinstance(returns, tuple):
        return types.Tuple(list(map(_to_numba_type, returns)))
    if hasattr(returns, "_fields"):
        return types.BaseTuple.from_types(list(map(_to_numba_type, returns.__annotations__.values())), returns)
    return {None: types.none, int: types.int64, float: types.float64}[returns]


def _to_numba_value(context: Any, value: Any, numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        members = [_to_numba_value(context, *pair) for pair in zip(value, numba_type, strict=True)]
        return context.make_tuple(BUILDER.get(), numba_type, members)
    return to_value(value, F64 if isinstance(numba_type, types.Float) else I64).ir


def _from_numba_value(value: Any, numba_type: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        members = map(_from_numba_value, cgutils.unpack_tuple(BUILDER.get(), value, len(numba_type)), numba_type)
        return getattr(numba_type, "instance_class", lambda *fields: fields)(*members)
    return Value(value, F64 if isinstance(numba_type, types.Float) else I64)
