"""A `.pt2` file is read as data, unless the user lets it run code."""

import collections
import io
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import pytest

import relayq
from relayq.cli import main
from relayq.frontend import from_pytorch
from support.torch_models import assert_matches, nn, torch

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")

X = torch.arange(8.0).reshape(2, 4)
PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"
# Each file below would make this folder.
MARKER = "marker"
CODE = f"__import__('os').mkdir('{MARKER}')"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, (MARKER,)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"first one": nn.Linear(4, 4), "tied": nn.Linear(4, 4)})
        self.parts["tied"].weight = self.parts["first one"].weight
        self.register_buffer("shift", torch.arange(16.0).reshape(4, 4).t()[1], persistent=False)

    def forward(self, x):
        y = self.parts["tied"](self.parts["first one"](x)) * torch.tensor([2.0]) + self.shift
        with torch.no_grad():
            y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        return collections.OrderedDict(
            y=y, pair=(torch.einsum("ij->i", y), y.clamp(min=-torch.inf))
        )


@pytest.fixture(scope="module")
def saved():
    net, file = Net().eval(), io.BytesIO()
    shapes = ({0: torch.export.Dim("n")},)
    torch.export.save(torch.export.export(net, (X,), dynamic_shapes=shapes), file)
    with zipfile.ZipFile(file) as archive:
        return net, {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text(CODE)
    yield
    sys.modules.pop("planted", None)


def written(members, folder="model/"):
    with zipfile.ZipFile("model.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(folder + name, data)
    return "model.pt2"


def dumped(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def edited(members, member, edit):
    edit(content := json.loads(members[member]))
    return members | {member: json.dumps(content)}


def replaced(old, new):
    def change(members):
        text = members[PROGRAM].decode()
        assert old in text
        return members | {PROGRAM: text.replace(old, json.dumps(new)[1:-1])}

    return change


def pickled(config, path_name, data):
    def change(members):
        entry = {"path_name": path_name, "is_param": False, "use_pickle": True, "tensor_meta": None}
        members = edited(members, config, lambda content: content["config"].update(extra=entry))
        return members | {f"{os.path.dirname(config)}/{path_name}": data}

    return change


def in_program(edit):
    return lambda members: edited(members, PROGRAM, edit)


def with_out_spec(kind, context):
    def edit(program):
        signature = program["graph_module"]["module_call_graph"][0]["signature"]
        protocol, spec = json.loads(signature["out_spec"])
        signature["out_spec"] = json.dumps([protocol, spec | {"type": kind, "context": context}])

    return in_program(edit)


def with_argument_name(program):
    signature = program["graph_module"]["module_call_graph"][0]["signature"]
    signature["forward_arg_names"] = [f"x={CODE}"]


def in_old_layout(members, weights):
    return {
        "version": "8.2",
        "serialized_exported_program.json": members[PROGRAM],
        "serialized_state_dict.pt": dumped(weights),
        "serialized_constants.pt": dumped(
            {"shift": Net().shift, "lifted_tensor_0": torch.tensor([2.0])}
        ),
        "serialized_example_inputs.pt": dumped(MakesAFolder()),
    }


FACTORY = {"default_factory_module": "planted", "default_factory_name": "x"}
MEMBER = {"__enum__": True, "fqn": "planted:Kind", "name": "y"}
NOT_NEEDED = {
    "nothing": lambda members: members,
    "sample inputs": lambda m: m | {"data/sample_inputs/model.pt": dumped(MakesAFolder())},
    "a library": lambda m: m | {"data/aotinductor/model/model.wrapper.so": b"\x7fELF"},
    "a factory": with_out_spec(
        "collections.defaultdict", FACTORY | {"dict_context": ["y", "pair"]}
    ),
    "an enum": with_out_spec("builtins.dict", json.dumps([MEMBER, "pair"])),
    "a class that is not imported": with_out_spec("planted.Output", json.dumps(["y", "pair"])),
}
REFUSED = {
    "a weight": pickled(WEIGHTS, "weight_9", dumped(MakesAFolder())),
    "a constant": pickled(CONSTANTS, "tensor_9", dumped(MakesAFolder())),
    "an object": pickled(CONSTANTS, "opaque_obj_0", pickle.dumps(MakesAFolder())),
    "old weights": lambda m: m | {"data/weights/model.pt": dumped(MakesAFolder())},
    "old constants": lambda m: m | {"data/constants/model.pt": dumped(MakesAFolder())},
    "a size": replaced("Symbol(", f"{CODE} or Symbol("),
    "a string in a size": replaced("Symbol(", f'Max("{CODE}", 1) + Symbol('),
    "a target": replaced("torch.ops.aten.mul.Tensor", "torch.os.mkdir"),
    "an operator on files": replaced("aten.mul.Tensor", "aten.from_file.default"),
    "a tensor's name": replaced("p_parts_tied_bias", f"p={CODE}"),
    "a weight's name": replaced("parts.tied.bias", f'a-", {CODE}) or getattr(self, "b'),
    "a graph's name": replaced("true_graph_0", f'a-", {CODE}) or getattr(self, "b'),
    "an argument's name": in_program(with_argument_name),
}


@pytest.mark.parametrize("change", NOT_NEEDED.values(), ids=NOT_NEEDED)
def test_what_an_import_does_not_need_is_not_read(saved, change):
    net, members = saved
    imported = from_pytorch(written(change(members)))
    assert not os.path.exists(MARKER)
    assert imported[0].main.output_names == ("y", "pair.0", "pair.1")
    assert "parts.first one.bias" in imported[1]
    assert_matches(imported, net, torch.randn(5, 4))


@pytest.mark.parametrize("change", REFUSED.values(), ids=REFUSED)
def test_what_could_run_code_is_refused(saved, change):
    with pytest.raises(relayq.Error, match=r"model\.pt2.*could run code.*allow_code=True"):
        from_pytorch(written(change(saved[1])))
    assert not os.path.exists(MARKER)


def test_a_guard_is_never_run(saved):
    change = in_program(lambda program: program.update(guards_code=[CODE]))
    with pytest.raises(relayq.Error, match="cannot check"):
        from_pytorch(written(change(saved[1])))
    assert not os.path.exists(MARKER)


def test_the_old_layout_opens_if_its_pickles_hold_only_tensors(saved):
    net, members = saved
    assert_matches(
        from_pytorch(written(in_old_layout(members, net.state_dict(keep_vars=True)), "")), net, X
    )
    with pytest.raises(relayq.Error, match="could run code"):
        from_pytorch(written(in_old_layout(members, {"weight": MakesAFolder()}), ""))
    assert not os.path.exists(MARKER)


def test_weights_that_are_cut_short_are_an_error(saved):
    with pytest.raises(relayq.Error, match=r"cannot load .*model\.pt2.*out of bounds"):
        from_pytorch(written(saved[1] | {"data/weights/weight_0": bytes(8)}))


def test_the_user_may_let_a_file_run_code(saved, capsys):
    path = written(REFUSED["an object"](saved[1]))
    assert main(["inspect", path]) != 0
    assert "--allow-code" in capsys.readouterr().err
    assert not os.path.exists(MARKER)
    main(["inspect", path, "--allow-code"])
    assert os.path.exists(MARKER)
    assert main(["inspect", written(saved[1]), "--allow-code"]) == 0
