"""A chat model: from the hub to an int8 file, and from that file to text.

    pip install -e ".[transformers]"
    python tutorials/chat.py [NAME_OR_FOLDER]

The model is SmolLM2-135M-Instruct, a 270 MB download from huggingface.co. Quantizing it takes a
few minutes. From a shell, steps 1 to 4 are `relayq quantize NAME -o chat.rq` and
`relayq generate chat.rq`.
"""

import sys
import tempfile
import time
from pathlib import Path

import relayq

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

# 1. Import it. The key-value cache becomes the module's state, and the tokenizer and the chat
# template come along.

mod, params = relayq.frontend.from_transformers(NAME)

# 2. Quantize it. With no data, the model writes its own calibration text. The estimate is for its
# distribution over tokens, on text that no fit saw.

qmod = relayq.quantize(mod, params)
print(f"KL divergence from float: {2 * 10 ** (-relayq.accuracy(qmod)['logits'] / 10):.4f}")

# 3. Save it. What follows needs only this file and the `text` extra, and no PyTorch.

with tempfile.TemporaryDirectory() as folder:
    relayq.save(qmod, path := Path(folder, "chat.rq"))
    print(f"size, MB: {path.stat().st_size / 1e6:.1f}")
    model = relayq.build(relayq.load(path))
tokenizer = relayq.Tokenizer(model)

# 4. Talk to it. `generate` yields each token as soon as it is known, and `stream` turns those into
# text. A conversation is a list of messages, to which each answer is added.

messages = []
for question in "Why is the sky blue?", "And at sunset?":
    print(f"\n> {question}")
    messages.append({"role": "user", "content": question})
    answer = ""
    tokens = relayq.generate(model, tokenizer.chat(messages), max_new_tokens=40)
    for piece in tokenizer.stream(tokens):
        print(piece, end="", flush=True)
        answer += piece
    print()
    messages.append({"role": "assistant", "content": answer})

# 5. Those were the likeliest tokens. A temperature samples among them, and a seed repeats a sample.

prompt = tokenizer.chat([{"role": "user", "content": "Name a fruit."}])
for seed in 1, 2:
    tokens = relayq.generate(model, prompt, max_new_tokens=16, temperature=0.8, seed=seed)
    print(f"\nseed {seed}: {tokenizer.decode(tokens)}")

# 6. Time it. `stop=()` goes on past the end of the answer.

stamps = [time.perf_counter() for _ in relayq.generate(model, prompt, max_new_tokens=65, stop=())]
print(f"\ntokens a second: {64 / (stamps[-1] - stamps[0]):.0f}")
