"""What depends on the operating system: folders, native code and `fork`."""

from __future__ import annotations

import ctypes

# Its own handler for `fork` takes a lock that Numba needs. Imported first, it waits after ours.
import logging  # noqa: F401
import mmap
import os
import platform
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from relayq.errors import Error

T = TypeVar("T")

IS_LINUX_ON_X86 = sys.platform == "linux" and platform.machine() == "x86_64"


def cache_folder() -> Path:
    if chosen := os.environ.get("RELAYQ_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # noqa: PLC0415 - only if it is needed

    return platformdirs.user_cache_path("relayq")


def c_function(name: str) -> int:
    """The address of a function of the C library, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0
    except (OSError, AttributeError, TypeError):
        return 0


def executable_copy(code: bytes | bytearray) -> int:
    """The address of pages that hold this code, and can no longer be written. For POSIX."""
    pages = keep_forever(mmap.mmap(-1, len(code), mmap.MAP_PRIVATE))
    pages[:] = code
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    protect, access = ctypes.CDLL(None, use_errno=True).mprotect, mmap.PROT_READ | mmap.PROT_EXEC
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(len(code)), access):
        raise Error(
            f"the system does not let this process run generated code "
            f"({os.strerror(ctypes.get_errno())}); use target='reference', or a C bundle"
        )
    return address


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
