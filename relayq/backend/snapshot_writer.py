"""Puts a built program in the cache, for `snapshots.py` to restore."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import pickle
from typing import Any

from relayq.backend import cache, sources
from relayq.backend.compiled import Compiled
from relayq.backend.objects import kernel_object, kernel_symbol
from relayq.backend.snapshots import Restored, Snapshot
from relayq.ir import VAR, Node, variable
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.scheduler import StepLoop, WorkerLoop
from relayq.kernels.cpu.sizes import ArithmeticCode
from relayq.runtime.program import ALIGNMENT, Buffer, Guard, Program, Step
from relayq.runtime.table import Table, address_word, weights_region


def write_snapshot(snapshot: Snapshot, run: object, program: Program, isa: Isa) -> None:
    """`run` is the `Compiled` whose only program this is, or whatever calls that."""
    if not sources.are_unchanged():
        return
    weights = _Weights(weights_region(program))
    table = Table(program, weights.place, ArithmeticCode())
    if (weights_name := cache.write_weights(snapshot.stem, weights.parts)) is None:
        return
    codes: list[Any] = [StepLoop(), WorkerLoop(), *table.kernels.values()]
    symbols = {code: kernel_symbol(code, isa) for code in dict.fromkeys(codes)}
    objects = {symbol: kernel_object(code, isa) for code, symbol in symbols.items()}
    table.kernels = {word: symbols[code] for word, code in table.kernels.items()}
    loops, stream = (symbols[StepLoop()], symbols[WorkerLoop()]), io.BytesIO()
    with contextlib.suppress(RecursionError):  # a size may nest too deep to pickle
        _Pickler(stream, (table, objects, loops, weights_name, snapshot.threads)).dump(run)
        cache.write(snapshot.name, stream.getvalue())


class _Weights:
    """A program's constants in order of use, as the parts of a file. None is copied."""

    def __init__(self, region: int) -> None:
        self.parts: list[memoryview] = []
        self._words: dict[tuple[int, int], int] = {}
        self._end = address_word(region)

    def place(self, buffer: Buffer) -> int:
        data = buffer.data
        if (span := (data.ctypes.data, data.nbytes)) not in self._words:
            self._words[span], padding = self._end, bytes(-data.nbytes % ALIGNMENT)
            self.parts += data.reshape(-1).view("uint8").data, memoryview(padding)
            self._end += data.nbytes + len(padding)
        return self._words[span]


class _Pickler(pickle.Pickler):
    """Leaves out what a table has encoded, and keeps what profiles and errors say."""

    def __init__(self, stream: io.BytesIO, restored: tuple[Any, ...]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._restored = restored

    def reducer_override(self, value: Any) -> Any:
        match value:
            case Compiled():
                return Restored, self._restored
            case Program():
                return _without(value, body=[], arena_bytes=0, offsets={})
            case Step():
                return _without(value, code=None, arguments=())
            case Guard():
                return _without(value, holds=0)
            case Node() if value.op is not VAR:  # a guard's, which needs only its inputs' types
                inputs = [variable(None, x.tensor) for x in value.inputs]
                return value.with_inputs(inputs).__reduce__()
        return NotImplemented


def _without(record: Program | Step | Guard, **blanks: Any) -> tuple[Any, ...]:
    fields = (field.name for field in dataclasses.fields(record))
    return type(record), tuple(blanks.get(name, getattr(record, name)) for name in fields)
