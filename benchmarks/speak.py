"""Makes synthetic speech for the benchmark: python -m benchmarks.speak english.txt FOLDER

It needs piper-tts. FOLDER gets a clip for each of the first lines, long.wav of all of them, and
text.txt.
"""

import pathlib
import sys
import wave

import huggingface_hub
import numpy as np
import piper

from jaxbeam.speech.audio import Recording

VOICE, RATE, LINES = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 16000, 32


def speak(lines):
    """Yields the samples of each line. They are the same in every run."""
    files = (
        huggingface_hub.hf_hub_download("rhasspy/piper-voices", VOICE + x) for x in ("", ".json")
    )
    voice, steady = (
        piper.PiperVoice.load(*files),
        piper.SynthesisConfig(noise_scale=0, noise_w_scale=0),
    )
    for line in lines:
        said = np.concatenate([x.audio_float_array for x in voice.synthesize(line, steady)])
        blocks = Recording((0.8 * said, voice.config.sample_rate), line, RATE).blocks()
        yield np.concatenate(list(blocks))


def with_pauses(clips):
    return np.concatenate([np.pad(clip, (0, RATE // 2)) for clip in clips])


def save(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())


if __name__ == "__main__":
    source, folder = map(pathlib.Path, sys.argv[1:])
    lines = source.read_text(encoding="utf-8-sig").splitlines()[:LINES]
    clips = list(speak(lines))
    folder.mkdir(parents=True, exist_ok=True)
    for index, clip in enumerate(clips):
        save(folder / f"{index:03}.wav", clip)
    save(folder / "long.wav", with_pauses(clips))
    (folder / "text.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
