"""Summaries and speech, from text or samples to text. Each system runs in its own environment."""

import pathlib
import wave

import numpy as np

from benchmarks.peers import CORES, import_ctranslate2_alone
from benchmarks.workloads import CHECKPOINTS, SPEECH_BEAMS, in_calls, measure, serve


def _samples(path):
    with wave.open(path) as file:
        assert file.getparams()[:3] == (1, 2, 16000), f"{path} must be mono, 16-bit and 16 kHz"
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)


def with_jaxbeam(kind, inputs, dtype, repeats, bake=None, **_):
    import jaxbeam as jb

    settings = {}
    if kind == "whisper":
        inputs, settings = (
            list(map(_samples, inputs)),
            {"num_beams": SPEECH_BEAMS, "language": "en"},
        )
    pipe = jb.Pipeline.load(CHECKPOINTS[kind], dtype, bake_weights=bake, **settings)
    one_by_one = kind == "whisper"
    texts, seconds, first = measure(
        lambda: in_calls(lambda x: [best.text for best, *_ in pipe(x)], inputs, one_by_one),
        repeats,
        warm_up=lambda: pipe.prepare(inputs[:1] if one_by_one else inputs),
    )
    return {"texts": texts, "seconds": seconds, "compile": first - seconds}


def prepare(kind, folder):
    import ctranslate2
    from huggingface_hub import snapshot_download

    files = ["tokenizer.json"] + ["preprocessor_config.json"] * (kind == "whisper")
    checkpoint = snapshot_download(
        CHECKPOINTS[kind], allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    ctranslate2.converters.TransformersConverter(checkpoint, copy_files=files).convert(folder)
    return {}


def with_ctranslate2(kind, folder, inputs, dtype, repeats):
    ctranslate2, device = import_ctranslate2_alone()
    decoder = _transcriber if kind == "whisper" else _summariser
    # One batch on all cores, or a batch on each: the best counts.
    splits = [(1, CORES)] + [(CORES, 1)] * (kind == "bart" and len(inputs) >= CORES)
    runs = []
    for inter, intra in splits:
        decode, warm_up = decoder(ctranslate2, folder, inputs, device, dtype, inter, intra)
        texts, seconds, _ = measure(decode, repeats, warm_up)
        runs.append({"texts": texts, "seconds": seconds, "setting": f"{inter} x {intra}"})
        del decode, warm_up
    return min(runs, key=lambda run: run["seconds"])


def _summariser(ctranslate2, folder, articles, device, dtype, inter, intra):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(pathlib.Path(folder, "tokenizer.json")))
    engine = ctranslate2.Translator(
        folder, device, compute_type=dtype, inter_threads=inter, intra_threads=intra
    )

    def decode(limit=141):
        # The checkpoint's own settings. Its lengths count the start token, and these do not.
        results = engine.translate_batch(
            [tokenizer.encode(article).tokens for article in articles],
            target_prefix=[["<s>"]] * len(articles),
            max_batch_size=len(articles) // inter,
            beam_size=4,
            length_penalty=2,
            no_repeat_ngram_size=3,
            min_decoding_length=min(55, limit),
            max_decoding_length=limit,
        )
        return [
            tokenizer.decode(list(map(tokenizer.token_to_id, result.hypotheses[0])))
            for result in results
        ]

    return decode, lambda: decode(4)


def _transcriber(_, folder, paths, device, dtype, inter, intra):
    import faster_whisper

    recordings = list(map(_samples, paths))
    model = faster_whisper.WhisperModel(folder, device, compute_type=dtype, cpu_threads=intra)
    batched = faster_whisper.BatchedInferencePipeline(model)

    def transcribe(samples):
        segments, _ = (batched if len(samples) > 30 * 16000 else model).transcribe(
            samples, language="en", beam_size=SPEECH_BEAMS, without_timestamps=True
        )
        return "".join(segment.text for segment in segments).strip()

    return lambda: list(map(transcribe, recordings)), lambda: transcribe(
        recordings[0][: 31 * 16000]
    )


if __name__ == "__main__":
    serve({"prepare": prepare, "CTranslate2": with_ctranslate2, "jaxbeam": with_jaxbeam})
