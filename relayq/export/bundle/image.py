"""A program as bytes: the table of steps, which goes into the object, and the weights."""

from __future__ import annotations

import hashlib

import numpy as np

from relayq.backend.objects import kernel_symbol
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.sizes import ArithmeticCode
from relayq.runtime import abi
from relayq.runtime.program import ALIGNMENT, Buffer, Program
from relayq.runtime.table import Table, address_word, weights_region

_MAGIC = b"relayq\0w"


class Image:
    """The weights are one more region, after the outputs, so the table holds for any address."""

    def __init__(self, program: Program, isa: Isa) -> None:
        self.program = program
        self.weights_region = weights_region(program)
        self._weights = bytearray(ALIGNMENT)  # the stamp comes first
        self._offsets: dict[Buffer | bytes, int] = {}
        self.layout = Table(program, self._place, ArithmeticCode())
        self.table = self.layout.words(lambda code: 0).astype("<i8").tobytes()
        # By the offset in the table that holds their address, which the linker fills in.
        self.kernels = {
            word * abi.WORD: kernel_symbol(code, isa) for word, code in self.layout.kernels.items()
        }

        digest = hashlib.sha256(repr(self.kernels).encode() + self.table)
        digest.update(self._weights)
        stamp = _MAGIC + digest.digest()
        self._weights[: len(stamp)] = stamp
        # The words that these weights start with, and those of no other build.
        self.stamp: list[int] = np.frombuffer(stamp, "<i8").tolist()
        self.weights = bytes(self._weights)

    def checksum(self) -> tuple[int, int]:
        """Fletcher's, in words that wrap: their sum, and the sum of their running sums."""
        running = np.cumsum(np.frombuffer(self.weights, "<i8"))
        return int(running[-1]), int(running.sum())

    def _place(self, buffer: Buffer) -> int:
        """Constants lie in order of use, and equal ones are kept once."""
        if buffer not in self._offsets:
            assert buffer.data is not None
            data = buffer.data.tobytes()
            digest = hashlib.sha256(data).digest()
            if digest not in self._offsets:
                self._offsets[digest] = len(self._weights)
                self._weights += data + bytes(-len(data) % ALIGNMENT)
            self._offsets[buffer] = self._offsets[digest]
        return address_word(self.weights_region, self._offsets[buffer])
