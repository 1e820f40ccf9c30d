"""Turn entry points into Numba functions, through a disk cache that can be shared, damaged or missing.

Every private part of Numba that edgemp relies on is here. Any release may move them, so they are tried on import.
"""

import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy
from llvmlite import ir as llvm_ir
from numba import types
from numba.extending import intrinsic, register_jitable

from edgemp.compiler.numba.printer import SYMBOL
from edgemp.errors import EdgempError
from edgemp.support.files import write_atomically

try:
    from numba.core import cgutils, serialize
    from numba.core.caching import NullCache
    from numba.core.codegen import JITCPUCodegen
    from numba.core.compiler import CompileResult
    from numba.core.cpu import CPUTargetOptions
    from numba.core.registry import CPUDispatcher

    _CACHING = CompileResult._rebuild, CompileResult._reduce, JITCPUCodegen.magic_tuple, serialize.dumps
    _LOWERING = CPUTargetOptions._nrt, cgutils.unpack_tuple, cgutils.get_or_insert_function, cgutils.as_bool_bit
    _SLOT = CPUDispatcher(lambda: None)._cache
except (ImportError, AttributeError) as error:
    raise EdgempError(
        f"Numba {numba.__version__} lacks a part that edgemp needs to compile ({error}). Install Numba 0.62 to 0.68."
    ) from error

# Numba's runtime would allocate a reference count for each array in each call.
_NO_RUNTIME = {"_nrt": False}
jitable = register_jitable(**_NO_RUNTIME)
"""This decorator marks a function that templates may call."""

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Native:
    """This is an entry point. A Numba function calls it with a tuple of arrays, where None stands for NULL."""

    symbol: str
    llvm_text: str | None = field(default=None, repr=False)
    """This is None if a function that is already loaded holds the code."""

    @classmethod
    def of(cls, llvm_text: str) -> "Native":
        symbol = f"edgemp_{hashlib.sha256(llvm_text.encode()).hexdigest()[:32]}"
        return cls(symbol, llvm_text.replace(SYMBOL, symbol))

    @property
    def loaded(self) -> "Native":
        """Return the same entry point, for use once another Numba function has brought its code into this process."""
        return Native(self.symbol)


def jit(
    template: Callable[..., Any],
    signature: Any,
    constants: Mapping[str, object],
    *,
    nogil: bool = False,
    source: str | None = None,
) -> Any:
    """Compile `template` for one signature, with `constants` among its globals. It will never compile again.

    A template that was not read from a file comes with its `source`, which the cache is keyed by.
    """
    if numba.config.DISABLE_JIT:
        raise EdgempError("NUMBA_DISABLE_JIT is set, but a predictor is machine code with no Python form. Unset it.")
    sources = source or inspect.getsource(template), _sources_of_callees(template)
    identity = sources, str(signature), sorted(constants.items()), nogil, numba.__version__
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    bound = {name: _intrinsic(value) if isinstance(value, Native) else value for name, value in constants.items()}
    function = FunctionType(template.__code__, template.__globals__ | bound)
    # Numba names machine code after the function, and code cached by different processes must not collide.
    function.__qualname__ = f"{template.__name__}_{key[:16]}"
    dispatcher = numba.njit(nogil=nogil, **_NO_RUNTIME)(function)
    dispatcher._cache = _Cache(key)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("EDGEMP_CACHE_DIR") or Path(home, "edgemp"))


def _sources_of_callees(template: Callable[..., Any]) -> list[str]:
    """Numba compiles the functions that a template calls into it, so a change in their modules must miss the cache."""
    called = filter(inspect.isfunction, inspect.getclosurevars(template).globals.values())
    modules = sorted({function.__module__ for function in called})
    return [inspect.getsource(sys.modules[name]) for name in modules]


class _Cache(NullCache):  # type: ignore[misc]
    """This keeps one checksummed file per function. Numba's own cache trusts its files, and keys them by a path."""

    def __init__(self, key: str) -> None:
        self._key = key

    def load_overload(self, signature: object, context: Any) -> CompileResult | None:
        with suppress(OSError, RuntimeError):
            stored = self._path(context.codegen()).read_bytes()
            digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if digest == self._digest(payload):
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        payload = serialize.dumps(result._reduce())
        with suppress(EdgempError, OSError, RuntimeError):
            write_atomically(self._path(result.codegen), self._digest(payload) + payload)

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._key.encode() + payload).digest()

    def _path(self, codegen: Any) -> Path:
        machine = codegen.magic_tuple(), sys.implementation.cache_tag, numpy.__version__, Path(__file__).read_bytes()
        return cache_folder() / hashlib.sha256(repr((self._key, machine)).encode()).hexdigest()


def _intrinsic(native: Native) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if native.llvm_text:
            module = llvm.parse_assembly(native.llvm_text)
            module.triple, module.data_layout = builder.module.triple, builder.module.data_layout
            context.active_code_library.add_llvm_module(module)
        kind, pointers = _as_arguments(context, builder, signature.args[0], arguments[0])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, native.symbol), pointers)

    def call(_: Any, arrays: Any) -> Any:
        return types.int32(arrays), generate

    return intrinsic(call)


def address_of(native: Native, holder: Any) -> int:
    """Find an entry point in memory, for `call_address`. `holder` is a Numba function that was compiled with it."""
    (compiled,) = holder.overloads.values()
    return int(compiled.library.get_pointer_to_function(native.symbol))


@intrinsic  # type: ignore[untyped-decorator]
def call_address(_: Any, address: Any, arrays: Any) -> Any:
    """Call an entry point that is not known until run time, so that one compiled loop serves every model."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, pointers = _as_arguments(context, builder, arrays, arguments[1])
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), pointers)

    return types.int32(types.intp, arrays), generate


def _as_arguments(context: Any, builder: Any, kinds: Any, arrays: Any) -> tuple[Any, list[Any]]:
    """Return the type of an entry point that takes this tuple of arrays, and the pointers to their data."""
    values = cgutils.unpack_tuple(builder, arrays)
    pointers = [data_pointer(context, builder, kind, value) for kind, value in zip(kinds, values, strict=True)]
    return llvm_ir.FunctionType(llvm_ir.IntType(32), [pointer.type for pointer in pointers]), pointers


def data_pointer(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    null = llvm_ir.FloatType().as_pointer()(None)
    if kind == types.none:
        return null
    if isinstance(kind, types.Optional):
        optional = context.make_helper(builder, kind, value)
        given = cgutils.as_bool_bit(builder, optional.valid)
        return builder.select(given, data_pointer(context, builder, kind.type, optional.data), null)
    return context.make_array(kind)(context, builder, value).data
