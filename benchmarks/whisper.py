"""Print the time to transcribe a recording with whisper-tiny, beside ONNX Runtime's int8."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import relayq
from benchmarks import arguments, peers, table, zoo
from benchmarks.machine import this_machine
from benchmarks.measure import PAUSE_SECONDS, Result, ratio
from benchmarks.workloads import Array

NAME, EXPORTED = "openai/whisper-tiny", "Xenova/whisper-tiny"
_PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
_MOST_TOKENS = 200


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.whisper", description=__doc__)
    add, positive = parser.add_argument, arguments.at_least(1)
    speech = zoo.SHARED / "data/samples/speech_16k.npy"
    add("--speech", type=Path, default=speech, metavar="FILE.npy", help="int16 at 16 kHz")
    add("--threads", type=positive, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    add("--rounds", type=positive, default=9, metavar="N", help="default: 9")
    return parser.parse_args()


class OnnxRuntime:
    """The published int8 files: an encoder, and a decoder with a branch for its cache."""

    def __init__(self, threads: int) -> None:
        from huggingface_hub import hf_hub_download  # noqa: PLC0415

        files = (
            f"onnx/{part}_quantized.onnx" for part in ("encoder_model", "decoder_model_merged")
        )
        encoder, decoder = (Path(hf_hub_download(EXPORTED, file)) for file in files)
        model = onnx.load(encoder)
        del model.graph.output[1:]  # attention's weights, which would cost it time
        self._encoder = peers.onnxruntime_session(model.SerializeToString(), threads)
        self._decoder = peers.onnxruntime_session(decoder, threads)

    def generate(self, features: Array, prompt: list[int], end: int) -> list[int]:
        (heard,) = self._encoder.run(None, {"input_features": features})
        past = [x for x in self._decoder.get_inputs() if x.name.startswith("past")]
        feed = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in past}
        feed["encoder_hidden_states"] = heard
        wanted = ["logits", *(x.name.replace("past_key_values", "present") for x in past)]
        tokens: list[int] = []
        while end not in tokens and len(tokens) < _MOST_TOKENS:
            feed["input_ids"] = np.array([tokens[-1:] or prompt])
            feed["use_cache_branch"] = np.array([bool(tokens)])
            logits, *cache = self._decoder.run(wanted, feed)
            # Only the first call gives the encoder's keys and values.
            pairs = zip(past, cache, strict=True)
            feed |= {x.name: value for x, value in pairs if "decoder" in x.name or not tokens}
            tokens.append(int(logits[0, -1].argmax()))
        return tokens


def _generate(model: relayq.Model, features: Array, prompt: list[int]) -> list[int]:
    inputs = {"input_features": features}
    return list(relayq.generate(model, prompt, max_new_tokens=_MOST_TOKENS, encoder_inputs=inputs))


def _milliseconds(run: Callable[[], Any]) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    args = parse_arguments()
    from transformers import WhisperFeatureExtractor  # noqa: PLC0415

    sound = np.load(args.speech) / 32768
    features = np.float32(WhisperFeatureExtractor()(sound, sampling_rate=16000).input_features)
    qmod = relayq.quantize(*relayq.frontend.from_transformers(NAME))
    tokenizer = relayq.Tokenizer(qmod)
    *prompt, end = tokenizer.encode(f"{_PROMPT}<|endoftext|>", add_special_tokens=False)
    print(this_machine(["relayq", "numba", "onnxruntime"]), end="\n\n")
    print(table.header(["Threads", "Runtime"], ["Tokens", "ms", "Ratio"]))
    for threads in args.threads:
        model, peer = relayq.build(qmod, threads=threads), OnnxRuntime(threads)
        runs = {
            "relayq": functools.partial(_generate, model, features, prompt),
            "ONNX Runtime int8": functools.partial(peer.generate, features, prompt, end),
        }
        counts = [len(run()) for run in runs.values()]
        seen = [list(map(_milliseconds, runs.values())) for _ in range(args.rounds)]
        results = [Result({threads: list(times)}) for times in zip(*seen, strict=True)]
        for name, count, result in zip(runs, counts, results, strict=True):
            lead = "" if result is results[0] else str(ratio(result, results[0], threads))
            cells = [str(threads), name, str(count), table.milliseconds(result.latency_ms[threads])]
            print(table.line([*cells, lead]), flush=True)


if __name__ == "__main__":
    main()
