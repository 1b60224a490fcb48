"""Calibration data that cannot be trusted gets a warning, and ordinary data gets none."""

import numpy as np
import pytest

import relayq
from support.graphs import module
from support.quantizing import IMAGE, ROWS, conv, dataset, dense, precisions, realized

NETWORK = module(IMAGE, conv("%x"))


@pytest.mark.parametrize("mode", ["auto", "max"])
@pytest.mark.parametrize("copies", [1, 20])
def test_one_image_is_too_little(mode, copies):
    with pytest.warns(relayq.AccuracyWarning, match="one sample.*a few dozen") as caught:
        relayq.quantize(NETWORK, {}, dataset(NETWORK, 1) * copies, calibrate_mode=mode)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("values", [[0.0], [1.0, 1.0], [0.5, 2.0]], ids=str)
def test_constant_inputs_are_too_uniform(values):
    with pytest.warns(relayq.AccuracyWarning, match="inputs are constant"):
        realized(NETWORK, [np.full((1, 4, 6, 6), value, np.float32) for value in values])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("mod", "count"), [(NETWORK, 2), (module(ROWS, dense("%x")), 1)])
def test_two_images_or_one_batch_of_several_pass(mod, count):
    assert precisions(realized(mod, dataset(mod, count))) == ["int8"]


def test_data_with_no_finite_value_is_refused():
    with pytest.raises(relayq.Error, match="all NaN or infinite"):
        realized(NETWORK, [feed["x"] * np.inf for feed in dataset(NETWORK)])


def test_an_output_that_never_has_the_float_models_size_is_not_passed_as_exact():
    """As in speech synthesis, a layer decides how many rows the next one gets."""
    mod = module(
        "%x: float32[2000, 8]",
        f"""
        %found = nonzero(reshape(nn.relu({dense("%x")}), shape=[16000]), count=<m>)
        %rows = take(reshape(%x, shape=[16000, 1]), reshape(%found, shape=[<m>]), axis=0)
        %sound = {dense("%rows", inputs=1)}
        return %sound
        """,
    )
    with pytest.warns(relayq.AccuracyWarning, match="accuracy of 'sound' could not be checked"):
        realized(mod, dataset(mod, 2), calibrate_mode="max", nbit_weight=3)
