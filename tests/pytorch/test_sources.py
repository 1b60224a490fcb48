"""Live modules, exported programs and files; and what is refused."""

import copy
import logging
import re
import warnings

import numpy as np
import pytest

import relayq
from relayq.frontend import from_pytorch
from support.project import run_python
from support.torch_models import (
    Forward,
    assert_matches,
    function,
    input_shapes,
    nn,
    torch,
    trained_looking,
)

X = torch.arange(8.0).reshape(2, 4)


def regularized():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2)
    return trained_looking(nn.Sequential(*layers)).train()


def test_a_module_in_training_is_imported_as_in_evaluation_and_left_alone():
    module = regularized()
    module[3].eval()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    imported = from_pytorch(module, X)
    assert [part.training for part in module.modules()] == [True, True, True, True, False]
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state())
    assert_matches(imported, module.eval(), X)


def test_later_training_does_not_reach_the_imported_weights():
    module = nn.Linear(4, 2).eval()
    _, params = from_pytorch(module, X)
    before = module.weight.detach().numpy().copy()
    nn.init.zeros_(module.weight)
    np.testing.assert_array_equal(params["weight"], before)


def test_a_module_with_computed_weights_can_be_in_training():
    with warnings.catch_warnings(action="ignore"):
        module = nn.utils.weight_norm(nn.Linear(4, 2))
    assert_matches(from_pytorch(module, X), module, X)


def test_bfloat16_is_imported_as_float32():
    module = nn.Linear(4, 2).bfloat16().eval()
    imported = from_pytorch(module, X.bfloat16())
    assert module.weight.dtype == torch.bfloat16
    assert_matches(imported, module.float(), X)


def test_a_program_and_its_file_keep_names_and_dynamic_sizes(tmp_path):
    module = Forward(lambda m, x: {"y": m.body(x), "loss": None}, body=regularized()).eval()
    program = torch.export.export(module, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    text = str(program)
    torch.export.save(program, tmp_path / "model.pt2")
    for source in program, tmp_path / "model.pt2":
        imported = from_pytorch(source)
        assert input_shapes(imported) == {"x": ("batch", 4)}
        assert imported[0].main.output_names == ("y",)
        assert [layer.name for layer in relayq.layers(imported[0])] == ["body.0", "body.3"]
        assert_matches(imported, module, torch.randn(5, 4))
    assert str(program) == text
    with pytest.raises(relayq.Error, match="leave out example_inputs"):
        from_pytorch(program, (X,))


def test_a_program_with_an_lstm_keeps_it_whole():
    module, x = nn.LSTM(4, 3).eval(), torch.randn(5, 2, 4)
    with warnings.catch_warnings(action="ignore"):
        imported = from_pytorch(torch.export.export(module, (x,)))
    assert len(relayq.layers(imported[0])) == 1
    assert_matches(imported, module, x)


def test_pytorch_is_left_as_it_was():
    """Tracing replaces the unrolling of an LSTM, which others must get back."""
    module, x = nn.LSTM(4, 3).eval(), torch.randn(2, 1, 4)
    from_pytorch(module, x)
    assert logging.root.manager.disable == logging.NOTSET
    with warnings.catch_warnings(action="ignore"):
        unrolled = torch.export.export(module, (x,)).run_decompositions().module()
    torch.testing.assert_close(unrolled(x)[0], module(x)[0])


@pytest.mark.slow
def test_nothing_is_printed_on_success_or_failure():
    script = """
import os, torch, relayq
os.dup2(1, 2)
class Branch(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x
relayq.frontend.from_pytorch(torch.nn.LSTM(4, 3), torch.ones(2, 1, 4))
try:
    relayq.frontend.from_pytorch(Branch(), torch.ones(2))
except relayq.Error:
    print("refused")
"""
    assert run_python("-c", script) == "refused\n"


def test_a_file_that_is_no_program_is_named(tmp_path):
    path = tmp_path / "model.pt2"
    with pytest.raises(relayq.Error, match=r"cannot read .*model\.pt2.*No such file"):
        from_pytorch(path)
    torch.save(nn.Linear(4, 2).state_dict(), path)
    with pytest.raises(relayq.Error, match=r"model\.pt2' is a checkpoint.*load it"):
        from_pytorch(path)
    torch.export.save(torch.export.export(nn.Linear(4, 2), (X,)), path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(relayq.Error, match=r"model\.pt2.* is truncated"):
        from_pytorch(str(path))


@pytest.mark.parametrize(
    ("part", "message"),
    [(slice(3), "drops values at random"), (slice(2), "changes the buffer '1.")],
)
def test_a_program_that_was_exported_in_training_is_refused(part, message):
    with pytest.raises(relayq.Error, match=message):
        from_pytorch(torch.export.export(regularized()[part], (X,)))


def packed(module, x):
    return module.lstm(nn.utils.rnn.pack_padded_sequence(x[:, None], torch.tensor([2])))[1]


def special(x):
    return torch.linalg.qr(x)[0].sum() + x.digamma()


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        ({"weight": X}, X, "not dict; load a state dict"),
        (nn.Linear(4, 2), None, "traced on example inputs"),
        (nn.Linear(4, 2), (X, X), r"does not fit Linear\(input\): too many"),
        (nn.Linear(4, 2), (3,), "holds no tensor"),
        (nn.Linear(3, 2), X, r"cannot trace Linear: .*\[2, 4\].*\[3, 2\]"),
        (nn.Linear(4, 2, device="meta"), X, "'weight' has no values"),
        (nn.LSTM(4, 3, proj_size=2), X, "proj_size is not supported"),
        (Forward(packed, lstm=nn.LSTM(4, 3)), X, "packed sequences are not supported"),
        (function(lambda x: None), X, "returns no tensor"),
        (function(nn.functional.dropout), X, "training=self.training"),
        (function(lambda x: x if x.sum() > 0 else -x), X, r"torch.cond.*\n.*test_sources.py:\d+"),
        (
            nn.Sequential(function(special)),
            X,
            r"qr\S* \(1x\) in '0'; \S*digamma\S* \(1x\)",
        ),
    ],
)
def test_what_cannot_be_imported_is_explained(module, example, message):
    with pytest.raises(relayq.Error, match=message):
        from_pytorch(module, example)


@pytest.mark.parametrize(
    ("dynamic_shapes", "message"),
    [
        ({"inputs": {0: "n"}}, "did you mean 'input'"),
        ({"input": {2: "n"}}, "no axis 2"),
        ({"input": "n"}, "expected a dict from axes to names"),
        ({"input": {0: 1.5}}, "a size is a name"),
        ({"input": ("n", "n")}, "both 'n', but differ in size"),
        (True, "an entry for each of the arguments ['input']"),
        ({"input": {1: "n"}}, "fixes a size that dynamic_shapes makes dynamic"),
    ],
)
def test_wrong_dynamic_shapes_are_explained(dynamic_shapes, message):
    with pytest.raises(relayq.Error, match=re.escape(message)):
        from_pytorch(nn.Linear(4, 2), X, dynamic_shapes=dynamic_shapes)
