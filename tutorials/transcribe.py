"""Whisper: from a WAV file to text.

    pip install -e ".[transformers]"
    python tutorials/transcribe.py SPEECH.wav

The model is whisper-tiny, a 150 MB download from huggingface.co. It hears up to 30 seconds of
English here. The file must be 16-bit mono at 16 kHz: `ffmpeg -i IN -ar 16000 -ac 1 SPEECH.wav`.
"""

import sys
import time
import wave

import numpy as np
from transformers import WhisperFeatureExtractor

import relayq

NAME, RATE = "openai/whisper-tiny", 16000

# 1. Read the sound, and make the spectrogram that the encoder takes.

if len(sys.argv) != 2:
    sys.exit(__doc__)
with wave.open(sys.argv[1]) as file:
    if file.getparams()[:3] != (1, 2, RATE) or file.getnframes() > 30 * RATE:
        sys.exit("the file must be 16-bit mono at 16 kHz, and at most 30 seconds long")
    sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
extractor = WhisperFeatureExtractor.from_pretrained(NAME)
features = extractor(sound, sampling_rate=RATE, return_tensors="np")["input_features"]

# 2. Import the model. It is one module, which takes the spectrogram and the tokens so far.

mod, params = relayq.frontend.from_transformers(NAME)
tokenizer = relayq.Tokenizer(mod)

# 3. Quantize it. With no data, every layer finds its scales as it runs, which suits any recording.

models = {"float": relayq.build(mod, params), "int8": relayq.build(relayq.quantize(mod, params))}

# 4. Transcribe. Whisper's prompt is special tokens that name the language and the task. `generate`
# runs the encoder once, and then the decoder for each token.

prompt = tokenizer.encode("<|en|><|transcribe|><|notimestamps|>", add_special_tokens=False)


def transcribe(model):
    inputs = {"input_features": features}
    tokens = relayq.generate(model, prompt, max_new_tokens=200, encoder_inputs=inputs)
    return tokenizer.decode(tokens).strip()


for name, model in models.items():
    print(f"{name}: {transcribe(model)}")
    start = time.perf_counter()  # the first call compiled the model
    transcribe(model)
    print(f"  {time.perf_counter() - start:.2f} s for {len(sound) / RATE:.1f} s of speech")
