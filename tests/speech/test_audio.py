import dataclasses
import fractions
import io
import os
import re

import av
import numpy as np
import pytest

from jaxbeam.speech import formats, pauses
from jaxbeam.speech.audio import AudioError, Recording
from jaxbeam.speech.transcripts import SILENCE, Segment, flowing
from tests.speech import story
from tests.speech.story import RATE, read

FORMATS = {
    "a.wav": ("pcm_s16le", 44100, "stereo"),
    "six.wav": ("pcm_s24le", 48000, "5.1"),
    "phone.wav": ("pcm_mulaw", 8000, "mono"),
    "a.aiff": ("pcm_s16be", 22050, "mono"),
    "a.flac": ("flac", 96000, "stereo"),
    "a.mp3": ("libmp3lame", 16000, "mono"),
    "a.m4a": ("aac", 44100, "stereo"),
    "a.ogg": ("libopus", 48000, "stereo"),
    "a.webm": ("libopus", 48000, "mono"),
}


def encoded(folder, name, said=None):
    said = story.samples(0, 0) if said is None else said
    codec, rate, layout = FORMATS[name]
    with av.open(str(folder / name), "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(said[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = RATE, 0, fractions.Fraction(1, RATE)
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return folder / name


def assert_is_the_sentence(samples):
    """Codecs may delay the sound a little, and change its level."""
    said = story.samples(0, 0)
    assert abs(len(samples) - len(said)) < 0.1 * RATE
    size = 2 ** len(said).bit_length()
    likeness = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(said, size).conj()).max()
    assert likeness > 0.9 * np.linalg.norm(samples) * np.linalg.norm(said)


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_is_read_whole_and_refused_once_it_is_cut(tmp_path, name):
    path = encoded(tmp_path, name)
    assert_is_the_sentence(read(path))
    content = path.read_bytes()
    np.testing.assert_array_equal(read(content), read(io.BytesIO(content)))
    path.write_bytes(content[: len(content) * 7 // 10])
    with pytest.raises(AudioError, match=re.escape(str(path)) + " is .*cut short"):
        read(path)


def test_what_writers_leave_in_whole_files_is_no_fault(tmp_path):
    wav, mp3 = (encoded(tmp_path, name).read_bytes() for name in ("a.wav", "a.mp3"))
    at = wav.index(b"data") + 4
    for size in (b"\0" * 4, b"\xff" * 4, b"\x00\xf0\xff\x7f"):  # from programs that write to pipes
        assert_is_the_sentence(read(wav[:4] + size + wav[8:at] + size + wav[at + 4 :]))
    assert_is_the_sentence(read(mp3 + b"LYRICSBEGIN" + b"la " * 200 + b"TAG" + bytes(125)))
    assert len(read(mp3 + mp3)) >= 2 * len(read(mp3))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"Dear reader,\n" * 99, "is not audio"),
        (b"ffconcat version 1.0\nfile a.wav\n", "is not audio"),  # Its neighbour is not opened.
    ],
)
def test_other_files_are_named(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(encoded(tmp_path, "a.wav").parent)
    (tmp_path / "talk").write_bytes(content)
    with pytest.raises(AudioError, match=f"^talk {cause}"):
        read("talk")
    with pytest.raises(AudioError, match="cannot be read: Is a directory"):
        read(tmp_path)
    with pytest.raises(AudioError, match=r"none\.wav is empty"):
        read(story.save(tmp_path / "none.wav", np.zeros(0)))


def test_a_pipe_is_read(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, story.save(tmp_path / "a.wav", story.samples(0, 0)[:RATE]).read_bytes())
    os.close(writer)
    with open(reader, "rb") as file:
        assert len(read(file)) == RATE

    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    index_last = Pipe(encoded(tmp_path, "a.m4a", story.samples(0, 5)).read_bytes())
    with pytest.raises(AudioError, match="cannot be read from a pipe"):
        read(index_last)


def test_samples_in_memory():
    said = story.samples(0, 0)
    np.testing.assert_array_equal(read(said), said)
    faster = np.repeat(said, 3)
    for given in [
        said.astype(np.float64),
        said.tolist(),
        (said * 2**15).astype(np.int16),
        np.stack([said, 0 * said]),
        (np.stack([faster, faster], 1), 48000),
        (48000, faster),
        {"array": faster, "sampling_rate": 48000, "path": None},
    ]:
        assert_is_the_sentence(read(given))
    for given, cause in [
        (said * 2**15, "within -1 and 1"),
        (np.full(9, np.nan), "within -1 and 1"),
        (np.zeros((80, 3000)), "at most 8 channels"),
        ((said, 16), "samples per second"),
        (said[:0], "is empty"),
        ({"raw": said}, 'the keys "array"'),
        (None, "must be a path"),
        (np.arange(9), "float or int16"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            Recording(given, "it", RATE)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("seed", range(3))
def test_windows_meet_in_pauses_and_hold_every_sample_once(seed, noise):
    rng = np.random.default_rng(seed)
    said = np.concatenate([story.samples(i, i) for i in rng.integers(0, 10, 40)])
    audio = said + rng.normal(0, noise, len(said)).astype(np.float32)
    blocks = np.array_split(audio, rng.integers(1, 900))
    windows = list(pauses.windows(blocks, RATE, 30))
    np.testing.assert_array_equal(np.concatenate([x.samples for x in windows]), audio)
    for window in windows[:-1]:
        assert 15 <= window.end - window.start <= 30
        seam = said[round((window.end - 0.05) * RATE) : round((window.end + 0.05) * RATE)]
        assert seam.std() < said.std() / 10
    assert [x.start for x in pauses.windows([audio], RATE, 30)] == [x.start for x in windows]


def test_silence_is_skipped_and_never_held():
    quiet, read_so_far = np.zeros(10 * RATE, np.float32), []

    def blocks():
        for block in [*[quiet] * 360, story.samples(), story.samples(), *[quiet] * 360]:
            read_so_far.append(len(block))
            yield block

    first = next(pauses.windows(blocks(), RATE, 30))
    assert first.start == pytest.approx(3599.8, abs=0.1)
    assert sum(read_so_far) / RATE < 3650
    hiss = np.random.default_rng(0).normal(0, 0.01, RATE * 5).astype(np.float32)
    sounds = [
        quiet,
        quiet[:5],
        hiss,
        0.01 * story.samples(0, 0),
        hiss[:RATE] * 9 + first.samples[:RATE],
    ]
    assert [pauses.Window(x, 0, RATE).is_silent() for x in sounds] == [True] * 3 + [False] * 2


def test_subtitles_keep_text_as_text():
    segment = Segment(59.9996, 3725.5, "a <b>\n\nc --> d & \x1b")
    assert formats.cue(segment, 7, "vtt") == (
        "00:01:00.000 --> 01:02:05.500\na &lt;b&gt; c --&gt; d &amp; \\x1b\n\n"
    )
    number, times, text = formats.cue(segment, 7, "srt").removesuffix("\n\n").split("\n")
    assert (number, times) == ("7", "00:01:00,000 --> 01:02:05,500")
    assert "<b>" not in text
    assert text.replace("\u200b", "") == "a <b> c --> d & \\x1b"


def test_windows_texts_join_as_they_were_spaced():
    assert list(flowing(["", " a ", " ", "b", "東京", " c "])) == ["a", "  b", "東京", " c"]


def test_each_format_of_two_windows():
    windows = [
        dataclasses.replace(SILENCE, text=f" {text}", segments=[Segment(start, start + 1, text)])
        for start, text in [(0, "Hi."), (30.5, "Bye.")]
    ]

    def written(form, timestamps=True):
        return "".join(formats.pieces(iter([SILENCE, *windows]), form, timestamps))

    assert written("text", timestamps=False) == "Hi. Bye.\n"
    assert written("text") == "0.00\t1.00\tHi.\n30.50\t31.50\tBye.\n\n"
    assert written("srt").endswith("Hi.\n\n2\n00:00:30,500 --> 00:00:31,500\nBye.\n\n")
    assert written("vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:01.000\nHi.\n\n")
