"""Passes that bring a module to the one form that the quantizer and the back ends expect."""

from relayq.ir import Function, IRModule, require_module, rewrite
from relayq.passes.base import FunctionPass, RulePass
from relayq.passes.simplification import affine, arithmetic, folding, layers, movement, scales
from relayq.passes.simplification.attention import recognise_attention
from relayq.passes.simplification.branches import inline_known_branch
from relayq.passes.simplification.gelu import recognise_gelu
from relayq.passes.simplification.layer_norm import recognise_layer_norm
from relayq.passes.simplification.rms_norm import recognise_rms_norm
from relayq.passes.simplification.sharing import merge_equal_nodes

__all__ = [
    "DeadCodeElimination",
    "EliminateCommonSubexpr",
    "FoldConstant",
    "FoldScaleAxis",
    "Simplify",
    "SimplifyExpr",
    "SimplifyInference",
]


class FoldConstant(RulePass):
    """Compute what depends on constants alone.

    It leaves a result of over 2**18 elements that is made from fewer, or from codes, unless that is
    a layer's weight.
    """

    rules = folding.RULES


class SimplifyInference(RulePass):
    """Turn each batch norm into a multiplication and an addition."""

    rules = (affine.expand_batch_norm,)


class SimplifyExpr(RulePass):
    """Drop operations that do nothing, merge chains, and give each idea one spelling.

    Constants go on the right, and merge to `x * s + b` unless they would overflow, vanish or
    cancel. Reshapes, slices, casts and pads merge. A product with a constant matrix becomes
    `nn.dense`, zero padding joins its convolution, and a pool over the whole image becomes `mean`.
    """

    rules = (*movement.RULES, *arithmetic.RULES, *affine.RULES, *layers.RULES)


class FoldScaleAxis(RulePass):
    """Move constant factors into the weights of the layers beside them.

    A factor after a layer moves unless the layer has another reader. One before it moves if it is
    a scalar, or its channels are within a factor of two and it follows no input or layer norm.
    Only a small offset before an unpadded layer moves, since others may centre the int8 range.
    """

    rules = (*folding.RULES, arithmetic.constant_to_the_right, *affine.RULES, *scales.RULES)


class EliminateCommonSubexpr(FunctionPass):
    """Compute equal values once."""

    def run(self, function: Function) -> Function:
        return merge_equal_nodes(function)


class DeadCodeElimination(RulePass):
    """Drop every function but `main`, and each branch that a constant condition rules out.

    Nothing else can be dead: a function is what its outputs need, and an operator holds the
    functions that it calls. The inputs stay. A module with no `main` keeps all its functions.
    """

    rules = (inline_known_branch,)

    def __call__(self, mod: IRModule) -> IRModule:
        return super().__call__(_main_alone(mod))


def _main_alone(mod: IRModule) -> IRModule:
    mod = require_module(mod)
    return IRModule({"main": mod.main}, mod.attrs) if "main" in mod.functions else mod


class Simplify(FunctionPass):
    """All the simplifications together, until none changes anything.

    It recognises `nn.gelu`, `nn.layer_norm` and `nn.rms_norm` in any arithmetic that multiplies out
    to them, and `nn.attention` in two products round a softmax, with its factors, masks and guard
    against NaN. No value inside such a pattern may have another reader.
    """

    rules = (
        *folding.RULES,
        *DeadCodeElimination.rules,
        *SimplifyInference.rules,
        *SimplifyExpr.rules,
        recognise_layer_norm,
        recognise_rms_norm,
        recognise_gelu,
        recognise_attention,
        *scales.RULES,
    )

    def __call__(self, mod: IRModule) -> IRModule:
        return super().__call__(_main_alone(mod))

    def run(self, function: Function) -> Function:
        function = merge_equal_nodes(function)
        while (rewritten := rewrite(function, self.rules)) is not function:
            function = merge_equal_nodes(rewritten)
            if function is rewritten:
                break
        return function
