"""Decorators that compile kernels with numba, and argument forms that compile once.

Kernels that read channels take them through `as_typed_arrays` or `as_bytes`, and all
others take C-ordered float32. Kernels do not check bounds, so models are validated when
they are loaded; ``NUMBA_BOUNDSCHECK=1`` enables the checks.
"""

from collections.abc import Callable
from functools import cache, cached_property, update_wrapper
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .progress import COMPILING_STAGE, get_watcher

TypedArrays = tuple[np.ndarray, ...]
"""Flat uint8, int16, uint16, float32 and float64 arrays, of which four are empty."""

_EMPTY_ARRAYS = {
    np.dtype(code): np.frombuffer(b"", code) for code in ("u1", "i2", "u2", "f4", "f8")
}
_MAX_CACHE_ERRORS = 100
"""Maximum retries per call; above the number of signatures that a kernel compiles."""


class Kernel:
    """A function that imports numba and compiles when it is first needed.

    Kernels are serial and release the GIL: dask brings the threads, and numba's
    own thread pool aborts the process when two threads enter it.
    """

    def __init__(self, function: Callable[..., Any], fastmath: set[str]) -> None:
        self.py_func = function
        self._fastmath, self._is_compiled = fastmath, False
        update_wrapper(self, function)

    @cached_property
    def compiled(self) -> Any:
        options = {"nogil": True, "error_model": "numpy", "fastmath": self._fastmath}
        try:
            return _import_numba().njit(cache=True, **options)(self.py_func)
        except RuntimeError:  # no cache directory is writable
            return _import_numba().njit(**options)(self.py_func)

    def __call__(self, *args: Any) -> Any:
        # A kernel does no I/O, so an OSError is from saving numba's cache, before the
        # kernel has run. What was compiled stays in memory, so each retry gets past
        # one more of the functions that the kernel calls.
        for _ in range(_MAX_CACHE_ERRORS):
            try:
                return self._call_compiled(args)
            except OSError:
                continue
        return self._call_compiled(args)

    def _call_compiled(self, args: tuple[Any, ...]) -> Any:
        if self._is_compiled:
            return self.compiled(*args)
        with _import_numba().core.event.install_listener(
            "numba:compile", _make_compile_listener()
        ):
            result = self.compiled(*args)
        self._is_compiled = True
        return result

    def __reduce__(self) -> str:
        return self.py_func.__qualname__


@cache
def _import_numba() -> Any:
    import numba.core.event
    from numba.extending import typeof_impl

    # Lets one kernel call another. Keep both in one file: numba's disk cache does
    # not notice edits to a callee elsewhere.
    typeof_impl.register(Kernel, lambda kernel, _: numba.typeof(kernel.compiled))
    return numba


def _make_compile_listener() -> Any:
    """Return a listener that reports compilation as progress; cache hits are silent."""

    class CompileListener(_import_numba().core.event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            if progress := get_watcher()[0]:
                progress(COMPILING_STAGE, 0, 1)

        def on_end(self, _: Any) -> None:
            """Do nothing: the next report of the running stage replaces this one."""

    return CompileListener()


def jit(function: Callable[..., Any]) -> Kernel:
    """Compile a kernel whose result for a voxel is the same in any chunking."""
    return Kernel(function, {"contract"})


def jit_sum(function: Callable[..., Any]) -> Kernel:
    """Compile a kernel that may reorder additions, so that its sums vectorise."""
    return Kernel(function, {"contract", "reassoc", "nsz"})


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return `array` as C-ordered bytes, so that one compilation copies any dtype."""
    return _flatten_read_only(array).view(np.uint8)


def as_typed_arrays(array: np.ndarray) -> TypedArrays:
    """Return `array` as `TypedArrays`, so that one compilation reads any dtype."""
    flat = _flatten_read_only(as_kernel_dtype(array))
    return tuple({**_EMPTY_ARRAYS, flat.dtype: flat}.values())


@jit
def load_as_float(arrays: TypedArrays, start: int, size: int, out: np.ndarray) -> None:
    """Copy `size` elements of `arrays`, from `start`, into the float64 array `out`."""
    (u1, i2, u2, f4, f8), zero = arrays, np.uint64(0)
    for i in range(size if len(u1) else zero):
        out[i] = u1[start + i]
    for i in range(size if len(i2) else zero):
        out[i] = i2[start + i]
    for i in range(size if len(u2) else zero):
        out[i] = u2[start + i]
    for i in range(size if len(f4) else zero):
        out[i] = f4[start + i]
    for i in range(size if len(f8) else zero):
        out[i] = f8[start + i]


def as_kernel_dtype(array: np.ndarray) -> np.ndarray:
    """Cast `array` to float64 unless its dtype is one of those of `TypedArrays`."""
    return array if array.dtype in _EMPTY_ARRAYS else array.astype(np.float64)


def get_flat_memory(array: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a flat view of the memory of `array`, and its first element's index.

    The strides of `array` must be multiples of its item size.
    """
    if array.flags.c_contiguous:
        return array.reshape(-1), 0
    itemsize = array.itemsize
    axis_spans = [
        s // itemsize * (n - 1) for s, n in zip(array.strides, array.shape, strict=True)
    ]
    ascending_view = array[
        tuple(slice(None, None, -1 if span < 0 else 1) for span in axis_spans)
    ]
    memory = as_strided(
        ascending_view, [sum(map(abs, axis_spans)) + 1], [itemsize], writeable=False
    )
    return memory, -sum(span for span in axis_spans if span < 0)


def _flatten_read_only(array: np.ndarray) -> np.ndarray:
    """Return `array` flat and read-only; numba recompiles if writability differs."""
    flat = np.ascontiguousarray(array).reshape(-1)
    flat.flags.writeable = False
    return flat
