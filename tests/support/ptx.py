"""Runs PTX in NumPy, a block at a time, to check what the compiler made of a kernel.

It shares no arithmetic with the product's simulator. An instruction that it does not know is an
error. A register holds raw bits for each of the block's threads.
"""

import math
import re
from collections import namedtuple

import numpy as np

from relayq.kernels.cuda.simulated import Memory
from support.ptx_arithmetic import TYPES, compute

Instruction = namedtuple("Instruction", "guard name flags operands")

# CUTLASS's MMA_Traits of SM80_16x8x32_S32S8S8S32_TN and SM80_16x8x8_F32TF32TF32F32_TN: the shapes
# and strides that take a (thread, value) to its place in a column-major matrix.
A_AND_B_LAYOUTS = {
    "m16n8k32": [
        (((4, 8), (64, 1)), ((4, 2, 2), (16, 8, 256))),
        (((4, 8), (32, 1)), ((4, 2), (8, 128))),
    ],
    "m16n8k8": [(((4, 8), (16, 1)), ((2, 2), (8, 64))), (((4, 8), (8, 1)), ((2,), (32,)))],
}
C_LAYOUT = ((4, 8), (32, 1)), ((2, 2), (16, 8))


def places(layout):
    threads, values = (
        np.dot(strides, np.unravel_index(np.arange(math.prod(shape)), shape, order="F"))
        for shape, strides in layout
    )
    return np.add.outer(threads, values)


class Kernel:
    def __init__(self, ptx):
        text = re.sub(r"//.*", "", ptx)
        self.name, parameters, body = re.search(
            r"\.entry (\S+)\((.*?)\).*?\{(.*)\}", text, re.S
        ).groups()
        self.parameters = re.findall(r"\.param \.u64 (\w+)", parameters)
        assert len(self.parameters) == parameters.count(".param")
        self.max_threads = int(re.search(r"\.maxntid (\d+)", text)[1])
        self.shared = re.findall(r"\.extern \.shared .*? (\w+)\[\]", text)
        self.max_shared_bytes = 48 << 10
        self.awaits_inputs = "griddepcontrol.wait" in text
        self.labels, self.code = {}, []
        for statement in body.replace(":\n", ":;").split(";"):
            statement = statement.strip().lstrip("{} \t\n")
            if statement.endswith(":"):
                self.labels[statement[:-1]] = len(self.code)
            elif statement and not statement.startswith("."):
                guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
                name, *flags = opcode.split(".")
                operands = re.findall(r"\{.*?\}|[^,\s]+", rest)
                self.code.append(Instruction(guard, name, flags, operands))

    def launch(self, memory, blocks, threads, shared_bytes, words):
        assert threads <= self.max_threads
        assert shared_bytes <= self.max_shared_bytes
        given = dict(zip(self.parameters, words, strict=True))
        with np.errstate(all="ignore"):
            for block in range(blocks):
                _Block(self, memory, threads, shared_bytes, given | {"%ctaid.x": block}).run()


class _Block:
    def __init__(self, kernel, memory, threads, shared_bytes, known):
        self.kernel = kernel
        self.spaces = {"global": memory, "shared": Memory(first=1024)}
        known |= {name: self.spaces["shared"].allocate(shared_bytes) for name in kernel.shared}
        self.registers = {name: np.full(threads, x % 2**64, np.uint64) for name, x in known.items()}
        self.registers["%tid.x"] = np.arange(threads, dtype=np.uint64)
        self.unset = np.full(threads, 0xDEADBEEFDEADBEEF, np.uint64)
        self.batches = [[]]
        self.may_store = not kernel.awaits_inputs

    def run(self):
        """The threads that are furthest behind go first, so that they meet again after branches."""
        code = self.kernel.code
        counters = np.zeros(len(self.unset), int)
        while (now := counters.min()) < len(code):
            self.active = counters == now
            counters[self.active] += 1
            guard, name, flags, operands = code[now]
            if guard:
                self.active &= self.read(guard.lstrip("!"), "pred") != guard.startswith("!")
            if name in ("bra", "ret"):
                counters[self.active] = self.kernel.labels[operands[0]] if operands else len(code)
            elif name in ("bar", "barrier"):
                assert self.active.all(), "only some threads reach a barrier"
            elif self.active.any():
                getattr(self, f"do_{name}", self.arithmetic)(name, flags, *operands)

    def read(self, operand, kind):
        dtype = np.dtype(TYPES[kind])
        if operand.startswith("{"):
            parts = [self.read(x, f"u{dtype.itemsize * 4}") for x in _names(operand)]
            return np.stack(parts, 1).view(dtype)[:, 0]
        if literal := re.fullmatch(r"0[fFdD](\w+)|(-?\d+|0x\w+)U?", operand):
            number = int(literal[1], 16) if literal[1] else int(literal[2], 0)
            bits = np.full(len(self.unset), number % 2**64, np.uint64)
        else:
            bits = self.registers.get(operand, self.unset)
        return (bits & 1 if kind == "pred" else bits).astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, operand, values):
        if operand.startswith("{"):
            names = _names(operand)
            parts = values[:, None].copy().view(f"u{values.itemsize // len(names)}")
            for name, part in zip(names, parts.T, strict=True):
                self.write(name, part)
            return
        bits = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        old = self.registers.get(operand, self.unset)
        self.registers[operand] = np.where(self.active, bits.astype(np.uint64), old)

    def arithmetic(self, name, flags, target, *sources):
        self.write(target, compute(name, flags, lambda i, kind: self.read(sources[i], kind)))

    def bytes_at(self, space, operand, nbytes):
        base, _, offset = operand.strip("[]").partition("+")
        addresses = self.read(base, "s64") + int(offset or 0)
        if space == "shared":
            addresses = addresses & 0xFFFFFFFF
        at = self.spaces[space].bytes_at
        return [at(address, nbytes, nbytes) for address in addresses[self.active].tolist()]

    def do_ld(self, name, flags, target, address):
        if flags[0] == "param":
            self.write(target, self.read(address.strip("[]"), flags[-1]))
            return
        names, dtype = _names(target), np.dtype(TYPES[flags[-1]])
        values = np.zeros((len(self.active), len(names)), dtype)
        values[self.active] = np.array(self.bytes_at(flags[0], address, values[0].nbytes)).view(
            dtype
        )
        for register, column in zip(names, values.T, strict=True):
            self.write(register, column)

    def do_griddepcontrol(self, name, flags):
        assert self.active.all()
        self.may_store |= flags == ["wait"]

    def do_st(self, name, flags, address, source):
        assert self.may_store or flags[0] == "shared", "the kernel before may still be running"
        values = np.stack([self.read(x, flags[-1]) for x in _names(source)], 1)[self.active]
        for space, row in zip(
            self.bytes_at(flags[0], address, values[0].nbytes), values, strict=True
        ):
            space[:] = row.view(np.uint8)

    def do_cp(self, name, flags, *operands):
        """A copy lands as late as it may."""
        assert self.active.all() or "shared" in flags
        if "commit_group" in flags:
            self.batches.append([])
        elif "wait_group" in flags:
            while len(self.batches) > int(operands[0]) + 1:
                for target, source in self.batches.pop(0):
                    target[:] = source
        else:
            ends = (self.bytes_at(*end, int(operands[2])) for end in zip(flags[-2:], operands))  # noqa: B905
            self.batches[-1] += zip(*ends, strict=True)

    def require_whole_warps(self):
        warps = self.active.reshape(-1, 32)
        assert (warps == warps[:, :1]).all(), "only some lanes reach an instruction of the warp"

    def do_shfl(self, name, flags, target, source, distance, *masks):
        assert ("bfly" in flags, masks) == (True, ("31", "-1"))
        self.require_whole_warps()
        self.write(target, self.read(source, "b32")[np.arange(len(self.active)) ^ int(distance)])

    def do_mma(self, name, flags, target, *sources):
        assert flags[3:5] == ["row", "col"]
        self.require_whole_warps()

        def matrices(operand, kind, layout, rows):
            words = np.stack([self.read(x, "b32") for x in _names(operand)], 1)
            if kind == "tf32":  # it has 10 of float32's 23 bits after the point
                words, kind = words >> 13 << 13, "f32"
            values = words.view(TYPES[kind]).reshape(len(words) // 32, -1)
            flat = np.zeros(values.shape, TYPES[flags[-1]])
            flat[:, places(layout).ravel()] = values
            return flat.reshape(len(flat), -1, rows)  # transposed, as it is column-major

        layouts = (*A_AND_B_LAYOUTS[flags[2]], C_LAYOUT)
        a, b, c = map(matrices, sources, flags[-3:], layouts, (16, 8, 16))
        sums = (b.swapaxes(1, 2) @ a + c).reshape(len(c), -1)[:, places(C_LAYOUT)]
        for register, column in zip(_names(target), sums.reshape(-1, 4).T, strict=True):
            self.write(register, column)


def _names(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]
