"""Quantize your own ONNX model: here, sentence embeddings for search.

    pip install -e . huggingface_hub tokenizers
    python tutorials/quantize_onnx.py

The model is all-MiniLM-L6-v2, a 90 MB download from huggingface.co. It has three integer inputs,
any sequence length and no labels to score, but the steps are those of any model: look at its
inputs, feed it typical data, and measure what you will use it for.
"""

import timeit

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import relayq

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

# 1. Import the model, and ask what it takes. A size that has a name may differ from call to call.

mod, params = relayq.frontend.from_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
float_model = relayq.build(mod, params, threads=1)
for tensor in (*float_model.inputs, *float_model.outputs):
    print(f"{tensor.name:20}{tensor.dtype:9}{tensor.shape}")

# 2. Write the function that turns your data into those inputs. Calibration and inference must
# share it: scales that were chosen for other values do not fit.

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()


def feed(sentences):
    encoded = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([one.ids for one in encoded]),
        "attention_mask": np.array([one.attention_mask for one in encoded]),
        "token_type_ids": np.array([one.type_ids for one in encoded]),
    }


# 3. Quantize. A dataset is any iterable of feeds, and their shapes may differ. It needs no
# labels, only variety: long and short, questions and statements, numbers and names.

CALIBRATION = [
    "Yes.",
    "Where can I park?",
    "The invoice for March, number 20417, was paid twice and should be refunded.",
    "Thunderstorms are likely in the north by evening, with gusts of up to 90 km/h.",
    "Maria Okafor scored in the last minute to send her team to the final.",
    "How do I convert a string to an integer in Python?",
    "Simmer the lentils with garlic and cumin until they are soft.",
    "I didn't enjoy the film at all; it was slow, loud and far too long!",
    "Mitochondria supply most of the chemical energy that a cell needs.",
    "cheap flights lisbon october",
    "The central bank left interest rates unchanged, although prices rose faster than expected.",
    "Please remove your shoes before entering the temple.",
    "After the empire fell, its roads and bridges were used for another thousand years.",
    "Is it safe to take ibuprofen on an empty stomach?",
    "She tuned the cello, took a breath, and began to play.",
    "Error 503: the service is unavailable, so try again later.",
]
batches = (feed(CALIBRATION[start : start + 4]) for start in range(0, len(CALIBRATION), 4))
qmod = relayq.quantize(mod, params, batches)
int8_model = relayq.build(qmod, threads=1)

# Not all of a transformer belongs in int8. `print(relayq.layers(qmod))` gives each layer's reason.

layers = relayq.layers(qmod)
integer = [layer for layer in layers if layer.is_integer]
share = sum(layer.macs for layer in integer) / sum(layer.macs for layer in layers)
print(f"\n{len(integer)} of {len(layers)} layers are integer, with {share:.0%} of the work")

# 4. Measure the task, on data that calibration did not see. Each question should find its own
# answer among all of them, though the two have hardly a word in common.

HELP_DESK = {
    "I forgot my password": "Use the reset link on the sign-in page to choose new credentials.",
    "When will my parcel arrive?": "Delivery takes three to five working days.",
    "Can I get my money back?": "Refunds are given within thirty days of purchase.",
    "The screen stays black": "If the display shows nothing, hold the power button.",
    "Do you have anything without meat?": "Our menu has vegetarian and vegan dishes.",
    "May I bring my dog?": "Pets are welcome if they are kept on a lead.",
    "What time do you close?": "We are open from nine in the morning until six.",
    "My phone dies by noon": "Lower the brightness to make the battery last longer.",
    "I want to stop my membership": "Subscriptions can be cancelled in the account settings.",
    "These shoes are too tight": "Footwear can be exchanged for a larger size.",
    "The internet keeps dropping": "Restart the router if the wireless connection is unstable.",
    "Is there a ramp for wheelchairs?": "Every entrance has step-free access for disabled guests.",
    "Are you hiring?": "Job vacancies are listed on our careers page.",
    "Do you take Visa?": "All major credit cards are accepted.",
    "I lost my suitcase": "Report missing luggage at the baggage desk.",
    "Is it cheaper for kids?": "Children under twelve pay half price.",
}


def embed(model, sentences):
    """One unit vector for each sentence: the mean of its tokens, without the padding."""
    inputs = feed(sentences)
    vectors = (model(**inputs) * inputs["attention_mask"][..., None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def answers_found(model):
    scores = embed(model, HELP_DESK) @ embed(model, HELP_DESK.values()).T
    return 100 * np.mean(scores.argmax(axis=1) == np.arange(len(HELP_DESK)))


# So few questions show only gross damage. The float model is a finer yardstick, and needs no
# labels: how far has the worst embedding turned?


def worst_cosine(model):
    sentences = [*HELP_DESK, *HELP_DESK.values()]
    return (embed(model, sentences) * embed(float_model, sentences)).sum(axis=1).min()


def milliseconds(model):
    inputs = feed([" ".join(CALIBRATION[:8])])
    return 1e3 * np.median(timeit.repeat(lambda: model(**inputs), number=1, repeat=15))


print(f"\n{'':26}{'float':>9}{'int8':>9}")
for name, measure in {
    "accuracy (top answer), %": answers_found,
    "worst cosine to float": worst_cosine,
    "latency, ms": milliseconds,
}.items():
    print(f"{name:26}{measure(float_model):#9.4g}{measure(int8_model):#9.4g}")

# For your own model, change the path in step 1, `feed` in step 2 and the measure in step 4.
