"""A recording whose words are known: ten sentences, read by Piper's synthetic LJSpeech voice."""

import functools
import pathlib
import wave

import numpy as np

from jaxbeam.speech.audio import Recording

RATE = 16000
PATH = pathlib.Path(__file__).parents[2] / "docs/story.ogg"
SENTENCES = pathlib.Path(__file__).with_suffix(".txt").read_text().splitlines()
ENDS = [4.97, 10.21, 14.15, 18.38, 22.25, 26.3, 30.5, 34.93, 39.02, 42.7]
"""Where each next sentence starts. Half a second of silence comes before."""


def read(audio):
    return np.concatenate(list(Recording(audio, "audio", RATE).blocks()))


@functools.cache
def samples(first=0, last=9):
    """Returns these sentences."""
    return read(PATH)[round([0, *ENDS][first] * RATE) : round(ENDS[last] * RATE)]


def save(path, audio):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((audio * 2**15).astype("<i2").tobytes())
    return path
