"""Branches that never run."""

from relayq.ir import ITEM, Node, Uses, rule, substitute
from relayq.ops import control
from relayq.passes.simplification.matching import after_measured_sizes, is_pure


@rule(ITEM, avoid=after_measured_sizes)
def inline_known_branch(node: Node, uses: Uses) -> Node | None:
    """A constant condition picks one branch. Each result gets its own copy, so it must be pure."""
    (choice,) = node.inputs
    if choice.op is not control.if_ or not choice.inputs[0].is_const:
        return None
    condition, *operands = choice.inputs
    branch = choice.attrs["then" if condition.value else "otherwise"]
    # A size that the branch's parameters or results reveal would lose its value with them.
    same_types = [x.type for x in (*branch.params, *branch.outputs)] == [
        *(x.type for x in operands),
        *choice.attrs["results"],
    ]
    if not same_types or branch.conditions or not all(map(is_pure, branch.nodes[len(operands) :])):
        return None
    output = branch.outputs[node.attrs["index"]]
    return substitute([output], dict(zip(branch.params, operands, strict=True)))[0]
