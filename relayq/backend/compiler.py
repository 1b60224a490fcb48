"""Numba compiles a kernel to an object file that has no Python or Numba symbol in it."""

import itertools
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba import types
from numba.extending import intrinsic

from relayq.kernels.common.numba_internals import lower_cfunc
from relayq.kernels.cpu.builder import Builder
from relayq.kernels.cpu.isa import Isa
from relayq.kernels.cpu.kernel import Code

# No function passes a float, so Tag_ABI_VFP_args can say that the object suits both ways to do it.
# LLVM has no option for that.
_FLOAT_ARGUMENTS = bytes([28, 1]), bytes([28, 3])
_SIGNATURE = types.int64(*[types.int64] * 4)


def compile_object(code: Code, isa: Isa, symbol: str) -> bytes:
    machine = target_machine(isa)
    return bytes(machine.emit_object(optimized_module(code, isa, symbol, machine)))


def compile_module(code: Code, isa: Isa, symbol: str, triple: str) -> str:
    """LLVM's text, optimized. It names its features, since the module that it joins has fewer."""
    features = isa.features + isa.tuning
    text = str(optimized_module(code, isa, symbol, _machine(triple, features)))
    if triple.startswith("armv7"):
        # LLVM 22 gives NEON loads a wrong increment from an address that is such an `or`.
        text = text.replace(" = or disjoint ", " = add ")
    # LLVM keeps the size from which it makes such tables in a global, which other targets change.
    attributes = f'"target-features"="{_enabled(features)}" "no-jump-tables"="true"'
    return re.sub(r"(?m)^(define .*) \{$", rf"\1 {attributes} {{", text)


class ObjectCode(NamedTuple):
    object: bytes
    code_bytes: int
    assembly: str = ""
    flash_bytes: int = 0


def compile_linked(
    text: str, others: Iterable[str], triple: str, features: Sequence[str], exported: Container[str]
) -> ObjectCode:
    """One object. What is not `exported` is local, so that it clashes with no other object's."""
    machine = _machine(triple, features, "static" if triple.startswith("wasm") else "pic")
    module = _optimize(llvm.parse_assembly(text), machine)
    for other in others:
        module.link_in(llvm.parse_assembly(other))
    for function in module.functions:
        if not function.is_declaration and function.name not in exported:
            function.linkage = "internal"
    image = bytes(machine.emit_object(module))
    sections = llvm.ObjectFileRef.from_data(image).sections()
    return ObjectCode(image, sum(section.size() for section in sections if section.is_text()))


def compile_for_microcontroller(text: str, triple: str, features: Sequence[str]) -> ObjectCode:
    """For a microcontroller, whose code lies at a fixed address."""
    machine = _machine(triple, features, "static")
    module = _optimize(llvm.parse_assembly(text), machine)
    assembly, image = machine.emit_assembly(module.clone()), bytes(machine.emit_object(module))
    sizes = []
    for section in llvm.ObjectFileRef.from_data(image).sections():
        sizes.append((section.name() or b"", section.size()))
        if section.name() == b".ARM.attributes":
            image = image.replace(section.data(), section.data().replace(*_FLOAT_ARGUMENTS))
    code, flash = (
        sum(size for name, size in sizes if name.startswith(kinds))
        for kinds in (b".text", (b".text", b".rodata", b".ARM.exidx"))
    )
    return ObjectCode(image, code, assembly, flash)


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


def _machine(triple: str, features: Sequence[str], reloc: str = "pic") -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        features=_enabled(features), opt=3, reloc=reloc, codemodel="small"
    )


def _enabled(features: Sequence[str]) -> str:
    return ",".join(f"+{feature}" for feature in features)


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
