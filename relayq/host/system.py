"""What depends on the operating system: folders, native code and `fork`."""

from __future__ import annotations

import contextlib
import ctypes

# Its own handler for `fork` takes a lock that Numba needs. Imported first, it waits after ours.
import logging  # noqa: F401
import mmap
import os
import platform
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from relayq.errors import Error
from relayq.host import windows

T = TypeVar("T")

IS_WINDOWS = sys.platform == "win32"
IS_MACOS = sys.platform == "darwin"
IS_LINUX_ON_X86 = sys.platform == "linux" and platform.machine() == "x86_64"


def cache_folder() -> Path:
    if chosen := os.environ.get("RELAYQ_CACHE_DIR"):
        return Path(chosen)
    with IMPORTING:
        import platformdirs  # noqa: PLC0415 - only if it is needed

    return platformdirs.user_cache_path("relayq")


def architecture() -> str:
    """This process's, in LLVM's word. Windows names the machine's, which may be emulating ours."""
    name = sysconfig.get_platform().removeprefix("win-") if IS_WINDOWS else platform.machine()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def c_function(name: str) -> int:
    """The address of a function of the C library or the system, or 0."""
    for library in windows.LIBRARIES if IS_WINDOWS else (None,):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
    return 0


def executable_copy(code: bytes | bytearray) -> int:
    """The address of pages that hold this x86 code, and can no longer be written."""
    if address := windows.executable_copy(code) if IS_WINDOWS else _posix_executable_copy(code):
        return address
    raise Error(
        "the system does not let this process run generated code; "
        "use target='reference', or a C bundle"
    )


def _posix_executable_copy(code: bytes | bytearray) -> int | None:
    pages = keep_forever(mmap.mmap(-1, len(code), mmap.MAP_PRIVATE))
    pages[:] = code
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    extent = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
    failed = ctypes.CDLL(None).mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC)
    return None if failed else address


def keep_forever(owner: T) -> T:
    """A worker may still be spinning in native code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


def after_fork(reset: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def lock_that_delays_fork() -> threading.RLock:
    """`fork` waits for it, so no child finds it held, or what it guards half changed.

    It is never freed: make one for a module, not for an object.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


# Held around late imports: a child of `fork` would wait for ever on one that was under way.
IMPORTING = lock_that_delays_fork()
