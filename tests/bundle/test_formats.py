"""int16 inputs and run-time scales in a bundle."""

import pytest

import relayq
from support import formats
from support.bundles import Built, assert_same_bytes, in_order


@pytest.mark.parametrize("target", ["cpu", pytest.param("cpu:neon-dot", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", formats.FORMS)
def test_a_bundle_gives_the_interpreters_bytes(form, target, tmp_path):
    qmod, feed = formats.quantized(form), formats.FEEDS[0]
    built = Built(qmod, tmp_path, name="formats", shape=feed["x"].shape, target=target)
    expected = relayq.build(qmod, target="reference").run(feed)
    assert_same_bytes(built(in_order(qmod, feed)), list(expected.values()))
