"""A built model, as its user meets it."""

import numpy as np
import pytest

import relayq
from relayq.backend import compiled, targets
from relayq.ops import qnn
from relayq.runtime import loader
from support.kernels import draw, module_of, uncompiled, var
from support.service import small_network

PAIR = """def @main(%image: float32[batch, 3, 4, 5], %ids: int32[batch]) {
  return nn.relu(%image) as "positive", add(%ids, 1) as "next"
}"""
IMAGE, IDS = draw(np.random.default_rng(0), (2, 3, 4, 5)), np.int32([1, 2])


@pytest.fixture(params=["cpu", "reference"])
def pair(request):
    return relayq.build(relayq.parse(PAIR), target=request.param)


def test_every_way_of_calling_gives_the_same(pair):
    by_name = pair.run({"ids": IDS, "image": IMAGE})
    assert list(by_name) == ["positive", "next"]
    for positive, following in (pair(IMAGE, IDS), pair(IMAGE, ids=IDS), by_name.values()):
        np.testing.assert_array_equal(positive, np.maximum(IMAGE, 0))
        assert following.tolist() == [2, 3]


def test_inputs_and_outputs_are_described(pair):
    image, ids = pair.inputs
    assert (image.name, image.shape, image.dtype) == ("image", ("batch", 3, 4, 5), "float32")
    assert (ids.scale, ids.zero_point) == (None, None)
    assert [output.name for output in pair.outputs] == ["positive", "next"]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        np.ndarray.tolist,
    ],
)
def test_arrays_are_taken_as_they_come(pair, disguise):
    np.testing.assert_array_equal(pair(disguise(IMAGE), [1, 2])[0], np.maximum(IMAGE, 0))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"imgae": IMAGE, "ids": IDS}, "no input 'imgae'.*did you mean 'image'"),
        ({"image": IMAGE}, "no value was given for the input 'ids'"),
        (
            {"image": IMAGE[..., :4], "ids": IDS},
            r"'image' has shape \(2, 3, 4, 4\).*\(batch, 3, 4, 5\)",
        ),
        ({"image": IMAGE[0].transpose(1, 2, 0), "ids": IDS}, "looks like HWC"),
        ({"image": IMAGE, "ids": IDS[:1]}, "'ids'.*batch is 1, but input 'image' makes it 2"),
        ({"image": IMAGE.astype(np.uint8), "ids": IDS}, "'image' has the type uint8.*float32"),
        ({"image": IMAGE, "ids": [0.5, 1]}, "'ids' has the type float64"),
        ({"image": IMAGE, "ids": np.int64([2**40, 1])}, "'ids' has values that do not fit"),
        ({"image": "cat.jpg", "ids": IDS}, "'image' has the type"),
        ({"image": [[1], [1, 2]], "ids": IDS}, "'image'"),
        ({"image": {"image": IMAGE}, "ids": IDS}, r"was given a dict.*model\.run"),
        ({"image": np.broadcast_to(0.0, (2**40, 3, 4, 5)), "ids": IDS}, "'image' needs .* MiB"),
        (IMAGE, "a feed is a dict"),
    ],
)
def test_a_wrong_input_is_named(pair, feed, message):
    pair(IMAGE, IDS)
    with pytest.raises(relayq.Error, match=message):
        pair.run(feed)


def test_a_missing_batch_axis_is_added_only_where_that_is_certain(pair):
    np.testing.assert_array_equal(pair(IMAGE[0], IDS[:1])[0], np.maximum(IMAGE[:1], 0))
    time_first = relayq.parse("def @main(%x: float32[steps, n, 4]) { return %x }")
    with pytest.raises(relayq.Error, match=r"has shape \(7, 4\)"):
        relayq.build(time_first)(np.zeros((7, 4)))


def test_too_many_inputs_are_refused(pair):
    with pytest.raises(relayq.Error, match="3 inputs were given"):
        pair(IMAGE, IDS, IDS)
    with pytest.raises(relayq.Error, match="both by position and by name"):
        pair(IMAGE, image=IMAGE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cpu:avx512"}, "did you mean"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(relayq.Error, match=message):
        relayq.build(relayq.parse(PAIR), **options)


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(targets, "host_features", frozenset)
    with pytest.raises(relayq.Error, match=r"needs .*avx512vnni.*, which this processor lacks"):
        relayq.build(relayq.parse(PAIR), target="cpu:avx512vnni")


def test_a_feature_that_is_never_asked_for_is_not_said_to_be_lacking(monkeypatch):
    monkeypatch.setattr(targets.Isa, "required", frozenset({"unheard-of"}))
    with pytest.raises(relayq.Error, match="needs unheard-of, which relayq cannot detect"):
        targets.instruction_set("cpu:generic")


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_results_share_memory_with_nothing(target):
    text = 'def @main(%x: float32[2]) { return %x as "a", %x as "b", float32[1](5) as "c" }'
    model, x = relayq.build(relayq.parse(text), target=target), np.float32([1, 2])
    for result in model(x):
        result += 1
    assert [result.tolist() for result in model(x)] == [[1, 2], [1, 2], [5]]


def test_one_build_serves_every_size_with_no_new_code_and_no_new_plan(monkeypatch):
    mod = small_network(("n", 3, "h", "w"))
    model, reference = relayq.build(mod), relayq.build(mod, target="reference")
    monkeypatch.setattr(loader, "load", None)
    monkeypatch.setattr(compiled.Scheduler, "program", None)
    for shape in [(1, 3, 1, 1), (8, 3, 9, 20), (0, 3, 4, 4), (2, 3, 33, 2), (1, 3, 1, 1)]:
        x = draw(np.random.default_rng(0), shape)
        for got, want in zip(model(x), reference(x), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)


def test_a_size_that_would_exhaust_memory_is_an_error():
    text = """def @main(%x: float32[n]) {
      %outer = multiply(%x, reshape(%x, shape=[<n>, 1]))
      return %outer
    }"""
    with pytest.raises(relayq.Error, match=r"'outer' needs 15,258,789 MiB; the limit is"):
        relayq.build(relayq.parse(text))(np.zeros(2_000_000, np.float32))


def test_sizes_that_clash_inside_the_model_are_an_error():
    mod = relayq.parse("def @main(%a: float32[n], %b: float32[m]) { return add(%a, %b) }")
    model = relayq.build(mod)
    assert model([1, 2, 3], [1]).tolist() == [2, 3, 4]
    with pytest.raises(relayq.Error, match="sizes 3 and 2 do not broadcast"):
        model([1, 2, 3], [1, 2])


def test_a_model_fixed_at_one_takes_a_batch():
    model, x = (
        relayq.build(small_network((1, 3, 6, 6))),
        draw(np.random.default_rng(0), (10, 3, 6, 6)),
    )
    np.testing.assert_array_equal(model(x)[0], [model(sample[None])[0][0] for sample in x])


def test_the_profile_names_each_step_and_counts_its_work():
    timing = relayq.build(small_network((1, 3, 8, 8))).profile({"x": np.ones((1, 3, 8, 8))})
    work = {step.kernel: step.macs for step in timing.steps if step.macs}
    assert work == {"conv float32": 64 * 24 * 27, "depthwise float32": 16 * 24 * 9}
    assert "depthwise float32" in str(timing)


def test_an_operator_with_no_kernel_runs_between_kernels_and_warns(monkeypatch):
    monkeypatch.setattr("relayq.api.model._SLOW_SECONDS", 0)
    monkeypatch.setattr("relayq.api.model._SLOW_SHARE", 0)
    x = var("x", ("n", 3))
    model = relayq.build(module_of(uncompiled(x + 1, axes=(1,)).replace(name="p") * x))
    with pytest.warns(relayq.PerformanceWarning, match="test.slow p"):
        assert model([[0, 1, 2]]).tolist() == [[0, 6, 12]]
    kernels = [step.kernel for step in model.profile({"x": [[0, 1, 2]]}).steps]
    assert kernels == ["elementwise float32", "interpreter", "elementwise float32"]


def test_independent_operators_with_no_kernel_share_one_step_with_a_short_name():
    x = var("x", (1, 3))
    parts = [uncompiled(x + n, axes=(1,)).replace(name=f"p{n}") * 2 for n in range(1, 6)]
    model = relayq.build(module_of(parts))
    assert [y.item() for y in model([[0, 1, 2]])] == [12, 48, 120, 240, 420]
    steps = model.profile({"x": [[0, 1, 2]]}, 1).steps
    names = [step.name for step in steps if step.kernel == "interpreter"]
    assert names == ["test.slow p1, test.slow p2, test.slow p3 and 2 more"]


def test_relay_spelling():
    run = relayq.create_executor("vm", relayq.parse(PAIR), None, "llvm").evaluate()
    assert run(IMAGE, IDS)[1].tolist() == [2, 3]
    with pytest.raises(relayq.Error, match="executor kind"):
        relayq.create_executor("jit")


def test_the_results_of_one_operator_reach_different_stages():
    _, scales, zero_points = qnn.quantize_rows(var("x", (2, 1)))
    model = relayq.build(module_of([uncompiled(scales, axes=(0,)), zero_points]))
    product, zero_points = model([[510], [-765]])
    assert (product.item(), zero_points.tolist()) == (pytest.approx(6), [[0], [255]])
