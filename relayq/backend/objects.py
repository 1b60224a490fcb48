"""A CPU kernel's object file, from the cache or from the compiler."""

import zlib

from relayq.backend import cache, sources
from relayq.kernels.common.epilogue import untagged
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.kernel import Code
from relayq.runtime import loader

# Taken now: after an upgrade beneath a running process, the files are no longer what it runs.
_GENERATOR = sources.generator_digest()


def kernel_symbol(code: Code, isa: Isa) -> str:
    def emitted() -> str:
        v = Builder.for_trial(isa)
        code.emit(v)
        return str(v.b.module)

    return cache.entry_name(type(code).__name__, _GENERATOR, isa, untagged(repr(code), emitted))


def kernel_object(code: Code, isa: Isa) -> bytes:
    symbol = kernel_symbol(code, isa)
    return cache.stored(f"{symbol}.o", lambda: _compile(code, isa, symbol))


def load_kernel(code: Code, isa: Isa) -> str:
    """Make sure that the code is linked into this process, and give its symbol."""
    symbol = kernel_symbol(code, isa)
    if not loader.is_loaded(symbol):
        with cache.COMPILING:
            if not loader.is_loaded(symbol):
                loader.load(symbol, kernel_object(code, isa))
    return symbol


def _compile(code: Code, isa: Isa, symbol: str) -> bytes:
    from relayq.backend.compiler import compile_object  # noqa: PLC0415 - Numba is slow to import

    return compile_object(code, isa, symbol)


def kernel_module(code: Code, isa: Isa, triple: str) -> str:
    """LLVM's text, for a bundle to link."""
    symbol = kernel_symbol(code, isa)

    def compiled() -> bytes:
        from relayq.backend.compiler import compile_module  # noqa: PLC0415

        return zlib.compress(compile_module(code, isa, symbol, triple).encode(), 1)

    name = cache.entry_name(type(code).__name__, symbol, triple)
    return zlib.decompress(cache.stored(f"{name}.ll", compiled)).decode()
