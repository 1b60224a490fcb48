import numpy as np
import pytest

from relayq import assert_structural_equal, ops, parse
from relayq.ir import const
from relayq.ops import indexing
from relayq.transform import LowerAssignments
from support.kernels import check, module_of, var

HEADER = "def @main(%x: float32[4, n], %a: float32[1, n], %b: float32[2, n])"


def test_a_chain_of_assignments_is_one_concatenation():
    before = f"""{HEADER} {{
        return scatter_nd(scatter_nd(%x, int64[1, 1](0), %a), int64[2, 1](-2, 3), %b)
    }}"""
    after = f"""{HEADER} {{
        %kept = strided_slice(%x, begin=[1, 0], shape=[1, <n>], steps=[1, 1])
        return concatenate(%a, %kept, %b, axis=0)
    }}"""
    assert_structural_equal(LowerAssignments()(parse(before)), parse(after))


@pytest.mark.parametrize(
    ("places", "attrs"),
    [("0, 2", ""), ("1, 0", ""), ("1, 1", ""), ("3, 4", ""), ("0, 1", ', combine="add"')],
)
def test_other_scatters_stay(places, attrs):
    mod = parse(f"{HEADER} {{ return scatter_nd(%x, int64[2, 1]({places}), %b{attrs}) }}")
    assert_structural_equal(LowerAssignments()(mod), mod)


def test_the_corners_alone_do_not_make_a_box():
    places = const([[0, 0], [1, 0], [0, 1], [1, 1]], "int64")
    mod = module_of(indexing.scatter_nd(var("x", (3, 3)), places, var("u", (4,))))
    assert_structural_equal(LowerAssignments()(mod), mod)


@pytest.mark.parametrize("seed", range(12))
def test_assignments_to_boxes_are_copies(seed):
    rng, shape = np.random.default_rng(seed), (2, 1, 5, 9)
    versions = [var("x", shape)]
    for number in range(6):
        sizes = np.array(shape[: rng.integers(1, 5)])
        begin = rng.integers(0, sizes)
        extent = rng.integers(1, sizes - begin + 1)
        places = np.moveaxis(np.indices(extent), 0, -1) + begin - sizes * rng.integers(2)
        updates = var(f"u{number}", (*extent.tolist(), *shape[len(sizes) :]))
        versions.append(indexing.scatter_nd(versions[-1], const(places), updates))
    kernels = check([versions[-1], versions[rng.integers(6)]], rng, "cpu", tolerance=0)
    assert set(kernels) == {"copy"}


@pytest.mark.parametrize(
    ("places", "shape", "is_slice"),
    [
        ([[[1], [2]]], (2, 2, 3), True),
        (-1, (2, 1, 3), True),
        (-1, (2, 2, 3), False),
        ([[[1], [2]]], (2, 2, 2), False),
        ([0, 0, 1], (2, 1, 3), False),
    ],
)
def test_elements_that_fill_a_span_are_copies(places, shape, is_slice):
    indices = ops.broadcast_to(const(places, "int64"), shape=shape)
    y = indexing.scatter(var("x", (2, 4, 3)), indices, var("u", shape), axis=1)
    assert (set(check(y, np.random.default_rng(0), "cpu", tolerance=0)) == {"copy"}) == is_slice
