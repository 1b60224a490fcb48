"""A stand-in for the CUDA driver's library, which runs PTX in NumPy.

Its functions are C function pointers with the parameters that the toolkit's cuda.h declares. It
refuses what the driver would, and leaves work waiting until the stream is synchronized.
"""

import collections
import ctypes
import functools
import graphlib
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
    **dict.fromkeys(["int", "CUdevice", "CUresult"], ctypes.c_int),
    **dict.fromkeys(
        ["CUdevice_attribute", "CUpointer_attribute", "CUfunction_attribute"], ctypes.c_int
    ),
    **dict.fromkeys(["CUdeviceptr", "unsigned long long", "size_t"], ctypes.c_uint64),
    "unsigned int": ctypes.c_uint,
}
WITHOUT_CONTEXT = ("cuInit", "cuGetError", "cuDevice", "cuCtxPush")
# These spoil another thread's capture, unless the calling thread has left the global mode.
UNSAFE = ("cuMemAlloc", "cuMemFree", "cuStreamSynchronize", "cuModuleLoad")
PROCESSORS = 2
# For a block, on the card of each architecture that has least.
SHARED_LIMITS = {(7, 5): 64 << 10, (8, 0): 99 << 10, (9, 0): 99 << 10}
CONTEXT, STREAM = 0x7F00_0000_0010, 0x7F00_0000_0020
KERNEL_NODE = struct.Struct("P7I4P")  # CUDA_KERNEL_NODE_PARAMS_v2
Graph = collections.namedtuple("Graph", "nodes order")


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
    return int(re.search(rf"(?:\b{name}\s*=|#define {name}) (\w+)", header())[1], 0)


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
        self.waiting, self.awaited = [], []  # work on our stream; other libraries' streams
        self.capture_modes = collections.defaultdict(int)
        self.handles = itertools.count(0x7F00_0000_1000, 16)
        self.contexts = collections.defaultdict(list)

    def __getattr__(self, symbol):
        behaviour = getattr(type(self), f"_{symbol.removesuffix('_v2')}")

        def call(*arguments):
            self.calls[symbol] += 1
            try:
                assert symbol.startswith(WITHOUT_CONTEXT) or self.contexts[threading.get_ident()]
                assert not symbol.startswith(UNSAFE) or self.capture_modes[threading.get_ident()]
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
        self.waiting.append(work)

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

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        given, thread = ctypes.c_int.from_address(mode), threading.get_ident()
        given.value, self.capture_modes[thread] = self.capture_modes[thread], given.value

    def _cuStreamCreate(self, stream, flags):
        put(stream, STREAM)

    def _cuStreamSynchronize(self, stream):
        if stream != STREAM:
            self.awaited.append(stream)
        while stream == STREAM and self.waiting:
            self.waiting.pop(0)()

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

    def work(self, function, sizes, parameters, extra):
        blocks, y, z, threads, height, depth, shared_bytes = sizes
        assert blocks > 0 and (y, z, height, depth) == (1, 1, 1, 1) and not extra
        kernel = self.objects[function]
        pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
        words = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        return functools.partial(kernel.launch, self.memory, blocks, threads, shared_bytes, words)

    def _cuLaunchKernel(self, function, *arguments):
        *sizes, stream, parameters, extra = arguments
        self.enqueue(stream, self.work(function, sizes, parameters, extra))

    def _cuGraphCreate(self, graph, flags):
        assert flags == 0
        self.create(graph, Graph({}, graphlib.TopologicalSorter()))

    def _cuGraphAddKernelNode(self, node, graph, dependencies, count, described):
        function, *sizes, parameters, extra, kernel, context = KERNEL_NODE.unpack(
            ctypes.string_at(described, KERNEL_NODE.size)
        )
        assert not any((dependencies, count, kernel, context))
        put(node, handle := next(self.handles))
        self.objects[graph].nodes[handle] = function, self.work(function, sizes, parameters, extra)
        self.objects[graph].order.add(handle)

    def _cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        source, target = (ctypes.c_void_p.from_address(nodes).value for nodes in (sources, targets))
        kernel = self.objects[self.objects[graph].nodes[target][0]]
        port = constant("CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC")
        early = struct.pack("BxB5x", port, constant("CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC"))
        assert count == 1
        assert ctypes.string_at(edges, 8) == (early if kernel.awaits_inputs else bytes(8))
        self.objects[graph].order.add(target, source)

    def _cuGraphInstantiateWithFlags(self, ready, graph, flags):
        (nodes, order), steps = self.objects[graph], []
        order.prepare()
        while order.is_active():
            [node] = order.get_ready()  # two that were ready together would race
            steps.append(nodes[node][1])
            order.done(node)
        self.create(ready, steps)

    def _cuGraphLaunch(self, ready, stream):
        assert isinstance(self.objects[ready], list)
        for work in self.objects[ready]:
            self.enqueue(stream, work)

    def _cuGraphDestroy(self, graph):
        assert isinstance(self.objects.pop(graph), Graph)

    def _cuGraphExecDestroy(self, ready):
        assert isinstance(self.objects.pop(ready), list)
