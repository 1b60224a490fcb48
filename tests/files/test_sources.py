"""Folders, globs, list files and labels."""

import unicodedata

import pytest

import relayq
from relayq import data

NAMES = ["a 1.png", "b.JPG", "nested/caf\u00e9, 2.jpg"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "ph\u00f6tos [new]"
    strays = [".DS_Store", "._b.JPG", "Thumbs.db", "notes.txt", "__MACOSX/b.jpg", ".cache/c.png"]
    for name in NAMES + strays:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def test_a_folder_is_read_whole_and_in_order(folder):
    (folder / "nested" / "loop").symlink_to(folder)
    assert data.find_files(folder) == [folder / name for name in NAMES]


def test_a_glob_ignores_the_case_of_the_suffix(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert [path.as_posix() for path in data.find_files("**/[bc]*.jpg")][-2:] == NAMES[1:]
    assert list(map(str, data.find_files("*.png"))) == NAMES[:1]


@pytest.mark.parametrize(
    ("line", "ending", "start", "encoding"),
    [
        ("{}", "\n", "", "utf-8"),
        ("{}", "\r\n", "", "utf-8-sig"),
        ("{}", "\r", "", "utf-16"),
        ("  {}\t", "\n\n", "\n# pictures such as a.png\n", "utf-8"),
        ('"{}"', "\n", "", "utf-8"),
        ("'{}' 7", "\n", "", "utf-8"),
        ("{} 7", "\n", "", "utf-8"),
        ('"{}",7', "\n,\n", "path,label\n", "utf-8"),
        ("3;{};cat", "\n", "Pictures\nid;path;label\n", "utf-8"),
        ("{}\t7", "\n", "", "utf-8"),
        ("{} # like a.png", "\n", "", "utf-8"),
        ('1,"{}"', "\n# 2,b.JPG\n", "id,path\n", "utf-8"),
    ],
)
def test_a_list_as_people_write_it(folder, line, ending, start, encoding):
    text = start + ending.join(line.format(name) for name in reversed(NAMES))
    (folder / "list.txt").write_bytes(text.encode(encoding))
    assert data.find_files(folder / "list.txt") == [folder / name for name in reversed(NAMES)]


def test_a_list_from_another_system_and_another_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    foreign = unicodedata.normalize("NFD", NAMES[2]).replace("/", "\\")
    (tmp_path / "list").write_text(f"{foreign}\n{folder / NAMES[0]}", encoding="utf-8")
    found = [path.resolve() for path in data.find_files(tmp_path / "list")]
    assert found == [folder / NAMES[2], folder / NAMES[0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"gone.png\nb.JPG", "line 1 of .*gone.png"),
        (b"b.JPG\n\nb", "line 3 of"),
        (b"image,mask\nb.JPG,a 1.png", "line 2 of .* several paths"),
        (b"image,mask\n,b.JPG\ngone.png,b.JPG", "line 3 of .* several paths"),
        (b"b.JPG b.JPG", "several paths"),
        (b"b.JPG,\n,b.JPG", "line 2 of .* names no file"),
        (b"1,2,3\n4,5,6", "not a picture, a .npy or .npz file, or a list"),
        (b"\x08\x00\xff", "UTF-8"),
    ],
)
def test_a_bad_list(folder, text, message):
    (folder / "list.txt").write_bytes(text)
    with pytest.raises(relayq.Error, match=message):
        data.find_files(folder / "list.txt")


def test_a_list_does_not_take_a_missing_picture_from_another_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.png").touch()
    (folder / "list.txt").write_text("b.JPG\nc.png")
    with pytest.raises(relayq.Error, match="line 2 of"):
        data.find_files(folder / "list.txt")


def test_sources_with_nothing_or_too_much(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (folder / "labels.npy").touch()
    for source, message in {
        tmp_path / "empty": "has no pictures",
        tmp_path / "*.png": "has no pictures",
        tmp_path / "absent": "no file or folder",
        folder: "both pictures and arrays",
        7: "not int",
    }.items():
        with pytest.raises(relayq.Error, match=message):
            data.find_files(source)


LABELS = ["tench, Tinca tinca", 'a "b"', "# caf\u00e9", "007", "None"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(LABELS)),
        ("a.txt", "\ufeff\r\n" + " \r\n\r\n".join(LABELS) + "\r\n\x1a"),
        ("a.csv", '"tench, Tinca tinca"\n"a ""b"""\n\'# caf\u00e9\'\n"007"\nNone\n'),
        ("a.JSON", '\ufeff["tench, Tinca tinca", "a \\"b\\"", "# caf\u00e9", "007", "None"]'),
        (
            "config.json",
            '{"id2label": {"4": "None", "0": "tench, Tinca tinca", "1": "a \\"b\\"",'
            ' "2": "# caf\u00e9", "3": ["n01", "007"]}}',
        ),
    ],
)
def test_labels(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert data.read_labels(tmp_path / name) == LABELS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("a.txt", "\n", "empty"), ("a.json", "[", "not valid"), ("a.json", '{"1": "a"}', "the keys")],
)
def test_bad_labels(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(relayq.Error, match=f"{name}.*{message}"):
        data.read_labels(tmp_path / name)
