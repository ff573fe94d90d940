import dataclasses
import json
import re
import subprocess
import sys

import jax.numpy as jnp
import msgspec
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.speech import AudioError, attempts
from jaxbeam.speech.audio import Recording
from jaxbeam.speech.listener import log_mel
from jaxbeam.speech.transcription import Transcription
from jaxbeam.text import library
from tests.speech import record, story
from tests.speech.story import RATE

pytestmark = pytest.mark.download
NAME = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def pipe():
    return jb.Pipeline.load(NAME, batch_size=2)


def words(text):
    return re.findall(r"[a-z]+", text.lower().replace("katherine", "catherine"))


def assert_says(text, sentences):
    """whisper-tiny mishears a few words, but each sentence must be there once, in order."""
    heard, said = words(text), words(" ".join(sentences))
    assert abs(len(heard) - len(said)) <= 1
    distances = list(range(len(said) + 1))
    for i, word in enumerate(heard, 1):
        before, distances = distances, [i]
        for j, other in enumerate(said):
            distances.append(min(before[j] + (word != other), before[j + 1] + 1, distances[j] + 1))
    assert distances[-1] <= 0.06 * len(said) + 1


def test_features_are_transformers():
    extractor = library.transformers().WhisperFeatureExtractor()
    audio = story.samples()[: 30 * RATE]
    ours = log_mel(audio[None], extractor.mel_filters.astype(np.float32), extractor.hop_length)
    np.testing.assert_allclose(ours, extractor(audio, sampling_rate=RATE).input_features, atol=1e-4)


@pytest.mark.parametrize("case", record.CASES)
def test_tokens_are_transformers(pipe, case):
    best = pipe(story.samples(0, 2), **record.CASES[case])[0][0]
    assert best.tokens[:-1] == json.loads(record.FILE.read_text())[case]
    assert best.language == record.CASES[case].get("language", "en")


def test_a_long_recording_keeps_every_sentence_once_at_its_time(pipe):
    gap = np.zeros(70 * RATE, np.float32)
    audio = np.concatenate([story.samples(), gap, story.samples(3, 9), story.samples(0, 2)])
    order = [*range(10), *range(3, 10), *range(3)]
    hypotheses, alone = pipe([audio, story.samples(5, 5)])
    assert_says(hypotheses[0].text, [story.SENTENCES[i] for i in order])
    assert_says(alone[0].text, story.SENTENCES[5:6])
    assert hypotheses[0].segments is None
    assert len({x.text for x in hypotheses}) == len(hypotheses) > 1
    assert "".join(pipe.stream(audio)) == hypotheses[0].text

    best = pipe(audio, timestamps=True)[0][0]
    assert_says(best.text, [story.SENTENCES[i] for i in order])
    assert " ".join(x.text for x in best.segments) == best.text
    times = [time for x in best.segments for time in x[:2]]
    assert times == sorted(times)
    after_gap = next(x for x in best.segments if x.end > 60)
    assert after_gap.start == pytest.approx(112.7, abs=0.5)
    assert times[-1] == pytest.approx(len(audio) / RATE, abs=1)


def test_a_window_with_more_words_than_tokens_is_split(pipe, monkeypatch):
    parts = pipe.whisper.parts
    narrow = msgspec.structs.replace(parts.generation, max_length=64)
    monkeypatch.setattr(pipe.whisper, "parts", dataclasses.replace(parts, generation=narrow))
    best = pipe(story.samples(0, 5), output_length=444)[0][0]
    assert (best.status, len(best.tokens) > 64) == (jb.Status.EOS, True)
    assert_says(best.text, story.SENTENCES[:6])


@pytest.mark.parametrize(("needed", "languages"), [(0.5, 2), (1.1, 1)])
def test_only_a_clear_language_replaces_the_one_before(pipe, monkeypatch, needed, languages):
    tokens = iter(["cy", "en"])  # one for each window
    monkeypatch.setattr(pipe.whisper, "language_of", lambda token: next(tokens))
    monkeypatch.setattr(attempts, "CLEAR_LANGUAGE", needed)
    recording = Recording(story.PATH, "story", RATE)
    *passages, _ = Transcription(pipe.whisper, [(recording, pipe.settings())])
    assert len({x.hypotheses[0].language for x in passages}) == languages


def test_a_quiet_voice_after_a_loud_one_is_kept(pipe):
    audio = np.concatenate([story.samples(0, 1), 0.02 * story.samples(3, 3), np.zeros(9 * RATE)])
    text = pipe(audio, timestamps=True)[0][0].text
    assert_says(text, [*story.SENTENCES[:2], story.SENTENCES[3]])


def test_silence_and_noise_give_no_text(pipe):
    noise, seconds = np.random.default_rng(0).normal(size=5 * RATE), np.arange(5 * RATE) / RATE
    sounds = [0 * noise, noise[:9], 0.01 * noise, 0.02 * noise * (1.2 + np.sin(2 * seconds))]
    assert [[x.text for x in own] for own in pipe(sounds, language="en")] == [[""]] * 4
    assert pipe(sounds[0], choices=["yes", "no"]) == [[]]


def test_a_window_that_loops_is_sampled_anew(pipe):
    def stammer(scores, context):
        """Makes a search of four beams, but not one of five samples, say one word for ever."""
        return (
            jnp.where(jnp.arange(scores.shape[-1]) == 264, 0, scores - 9)
            if scores.shape[1] == 4
            else scores
        )

    settings = {"processors": [jb.processors.regroupable(stammer)], "max_new_tokens": 40}
    clip = story.samples(3, 3)
    assert pipe(clip, fallback=False, **settings)[0][0].text.startswith("the the the")
    best = pipe(clip, **settings)[0][0]
    assert_says(best.text, story.SENTENCES[3:4])
    total = pipe.score(clip, [best.text])[0][0].score
    assert best.score == pytest.approx(total / len(best.tokens), abs=0.05)  # whatever the heat
    assert pipe(clip, **settings)[0][0] == best


def test_what_is_said_again_and_again_is_kept(pipe):
    text = pipe(np.tile(story.samples(2, 2), 5), language="en")[0][0].text
    assert text.count("nobody had lived there") in (5, 6)  # The model itself loses count.


def test_text_constraints_hold_on_speech(pipe):
    clip = story.samples(1, 1)
    assert "Kathryn" not in pipe(clip)[0][0].text
    assert "Kathryn" in pipe(clip, boost=["Kathryn"], boost_bonus=3)[0][0].text
    best, *others = pipe(clip, choices=story.SENTENCES[:3], timestamps=True)[0]
    assert (best.text, len(others)) == (story.SENTENCES[1], 2)
    assert [x.text for x in best.segments] == [best.text]
    with pytest.raises(AudioError, match="longer than 30 seconds, and choices"):
        pipe(story.PATH, choices=["a"])


def test_bad_input_is_named_and_loses_nothing(pipe, tmp_path):
    good, cut = (story.save(tmp_path / name, story.samples(0, 1)) for name in ("a.wav", "b.wav"))
    cut.write_bytes(cut.read_bytes()[: 5 * 2 * RATE])
    with pytest.raises(AudioError, match=r"b\.wav is cut short after 5\.0 seconds") as caught:
        pipe([cut, good])
    for outputs, count in zip(caught.value.outputs, (1, 2), strict=True):
        assert_says(outputs[0].text, story.SENTENCES[:count])
    with pytest.raises(FileNotFoundError, match="no audio file 'Hello'"):
        pipe([good, "Hello"])
    for settings, cause in [
        ({"language": "xx"}, "Give one of: af, am"),
        ({"chat": True}, "chat is for text"),
        ({"initial_prompt": "a b " * 200}, "the limit is 223"),
    ]:
        with pytest.raises(ValueError, match=cause):
            pipe(good, **settings)
    assert pipe.settings(language="German")["language"] == "de"


def test_the_command_writes_subtitles_and_goes_on_after_a_bad_file(tmp_path):
    good = story.save(tmp_path / "good.wav", story.samples(0, 1))
    (tmp_path / "empty.mp3").touch()
    arguments = [tmp_path / "empty.mp3", good, "--format", "srt", "--output-dir", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "jaxbeam", "--model", NAME, *arguments],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, f"jaxbeam: {tmp_path}/empty.mp3 is empty.\n")
    (written,) = (tmp_path / "out").iterdir()
    cues = re.findall(
        r"(\d+)\n00:00:\d\d,\d{3} --> 00:00:\d\d,\d{3}\n(.+)\n\n", written.read_text()
    )
    assert [int(number) for number, _ in cues] == list(range(1, len(cues) + 1))
    assert_says(" ".join(text for _, text in cues), story.SENTENCES[:2])
