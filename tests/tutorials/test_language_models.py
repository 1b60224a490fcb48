"""The tutorials on a chat model and on Whisper run as they are."""

import re
import wave

import numpy as np
import pytest

from support import shared_path
from support.language import save_tiny_llama
from support.project import run_python

pytestmark = pytest.mark.slow


def test_the_chat_tutorial_takes_a_folder(tmp_path):
    save_tiny_llama(tmp_path)
    printed = run_python("tutorials/chat.py", tmp_path, PYTHONIOENCODING="ascii:replace")
    assert float(re.search(r"from float: (\S+)", printed)[1]) < 0.001
    assert "> And at sunset?" in printed
    assert int(printed.split()[-1]) > 0


def test_whisper_gives_the_float_models_words(tmp_path):
    pytest.importorskip("transformers")
    speech = np.load(shared_path("data/samples/speech_16k.npy"))
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(speech.astype("<i2").tobytes())
    printed = run_python("tutorials/transcribe.py", tmp_path / "speech.wav")
    in_float, in_int8 = (
        re.findall(r"[\w']+", line.lower())[1:] for line in printed.split("\n")[:4:2]
    )
    assert in_int8 == in_float
    assert len(in_float) > 15
