"""Names for the tensors of a module that was built by hand."""

from __future__ import annotations

from collections.abc import Sequence

from relayq.ir import IRModule, Node, transform
from relayq.passes.quantization.profiling.profile import tensor_keys


def name_tensors(mod: IRModule) -> IRModule:
    """Name what operations with no named result compute, so that it can be found once quantized.

    An output gets its own name. Others get their keys in a profile, so that those do not change.
    """
    main = mod.main
    taken = {node.name for node in main.nodes}
    outputs = zip(main.outputs, main.output_names, strict=True)
    names = tensor_keys(main) | {node: name for node, name in outputs if name not in taken}
    named = {node.origin for node in main.nodes if node.name and node.origin}

    def visit(old: Node, inputs: Sequence[Node]) -> Node:
        if old.name or old.is_const or old.origin in named:
            return old.with_inputs(inputs)
        return old.replace(inputs=inputs, name=names[old])

    return mod.with_main(transform(main, visit))
