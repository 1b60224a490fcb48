"""The machine that compiles: each inline piece becomes a Numba intrinsic, and so LLVM code.

Every use of numba-cuda's typing and lowering is here. Check it before raising that package's cap.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import intrinsic

from relayq.kernels.common.values import Value, call
from relayq.kernels.cuda.formulas import SHARED, Formulas
from relayq.kernels.cuda.kernel import CHUNK, PACK, TF32_MASK, Code

_MMA = {"int32": "m16n8k32.row.col.s32.s8.u8.s32", "float32": "m16n8k8.row.col.f32.tf32.tf32.f32"}
_MMA_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"


class Native(Formulas):
    def __init__(self, has_async_copies: bool, starts_early: bool) -> None:
        super().__init__()
        self._starts_early = starts_early
        self.reads_are_fixed = not starts_early
        self._has_async_copies = has_async_copies

    def inline(self, piece: Callable[..., Any]) -> Any:
        """What a kernel calls to run `piece(m, *arguments)`. Every value keeps its own type."""

        def run(b: Any, kind: Any, raw: Any) -> Any:
            self.write_to(b)
            return piece(self, *self._from_numba(kind, raw))

        def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
            return self._to_numba(context, run(b, signature.args[0], arguments[0]))

        def type_call(context: Any, *arguments: Any) -> Any:
            kind = types.StarArgTuple.from_types(list(map(types.unliteral, arguments)))
            return _numba_type(run(None, kind, None))(kind), generate

        return intrinsic(type_call)

    def _from_numba(self, kind: Any, raw: Any) -> Any:
        """With no `raw` value, zeros of the type."""
        if not isinstance(kind, types.BaseTuple):
            return self.constant(0, str(kind)) if raw is None else Value(self.b, raw, str(kind))
        fields = [
            self._from_numba(field, None if raw is None else self.b.extract_value(raw, i))
            for i, field in enumerate(kind)
        ]
        record = getattr(kind, "instance_class", None)
        if record is _pack_type(len(fields)):
            return self.pack(fields)
        return record(*fields) if record else fields

    def _to_numba(self, context: Any, x: Any) -> Any:
        if x is None:
            return context.get_dummy_value()
        if isinstance(x, Value) and not x.lanes:
            return x.raw
        fields = [
            self._to_numba(context, y) for y in (self.lanes(x) if isinstance(x, Value) else x)
        ]
        return context.make_tuple(self.b, _numba_type(x), fields)

    # Threads

    def thread(self) -> Value:
        return self._register("tid")

    def block(self) -> Value:
        return self._register("ctaid")

    def _register(self, name: str) -> Value:
        raw = call(self.b, f"llvm.nvvm.read.ptx.sreg.{name}.x", ir.IntType(32))
        return Value(self.b, raw, "uint32").cast("int64")

    def synchronize(self) -> None:
        call(self.b, "llvm.nvvm.barrier0", ir.VoidType())

    def await_inputs(self) -> None:
        """A kernel may start while the one before it runs. Until here it reads only constants."""
        if self._starts_early:
            self.assembly("griddepcontrol.wait;", [], ordered=True)
            self.assembly("griddepcontrol.launch_dependents;", [], ordered=True)

    def exchange(self, x: Value, distance: int) -> Value:
        """The word of the thread whose lane in the warp differs by the bit `distance`."""
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
        return x.like(self.assembly(text, [x], x.dtype, ordered=True))

    # Shared memory

    def shared_memory(self) -> Value:
        """The address of the block's one array, whose size is given at the launch."""
        memory = self.b.module.globals.get("tiles")
        if memory is None:
            kind = ir.ArrayType(ir.IntType(8), 0)
            memory = ir.GlobalVariable(self.b.module, kind, "tiles", SHARED)
            memory.align = 128
        return Value(self.b, self.b.ptrtoint(memory, ir.IntType(64)), "int64")

    def load_shared(self, address: Value, dtype: str, width: int = PACK) -> Value:
        return self.load(address, dtype, width, SHARED)

    def store_shared(self, address: Value, x: Value) -> None:
        self.store(address, x, SHARED)

    def store_shared_if(self, condition: Value, address: Value, x: Value) -> None:
        self.store_if(condition, address, x, SHARED)

    def start_copy(self, condition: Value, target: Value, source: Value, nbytes: int) -> None:
        """4, 8 or 16 bytes into shared memory."""
        if not self._has_async_copies:
            with self.b.if_then(condition.raw):
                self.store_shared(target, self.load(source, "int32", nbytes // 4))
            return
        # With no branch around it, the assembler can spread copies among other instructions.
        copy = f"cp.async.{'cg' if nbytes == CHUNK else 'ca'}.shared.global [$0], [$1], {nbytes};"
        text = f"{{ .reg .pred wanted; setp.ne.s32 wanted, $2, 0; @wanted {copy} }}"
        self.assembly(text, [target.cast("int32"), source, condition.cast("int32")], ordered=True)

    def end_batch(self) -> None:
        if self._has_async_copies:
            self.assembly("cp.async.commit_group;", [], ordered=True)

    def await_batches(self, left: int) -> None:
        """Wait for this thread's copies, but for the last `left` batches."""
        if self._has_async_copies:
            self.assembly(f"cp.async.wait_group {left};", [], ordered=True)

    # Products. A word is four int8 weights or four uint8 codes.

    def dp4a(self, weights: Value, codes: Value, total: Value) -> Value:
        return self.each_lane(self.instruction("dp4a.s32.u32"), weights, codes, total)

    def dp2a(self, weights: Value, codes: Value, total: Value) -> Value:
        """Two int16 codes times the first two weights."""
        return self.each_lane(self.instruction("dp2a.lo.s32.s32"), codes, weights, total)

    def tf32(self, x: Value) -> Value:
        """As much of a float32 as `mma` reads."""
        return self.each_lane(lambda y: (y.view("int32") & TF32_MASK).view("float32"), x)

    def mma(self, first: Value, low: Value, high: Value, total: Value) -> Value:
        """A warp's 16 rows times 8 rows, over 8 words: weights times codes, or floats."""
        words = [x.view("int32") for x in (*self.lanes(first), low, high)]
        text = f"mma.sync.aligned.{_MMA[total.dtype]} {_MMA_OPERANDS};"
        sums = self.assembly(text, words + self.lanes(total), *[total.dtype] * PACK, ordered=True)
        return self.pack([total.like(self.b.extract_value(sums, i)) for i in range(PACK)])


def record_type(code: Code) -> Any:
    return _numba_type(code.record(itertools.repeat(Formulas().constant(0, "int64"))))


@functools.cache
def _pack_type(width: int) -> Any:
    """How a pack looks to Numba, which has no vectors."""
    return collections.namedtuple("Pack", [f"lane{i}" for i in range(width)])


def _numba_type(x: Any) -> Any:
    if x is None:
        return types.none
    if isinstance(x, Value):
        number = getattr(types, x.dtype)
        return types.NamedUniTuple(number, x.lanes, _pack_type(x.lanes)) if x.lanes else number
    record = type(x) if hasattr(x, "_fields") else None
    return types.BaseTuple.from_types(list(map(_numba_type, x)), record)
