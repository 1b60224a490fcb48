"""A real GPU, through the CUDA driver's C interface.

It works in the primary context, as CuPy, PyTorch and Numba do, so that their arrays are valid here.
It never waits for the whole device and never captures a stream: in another thread, the one would
break the other.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from relayq.backend.cuda import compiler
from relayq.backend.cuda.gpu import Command, Gpu, Resource
from relayq.errors import Error
from relayq.ir import Array
from relayq.kernels.cuda.kernel import Card, Code
from relayq.runtime.device_arrays import DeviceArray

_Handle, _NewHandle, _Address = c_void_p, POINTER(c_void_p), c_uint64
# Under the names that cuda.h maps them to. Each returns 0, or the number of an error.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_NewHandle, c_int),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (_NewHandle,),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuMemAlloc_v2": (POINTER(_Address), c_size_t),
    "cuMemFree_v2": (_Address,),
    "cuMemcpyHtoDAsync_v2": (_Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuPointerGetAttribute": (c_void_p, c_int, _Address),
    "cuModuleLoadData": (_NewHandle, c_char_p),
    "cuModuleGetFunction": (_NewHandle, _Handle, c_char_p),
    "cuFuncSetAttribute": (_Handle, c_int, c_int),
    "cuLaunchKernel": (_Handle, *[c_uint] * 7, _Handle, c_void_p, c_void_p),
    "cuStreamCreate": (_NewHandle, c_uint),
    "cuStreamSynchronize": (_Handle,),
    "cuGraphCreate": (_NewHandle, c_uint),
    "cuGraphAddKernelNode_v2": (_NewHandle, _Handle, c_void_p, c_size_t, c_void_p),
    "cuGraphAddDependencies_v2": (_Handle, c_void_p, c_void_p, c_void_p, c_size_t),
    "cuGraphInstantiateWithFlags": (_NewHandle, _Handle, c_uint64),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphDestroy": (_Handle,),
    "cuGraphExecDestroy": (_Handle,),
}
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC = 1
CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = 1
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
CU_STREAM_NON_BLOCKING = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
_CAPABILITY = (
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
)
_ADVICE = {
    CUDA_ERROR_OUT_OF_MEMORY: "; the GPU has too little free memory: use a smaller batch",
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION: "; the driver is older than the CUDA toolkit: update it",
}


class KernelNode(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v2`."""

    _fields_ = (
        ("kernel", _Handle),
        ("blocks", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", POINTER(c_void_p)),
        ("unused", c_void_p * 3),
    )


class Edge(ctypes.Structure):
    """`CUgraphEdgeData`. With zeros, a kernel starts when the one before it has ended."""

    _fields_ = (
        ("from_port", c_ubyte),
        ("to_port", c_ubyte),
        ("kind", c_ubyte),
        ("reserved", c_ubyte * 5),
    )


_START_EARLY = Edge(
    from_port=CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, kind=CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
)


def open_library() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise Error("there is no NVIDIA GPU (its driver is not installed)") from None


class Driver(Gpu):
    def __init__(self, library: Any) -> None:
        super().__init__()
        self._library = library
        self._kernels: dict[str, tuple[int, Code]] = {}
        try:
            for name, parameters in PROTOTYPES.items():
                getattr(library, name).argtypes = parameters
            self._call("cuInit", 0)
            device = self._get("cuDeviceGet", 0)
        except AttributeError:
            raise Error("the NVIDIA driver is too old") from None
        except Error as problem:
            raise Error(f"there is no usable NVIDIA GPU ({problem})") from None
        major, minor = (self._get("cuDeviceGetAttribute", part, device) for part in _CAPABILITY)
        if (major, minor) < compiler.TURING:
            raise Error(f"the GPU has compute capability {major}.{minor}, and 7.5 is the least")
        text = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", text, len(text), device)
        self.name = text.value.decode()
        self.architecture = max(a for a in compiler.ARCHITECTURES if a <= (major, minor))
        count = self._get("cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)
        self.card = Card(tensor_cores=self.architecture >= compiler.AMPERE, processors=count)
        self._context = self._get("cuDevicePrimaryCtxRetain", device)
        with self.session():
            self._stream = self._get("cuStreamCreate", CU_STREAM_NON_BLOCKING)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(text))
            error = text.value.decode() if text.value else f"error {status}"
            raise Error(f"{name} failed with {error}{_ADVICE.get(status, '')}")

    def _get(self, name: str, *arguments: Any) -> int:
        """Call a function that writes its result through its first parameter."""
        result = PROTOTYPES[name][0]._type_()
        self._call(name, ctypes.byref(result), *arguments)
        return int(result.value or 0)

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        # In the default mode, allocating or waiting here would spoil another thread's capture.
        mode = ctypes.byref(c_int(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        self._library.cuThreadExchangeStreamCaptureMode(mode)
        try:
            yield
        finally:
            self._library.cuThreadExchangeStreamCaptureMode(mode)
            self._library.cuCtxPopCurrent_v2(ctypes.byref(c_void_p()))

    def load(self, code: Code) -> str:
        """The driver assembles the PTX for its own card, and caches the result."""
        symbol = compiler.symbol_of(code, self.architecture)
        if symbol not in self._kernels:
            ptx = compiler.cached_ptx(code, self.architecture)
            with self.session():
                module = self._get("cuModuleLoadData", ptx)
                kernel = self._get("cuModuleGetFunction", module, symbol.encode())
                limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call("cuFuncSetAttribute", kernel, limit, code.shared_bytes)
                self._kernels[symbol] = kernel, code
        return symbol

    def allocate(self, nbytes: int) -> Resource:
        address = self._get("cuMemAlloc_v2", max(nbytes, 1))
        return Resource(self, address, lambda handle: self._call("cuMemFree_v2", handle))

    def upload(self, target: int, array: Array) -> None:
        if array.nbytes:
            self._call(
                "cuMemcpyHtoDAsync_v2", target, array.ctypes.data, array.nbytes, self._stream
            )

    def download(self, array: Array, source: int) -> None:
        if array.nbytes:
            self._call(
                "cuMemcpyDtoHAsync_v2", array.ctypes.data, source, array.nbytes, self._stream
            )
            self.synchronize()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoDAsync_v2", target, source, nbytes, self._stream)

    def await_input(self, array: DeviceArray) -> None:
        ordinal = c_int()
        if array.address:
            attribute = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            self._call("cuPointerGetAttribute", ctypes.byref(ordinal), attribute, array.address)
        if ordinal.value != 0:
            raise Error(
                f"an input is on GPU {ordinal.value} but models run on GPU 0; "
                "move it, or choose the GPU with CUDA_VISIBLE_DEVICES"
            )
        self._call("cuStreamSynchronize", array.writing_stream())

    def launch(self, command: Command) -> None:
        with self._node(command) as node:
            sizes = *node.blocks, *node.threads, node.shared_bytes
            self._call("cuLaunchKernel", node.kernel, *sizes, self._stream, node.parameters, None)

    def record(self, commands: Sequence[Command]) -> Resource:
        graph = self._get("cuGraphCreate", 0)
        try:
            nodes = [self._add_node(graph, command) for command in commands]
            edge = _START_EARLY if self.architecture >= compiler.HOPPER else Edge()
            for before, after in itertools.pairwise(map(c_void_p, nodes)):
                self._call(
                    "cuGraphAddDependencies_v2", graph, *map(ctypes.byref, (before, after, edge)), 1
                )
            ready = self._get("cuGraphInstantiateWithFlags", graph, 0)
        finally:
            self._library.cuGraphDestroy(graph)
        return Resource(self, ready, lambda handle: self._call("cuGraphExecDestroy", handle))

    def _add_node(self, graph: int, command: Command) -> int:
        with self._node(command) as node:
            return self._get("cuGraphAddKernelNode_v2", graph, None, 0, ctypes.byref(node))

    @contextlib.contextmanager
    def _node(self, command: Command) -> Iterator[KernelNode]:
        """It points to words that last for the block. The driver copies them."""
        # Numba makes each word of a kernel's record a parameter of its own.
        count = len(command.words)
        words = (ctypes.c_int64 * count)(*command.words)
        parameters = (c_void_p * count)(*(ctypes.addressof(words) + 8 * i for i in range(count)))
        kernel, code = self._kernels[command.symbol]
        sizes = (command.blocks, 1, 1), (code.threads, 1, 1), code.shared_bytes
        yield KernelNode(kernel, *sizes, parameters)

    def replay(self, graph: Resource) -> None:
        self._call("cuGraphLaunch", graph.handle, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)
