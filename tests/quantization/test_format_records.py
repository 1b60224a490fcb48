"""The passes and the search know a format by its record alone, so a new one needs no more."""

import numpy as np
import pytest

import relayq
from relayq import ops
from relayq.ir import TensorType, variable
from relayq.ops import qnn
from relayq.ops.formats import FORMATS, Format, Scale
from relayq.passes.quantization.annotation.annotate import Annotate
from relayq.passes.quantization.calibration.calibrate import Calibrate
from relayq.passes.quantization.config import QConfig
from relayq.passes.quantization.layers import find_layers, name_layers
from relayq.passes.quantization.recipe import Choice, Recipe
from relayq.transform import Realize
from relayq.tuning.layerwise import LayerwiseSimulation
from support import sqnr_db
from support.graphs import module
from support.quantizing import ROWS, agreement_db, dataset, dense, nodes_of

UINT5 = Format("uint5", "uint8", Scale.STATIC, "int8", 5)
INT12 = Format("int12", "int16", Scale.STATIC, "int16", 12)
STATIC = [UINT5, INT12, *(each for each in FORMATS.values() if each.scale is Scale.STATIC)]


@pytest.fixture(autouse=True)
def with_new_formats(monkeypatch):
    for each in (UINT5, INT12):
        monkeypatch.setitem(FORMATS, each.name, each)


def calibrated(body, each, mode="max"):
    mod, config = name_layers(module(ROWS, body)), QConfig(calibrate_mode=mode)
    recipe = Recipe({layer.name: Choice(each) for layer in find_layers(mod.main)}, config)
    profile = relayq.profile(mod, None, dataset(mod))
    return mod, profile, Calibrate(profile, config)(Annotate(recipe)(mod))


@pytest.mark.parametrize("mode", ["max", "global_scale"])
@pytest.mark.parametrize("each", STATIC, ids=repr)
def test_a_layer_reads_codes_with_the_type_and_the_bits_of_its_format(each, mode):
    *_, simulated = calibrated(dense(f"nn.relu({dense('%x')})", 1), each, mode)
    qmod = Realize()(simulated)
    first, second = (layer.inputs[0] for layer in nodes_of(qmod, qnn.dense))
    low, high = first.attrs["bounds"]
    assert (first.dtype, second.dtype, (high - low).bit_length()) == (*[each.dtype] * 2, each.bits)
    low, high = second.attrs["bounds"]
    assert high - low < 2**each.bits
    assert second.op is (qnn.requantize if each.is_static_bytes else qnn.quantize)
    assert agreement_db(simulated, qmod) > 30


@pytest.mark.parametrize("each", STATIC[1:], ids=repr)
def test_the_search_simulates_a_format_as_calibration_makes_it(each):
    mod, profile, start = calibrated(dense("%x"), UINT5)
    simulation = LayerwiseSimulation(start.main, profile, QConfig(calibrate_mode="max"))
    selector, steps = (
        variable("step", TensorType((), "int64")),
        [dict.fromkeys(simulation.sites(), each)],
    )
    switched = simulation.switched(simulation.function, selector, steps)
    wanted = calibrated(dense("%x"), each)[2].main

    def noise_db(function, *step):
        rows = [feed["x"] for feed in dataset(mod)]
        exact = [ops.interpret(mod.main, [x]) for x in rows]
        return sqnr_db(
            np.array(exact), np.array([ops.interpret(function, [x, *step]) for x in rows])
        )

    assert noise_db(start.main) + 10 < noise_db(wanted) < 90
    assert noise_db(switched, np.array(0, np.int64)) == pytest.approx(noise_db(wanted), abs=1)


@pytest.mark.parametrize(
    ("dtype", "scale", "bits"),
    [("uint8", Scale.ROW, 7), ("int8", Scale.STATIC, 8), ("uint8", Scale.STATIC, 9)],
)
def test_a_format_that_no_pass_can_make_is_refused(dtype, scale, bits):
    with pytest.raises(relayq.Error, match="uint8"):
        Format("odd", dtype, scale, "int8", bits)
