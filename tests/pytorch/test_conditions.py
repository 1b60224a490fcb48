"""A built model refuses the sizes that its trace does not hold for."""

import itertools

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from relayq.ir import Condition, symbol
from support.torch_models import Forward, assert_matches, function, input_shapes, nn, torch

Dim = torch.export.Dim
sympy = pytest.importorskip("sympy")
relations = pytest.importorskip("relayq.frontend.pytorch.predicates").relations


def accepted(imported, module, feeds):
    """The keys of the feeds that run. Each of those must give PyTorch's result."""
    found = []
    for key, feed in feeds.items():
        try:
            assert_matches(imported, module, *feed)
        except relayq.Error:
            continue
        found.append(key)
    return found


def lengths(imported, module, sizes=range(1, 21)):
    return accepted(imported, module, {n: [torch.randn(2, n)] for n in sizes})


def from_each_source(module, example, shapes, folder):
    program = torch.export.export(module, example, dynamic_shapes=shapes)
    torch.export.save(program, folder / "model.pt2")
    live = from_pytorch(module, example, dynamic_shapes=shapes)
    return live, from_pytorch(program), from_pytorch(folder / "model.pt2")


@pytest.mark.parametrize(
    ("body", "dim", "expected"),
    [
        (lambda x: x * 2 if x.shape[1] > 16 else x + 1, Dim("n", min=4, max=16), range(4, 17)),
        (lambda x: x * 2 if x.shape[1] < 2 else x + 1, Dim("n", min=2, max=9), range(2, 10)),
        (lambda x: x + 1, 2 * Dim("n", min=3, max=6), [6, 8, 10, 12]),
        (lambda x: x + 1, 3 * Dim("n", max=4) + 2, [2, 5, 8, 11, 14]),
        (lambda x: x * 2 if x.shape[1] % 4 else x + 1, Dim.AUTO, [4, 8, 12, 16, 20]),
        (lambda x: x * 2 if x.shape[1] * 0.3 > 3.1 else x + 1, Dim.AUTO, range(1, 11)),
    ],
)
def test_bounds_and_branches_are_checked_whatever_the_source(body, dim, expected, tmp_path):
    module = function(body)
    for imported in from_each_source(module, (torch.randn(2, 8),), ({1: dim},), tmp_path):
        assert lengths(imported, module) == list(expected)


class Pair(nn.Module):
    def forward(self, x, *rest, options):
        return x.sum() + rest[0].sum() + (options["z"].sum() if options["z"].shape[0] != 3 else 0)


def test_sizes_derived_from_one_dim_must_agree(tmp_path):
    d, module = Dim("d", max=9), Forward(lambda _, x: x[0].sum() + x[1].sum())
    example, shapes = ([torch.ones(4), torch.ones(9)],), ([{0: d}, {0: 2 * d + 1}],)
    for imported in from_each_source(module, example, shapes, tmp_path):
        feeds = {sizes: list(map(torch.ones, sizes)) for sizes in [(3, 7), (3, 9), (3, 8), (9, 19)]}
        assert accepted(imported, lambda *x: module(x), feeds) == [(3, 7), (9, 19)]


def test_a_files_guard_finds_a_nested_input(tmp_path):
    x, y, z = torch.ones(2), torch.ones(4), torch.ones(5)
    shapes = {"x": None, "rest": (None,), "options": {"z": {0: Dim.AUTO}}}
    program = torch.export.export(Pair(), (x, y), {"options": {"z": z}}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    feeds = {n: [x, y, torch.ones(n)] for n in (2, 3, 4)}
    for imported in map(from_pytorch, (program, tmp_path / "model.pt2")):
        assert accepted(imported, lambda x, y, z: Pair()(x, y, options={"z": z}), feeds) == [2, 4]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x: x * 2 if x.shape[1] == 1 else x + 1, [2, 8, 9, 12, 5000]),
        (lambda x: x * torch.tensor(2.0 if x.shape[1] > 1 else 3.0), [2, 8, 9, 12, 5000]),
        (lambda x: x * 2 if x.shape[1] > 1 and x.ndim == 5 else x + 1, [1, 2, 8, 9, 12, 5000]),
        (lambda x: x * 2 if x.shape[1] > 4999 else x + 1, [1, 2, 8, 9, 12]),
        (lambda x: nn.functional.adaptive_avg_pool1d(x, 4), [8]),
    ],
)
def test_a_branch_on_a_named_size_is_checked(body, expected):
    imported = from_pytorch(function(body), torch.randn(2, 8), dynamic_shapes=({1: "n"},))
    assert lengths(imported, body, [1, 2, 8, 9, 12, 5000]) == expected


def test_operators_that_ask_for_strides_refuse_no_size():
    module = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    imported = from_pytorch(module, torch.randn(2, 5, 8), dynamic_shapes=({0: "b", 1: "n"},))
    assert_matches(imported, module, torch.randn(1, 1, 8))


def test_a_branch_at_a_very_large_batch_leaves_it_dynamic_and_is_checked():
    module = function(lambda x: x * 2 if x.shape[0] > 5000 else x + 1)
    feeds = {n: [torch.ones(n)] for n in (1, 5000, 5001)}
    assert accepted(from_pytorch(module, torch.ones(2)), module, feeds) == [1, 5000]


def test_a_bound_outlives_quantization_and_a_file_and_costs_no_step(tmp_path):
    x, module = torch.randn(4, 32), nn.Sequential(nn.Linear(32, 32), nn.ReLU())
    models = []
    for size in Dim("rows", max=6), "rows":
        qmod = relayq.quantize(*from_pytorch(module, x, dynamic_shapes=({0: size},)), [x])
        relayq.save(qmod, tmp_path / "model.rq")
        models.append(relayq.build(relayq.load(tmp_path / "model.rq"), threads=1))
    bounded, free = (
        [step.kernel for step in m.profile({"input": x}, repeats=1).steps] for m in models
    )
    assert bounded == free
    np.testing.assert_array_equal(*(model(x) for model in models))
    with pytest.raises(
        relayq.Error, match=r"axis 0 of the input 'input'.*at most 6, but rows is 7"
    ):
        models[0](torch.randn(7, 32))


@pytest.mark.parametrize(
    "squeeze", [torch.squeeze, lambda x: x.squeeze(0), lambda x: x.squeeze((0, 1))]
)
def test_squeeze_gives_pytorchs_shape_at_every_batch_that_runs(squeeze):
    module = function(lambda x: squeeze(x).softmax(0))
    feeds = {n: [torch.randn(n, 1, 4)] for n in (1, 2, 5)}
    assert accepted(from_pytorch(module, feeds[1]), module, feeds) == [1]
    imported = from_pytorch(module, feeds[2])
    assert accepted(imported, module, feeds) == [2, 5]
    with pytest.raises(relayq.Error, match=r"squeeze in the module's forward would drop .* axis 0"):
        assert_matches(imported, module, *feeds[1])


def test_squeeze_of_a_fixed_axis_leaves_the_batch_free():
    module = function(lambda x: x.squeeze(1).squeeze(-1))
    imported = from_pytorch(module, torch.randn(1, 1, 4))
    assert input_shapes(imported) == {"x": ("batch", 1, 4)}
    assert not imported[0].main.conditions


def test_squeeze_of_a_size_that_depends_on_data_refuses_one():
    module = function(lambda x: (x > 0).nonzero().squeeze() + 1)
    feeds = {n: [(torch.arange(4) < n).float()] for n in (1, 2, 4)}
    assert accepted(from_pytorch(module, feeds[2], dynamic_shapes={}), module, feeds) == [2, 4]


A, B = sympy.symbols("a b", integer=True, positive=True)


@pytest.mark.parametrize(
    "statement",
    [
        sympy.Eq(A % 3, 1) | (A > 2 * B),
        ~((A < 4) & sympy.Ne(A, B)),
        sympy.Eq(A % B, 0) | sympy.Eq(sympy.floor(A / 2), B),
        (sympy.ceiling(A / 3) <= sympy.Min(B, 2)) & (A**2 >= B / 2),
        sympy.Eq(A, sympy.Min(5, A)),
        sympy.Float(1.5) > A / B,
    ],
)
def test_conditions_hold_exactly_where_their_statement_does(statement):
    found = [Condition(*r, "") for r in relations(statement, {A: symbol("a"), B: symbol("b")})]
    for a, b in itertools.product(range(1, 9), repeat=2):
        holds = all(condition.at({"a": a, "b": b}).always_holds for condition in found)
        assert holds == bool(statement.subs({A: a, B: b}))


def test_a_branch_that_no_condition_can_state_is_refused():
    with pytest.raises(relayq.Error, match="cannot check"):
        relations(sympy.sqrt(A) > 3, {A: symbol("a")})
