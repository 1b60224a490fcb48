"""Numba compiles a kernel to an object file that has no Python or Numba symbol in it."""

import itertools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.extending import intrinsic

from relayq.kernels.common.numba_internals import lower_cfunc
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.kernel import Code

_SIGNATURE = types.int64(*[types.int64] * 4)


def compile_object(code: Code, isa: Isa, symbol: str) -> bytes:
    machine = target_machine(isa)
    return bytes(machine.emit_object(optimized_module(code, isa, symbol, machine)))


def compile_text(text: str, triple: str) -> bytes:
    """An object from LLVM's text, for the oldest processor of an architecture."""
    machine = _machine(triple, ())
    return bytes(machine.emit_object(_optimize(llvm.parse_assembly(text), machine)))


def target_machine(isa: Isa) -> Any:
    return _machine(triple_of(isa), isa.features + isa.tuning)


def triple_of(isa: Isa) -> str:
    """Code for another architecture is for Linux."""
    own: str = llvm.get_process_triple()
    is_own = isa.architecture in (None, own.partition("-")[0].replace("arm64", "aarch64"))
    if not is_own:
        return f"{isa.architecture}-unknown-linux-gnu"
    # Windows's calling convention and stack probes, in ELF: LLVM aborts on linking some COFF.
    return f"{own}-elf" if "-windows-" in own else own


def optimized_module(code: Code, isa: Isa, symbol: str, machine: Any) -> Any:
    text, entry = _lower(code, isa)
    module, parts = llvm.parse_assembly(text), itertools.count()
    for definition in (*module.functions, *module.global_variables):
        if definition.name == entry:
            definition.name = symbol
        elif not definition.is_declaration:
            # Numba's names count its compilations, so equal kernels would be unequal objects.
            definition.name, definition.linkage = f"{symbol}.part{next(parts)}", "internal"
    return _optimize(module, machine)


def _machine(triple: str, features: Sequence[str]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    enabled = ",".join(f"+{feature}" for feature in features)
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(features=enabled, opt=3, reloc="pic", codemodel="small")


def _optimize(module: Any, machine: Any) -> Any:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function in module.functions:
        function.add_function_attribute("nounwind")  # so no system needs unwind tables for it
    # The generator has chosen the loops and the vectors; LLVM's own choices only add code.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _lower(code: Code, isa: Isa) -> tuple[str, str]:
    """The LLVM text of a `cfunc` around the generator, and the name of its entry."""

    def generate(context: Any, b: Any, signature: Any, parameters: Any) -> Any:
        v = Builder(b, parameters, isa)
        code.emit(v)
        return v.status.value.raw

    body = intrinsic(lambda context, arguments, frame, task, thread: (_SIGNATURE, generate))

    def kernel(arguments: int, frame: int, task: int, thread: int) -> Any:
        return body(arguments, frame, task, thread)

    return lower_cfunc(kernel, _SIGNATURE)
