"""A stand-in for the CUDA driver's library, which runs PTX in NumPy.

Its functions are C function pointers with the parameters that the toolkit's cuda.h declares. It
refuses what the driver would, and leaves work waiting until the stream is synchronized.
"""

import collections
import ctypes
import functools
import importlib.metadata
import itertools
import re
import struct
import threading
import traceback

import numpy as np

from relayq.kernels.cuda.simulated import Memory
from support import ptx

C_TYPES = {
    **dict.fromkeys(["int", "CUdevice", "CUresult", "CUstreamCaptureMode"], ctypes.c_int),
    **dict.fromkeys(
        ["CUdevice_attribute", "CUpointer_attribute", "CUfunction_attribute"], ctypes.c_int
    ),
    **dict.fromkeys(["CUdeviceptr", "unsigned long long", "size_t"], ctypes.c_uint64),
    "unsigned int": ctypes.c_uint,
}
WITHOUT_CONTEXT = ("cuInit", "cuGetError", "cuDevice", "cuCtxPush")
WHILE_RECORDING = ("cuLaunchKernelEx", "cuStreamEndCapture", "cuGetErrorName")
PROCESSORS = 2
# For a block, on the card of each architecture that has least.
SHARED_LIMITS = {(7, 5): 64 << 10, (8, 0): 99 << 10, (9, 0): 99 << 10}
CONTEXT, STREAM = 0x7F00_0000_0010, 0x7F00_0000_0020


@functools.cache
def header():
    files = importlib.metadata.files("nvidia-cuda-runtime")
    return next(file for file in files if file.name == "cuda.h").read_text()


def declared(symbol):
    """The C types of a function's parameters. `symbol` must be what the header maps its name to."""
    name = re.sub("(_v2|WithFlags)$", "", symbol)
    assert symbol == (re.findall(rf"#define {name}\s.*?\b({name}\w*)", header()) or [name])[0]
    parameters = re.search(rf"CUDAAPI {name}\((.*?)\);", header(), re.S)[1].split(",")
    kinds = [re.sub(r"\w+$", "", text.strip()).strip() for text in parameters]
    return [C_TYPES.get(kind, ctypes.c_void_p) for kind in kinds if kind]


def constant(name):
    return int(re.search(rf"\b{name}\s*= (\w+)", header())[1], 0)


class Refusal(Exception):
    """Holds the name of a CUresult."""


def put(pointer, value, kind=ctypes.c_uint64):
    kind.from_address(pointer).value = value


class FakeDriver:
    def __init__(self, capability=(9, 0), devices=1):
        self.capability, self.devices = capability, devices
        self.memory, self.free_bytes, self.input_ordinal = Memory(), 1 << 30, 0
        self.calls, self.error = collections.Counter(), b""
        self.allocations, self.objects = {}, {}
        self.waiting, self.recording = [], None
        self.handles = itertools.count(0x7F00_0000_1000, 16)
        self.contexts = collections.defaultdict(list)

    def __getattr__(self, symbol):
        behaviour = getattr(type(self), f"_{symbol.removesuffix('_v2')}")

        def call(*arguments):
            self.calls[symbol] += 1
            try:
                assert symbol.startswith(WITHOUT_CONTEXT) or self.contexts[threading.get_ident()]
                assert self.recording is None or symbol in WHILE_RECORDING
                behaviour(self, *arguments)
            except Refusal as refusal:
                self.error = str(refusal).encode()
                return constant(str(refusal))
            except Exception:  # an exception cannot cross a C call
                self.error = traceback.format_exc().encode()
                return constant("CUDA_ERROR_UNKNOWN")
            return 0

        setattr(self, symbol, ctypes.CFUNCTYPE(ctypes.c_int, *declared(symbol))(call))
        return getattr(self, symbol)

    def create(self, pointer, thing):
        put(pointer, handle := next(self.handles))
        self.objects[handle] = thing

    def enqueue(self, stream, work):
        assert stream == STREAM
        (self.waiting if self.recording is None else self.recording).append(work)

    def _cuInit(self, flags):
        assert flags == 0
        if not self.devices:
            raise Refusal("CUDA_ERROR_NO_DEVICE")

    def _cuGetErrorName(self, status, name):
        put(name, self.error, ctypes.c_char_p)

    def _cuDeviceGet(self, device, ordinal):
        put(device, ordinal, ctypes.c_int)

    def _cuDeviceGetName(self, text, length, device):
        ctypes.memmove(text, b"stand-in\0", min(length, 9))

    def _cuDeviceGetAttribute(self, value, attribute, device):
        names = [f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR")]
        names.append("CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT")
        known = dict(zip(map(constant, names), (*self.capability, PROCESSORS), strict=True))
        put(value, known[attribute], ctypes.c_int)

    def _cuDevicePrimaryCtxRetain(self, context, device):
        put(context, CONTEXT)

    def _cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        self.contexts[threading.get_ident()].append(context)

    def _cuCtxPopCurrent(self, context):
        put(context, self.contexts[threading.get_ident()].pop())

    def _cuCtxSynchronize(self):
        while self.waiting:
            self.waiting.pop(0)()

    def _cuStreamCreate(self, stream, flags):
        put(stream, STREAM)

    def _cuStreamSynchronize(self, stream):
        assert stream == STREAM
        self._cuCtxSynchronize()

    def _cuMemAlloc(self, pointer, nbytes):
        assert nbytes > 0
        if nbytes > self.free_bytes:
            raise Refusal("CUDA_ERROR_OUT_OF_MEMORY")
        put(pointer, address := self.memory.allocate(nbytes))
        self.allocations[address] = nbytes

    def _cuMemFree(self, address):
        self.memory.free(address)
        del self.allocations[address]

    def _cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        staged = np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)
        self.enqueue(stream, lambda: np.copyto(self.memory.bytes_at(target, nbytes), staged))

    def _cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        block = self.memory.bytes_at(source, nbytes)
        self.enqueue(stream, lambda: ctypes.memmove(target, block.ctypes.data, nbytes))

    def _cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        ends = (self.memory.bytes_at(address, nbytes) for address in (target, source))
        self.enqueue(stream, functools.partial(np.copyto, *ends))

    def _cuPointerGetAttribute(self, value, attribute, address):
        assert attribute == constant("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL")
        self.memory.bytes_at(address, 1)
        put(value, self.input_ordinal, ctypes.c_int)

    def _cuModuleLoadData(self, module, image):
        text = ctypes.string_at(image).decode()
        assert int(re.search(r"\.target sm_(\d+)", text)[1]) <= np.dot((10, 1), self.capability)
        self.create(module, ptx.Kernel(text))

    def _cuModuleGetFunction(self, function, module, name):
        assert ctypes.string_at(name).decode() == self.objects[module].name
        self.create(function, self.objects[module])

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")
        assert value <= SHARED_LIMITS[self.capability]
        self.objects[function].max_shared_bytes = value

    def _cuLaunchKernelEx(self, config, function, parameters, extra):
        fields = struct.unpack_from("7IPPI", ctypes.string_at(config, 56))
        blocks, y, z, threads, height, depth, shared_bytes, stream, attributes, count = fields
        assert blocks > 0 and (y, z, height, depth, extra) == (1, 1, 1, 1, None)
        kernel = self.objects[function]
        assert count == kernel.awaits_inputs
        if count:
            early = constant("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION")
            assert struct.unpack("i4xi", ctypes.string_at(attributes, 12)) == (early, 1)
        pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
        words = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        self.enqueue(
            stream, lambda: kernel.launch(self.memory, blocks, threads, shared_bytes, words)
        )

    def _cuStreamBeginCapture(self, stream, mode):
        assert (stream, mode) == (STREAM, constant("CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"))
        self.recording = []

    def _cuStreamEndCapture(self, stream, graph):
        self.create(graph, self.recording)
        self.recording = None

    def _cuGraphInstantiateWithFlags(self, ready, graph, flags):
        self.create(ready, tuple(self.objects[graph]))

    def _cuGraphLaunch(self, ready, stream):
        assert isinstance(self.objects[ready], tuple)
        for work in self.objects[ready]:
            self.enqueue(stream, work)

    def _cuGraphDestroy(self, graph):
        assert isinstance(self.objects.pop(graph), list)

    def _cuGraphExecDestroy(self, ready):
        assert isinstance(self.objects.pop(ready), tuple)
