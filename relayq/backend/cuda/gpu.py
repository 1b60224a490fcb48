"""What the executor needs of a GPU, real or simulated."""

from __future__ import annotations

import abc
import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from relayq.errors import Error
from relayq.ir import Array
from relayq.kernels.cuda.kernel import Card, Code
from relayq.runtime.device_arrays import DeviceArray


class Command(NamedTuple):
    """A launch, with every address known."""

    symbol: str
    blocks: int
    words: list[int]


class Resource:
    """Memory or a graph, which the GPU gets back once nothing refers to this."""

    def __init__(self, gpu: Gpu, handle: int, release: Callable[[int], None]) -> None:
        self.handle = handle
        weakref.finalize(self, gpu.release_when_idle, release, handle).atexit = False


class Gpu(abc.ABC):
    """All models share it and its one stream. Every method but `load` needs a `session`."""

    card: Card

    def __init__(self) -> None:
        self._in_use = threading.Lock()
        self._unused: collections.deque[tuple[Callable[[int], None], int]] = collections.deque()
        # What has been uploaded, by the identity of the host's array.
        self.constants: weakref.WeakValueDictionary[int, Constant] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with self._in_use, self._selected():
            try:
                yield
            finally:
                self.release_unused()

    def release_when_idle(self, release: Callable[[int], None], handle: int) -> None:
        """The collector may call this at any time, such as while a graph is being recorded."""
        self._unused.append((release, handle))
        if self._in_use.acquire(blocking=False):
            try:
                with contextlib.suppress(Error), self._selected():
                    self.release_unused()
            finally:
                self._in_use.release()

    def release_unused(self) -> None:
        while self._unused:
            release, handle = self._unused.popleft()
            with contextlib.suppress(Error):  # after a fault every call fails; that was reported
                release(handle)

    def _selected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @abc.abstractmethod
    def load(self, code: Code) -> str: ...

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Resource: ...

    @abc.abstractmethod
    def upload(self, target: int, array: Array) -> None: ...

    @abc.abstractmethod
    def download(self, array: Array, source: int) -> None:
        """Returns once the array is filled."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abc.abstractmethod
    def await_input(self, array: DeviceArray) -> None:
        """Wait until another library has finished writing its array."""

    @abc.abstractmethod
    def launch(self, command: Command) -> None: ...

    @abc.abstractmethod
    def record(self, commands: Sequence[Command]) -> Resource: ...

    @abc.abstractmethod
    def replay(self, graph: Resource) -> None: ...

    @abc.abstractmethod
    def synchronize(self) -> None: ...


class Constant:
    """An array's copy on the GPU. It keeps the array, so that no other can take its identity."""

    def __init__(self, gpu: Gpu, array: Array) -> None:
        self._array = array
        self.memory = gpu.allocate(array.nbytes)
        gpu.upload(self.memory.handle, array)
        gpu.constants[id(array)] = self
