"""An operator's own rules make it integer from outside the package."""

from relayq import extend, ops
from support.graphs import module
from support.quantizing import IMAGE, agreement_db, conv, float_steps, realized


def test_two_rules_keep_a_reduction_on_codes(monkeypatch):
    mod = module(IMAGE, conv(f"max({conv('%x')}, axes=[3])", 1))
    assert "max" in float_steps(realized(mod))

    for registry in (extend.annotate_rule, extend.realize_rule):
        monkeypatch.setattr(registry, "_rules", dict(registry._rules))

    @extend.annotate_rule(ops.reduce_max)
    def needs(node, context):
        return [extend.Need.CODES]

    @extend.realize_rule(ops.reduce_max)
    def on_codes(node, inputs, context):
        [data] = inputs
        is_codes = isinstance(data, extend.Codes)
        return extend.Codes(node.with_inputs([data.node]), data.grid) if is_codes else None

    qmod = realized(mod)
    assert float_steps(qmod) == ["qnn.dequantize"]
    assert agreement_db(mod, qmod) > 35
