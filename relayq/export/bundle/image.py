"""Programs as bytes: the tables of steps, which go into the object, and the weights."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relayq.backend.objects import kernel_symbol
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.sizes import ArithmeticCode
from relayq.runtime import abi
from relayq.runtime.program import ALIGNMENT, Buffer, Program
from relayq.runtime.table import Table, address_word, weights_region

_MAGIC = b"relayq\0w"


class Steps(NamedTuple):
    layout: Table
    data: bytes
    kernels: dict[int, str]  # by the offset that holds their address, which the linker fills in


class Image:
    """The weights are one more region, after the outputs, so a table holds for any address.

    `interface` is all else that tells this build from another.
    """

    def __init__(self, programs: Sequence[Program], isa: Isa, interface: object) -> None:
        self._weights = bytearray(ALIGNMENT)  # the stamp comes first
        self._offsets: dict[Buffer | bytes, int] = {}
        self.steps = [self._encode(program, isa) for program in programs]

        digest = hashlib.sha256(repr(interface).encode())
        for steps in self.steps:
            digest.update(repr(steps.kernels).encode() + steps.data)
        digest.update(self._weights)
        stamp = _MAGIC + digest.digest()
        self._weights[: len(stamp)] = stamp
        # The words that these weights start with, and those of no other build.
        self.stamp: list[int] = np.frombuffer(stamp, "<i8").tolist()
        self.tag = self.stamp[-1] | 1  # marks a pool or a state as this build's
        self.weights = bytes(self._weights)

    def checksum(self) -> tuple[int, int]:
        """Fletcher's, in words that wrap: their sum, and the sum of their running sums."""
        running = np.cumsum(np.frombuffer(self.weights, "<i8"))
        return int(running[-1]), int(running.sum())

    def _encode(self, program: Program, isa: Isa) -> Steps:
        place = functools.partial(self._place, weights_region(program))
        table = Table(program, place, ArithmeticCode())
        kernels = {n * abi.WORD: kernel_symbol(code, isa) for n, code in table.kernels.items()}
        return Steps(table, table.words(lambda code: 0).astype("<i8").tobytes(), kernels)

    def _place(self, region: int, buffer: Buffer) -> int:
        """Constants lie in order of use, and equal ones are kept once."""
        if buffer not in self._offsets:
            assert buffer.data is not None
            data = buffer.data.tobytes()
            digest = hashlib.sha256(data).digest()
            if digest not in self._offsets:
                self._offsets[digest] = len(self._weights)
                self._weights += data + bytes(-len(data) % ALIGNMENT)
            self._offsets[buffer] = self._offsets[digest]
        return address_word(region, self._offsets[buffer])
