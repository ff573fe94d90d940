"""`SpeechPipeline`: from recordings to ranked transcripts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from jaxbeam.api.scoring import score
from jaxbeam.core import checks
from jaxbeam.core.result import Result, Status
from jaxbeam.speech import audio, pauses, transcripts
from jaxbeam.speech.audio import AudioError, Recording
from jaxbeam.speech.pauses import Window
from jaxbeam.speech.transcription import Ending, Passage, Transcription
from jaxbeam.speech.whisper import Whisper
from jaxbeam.text import plans, scoring
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis, Outputs
from jaxbeam.text.keywords import Keywords
from jaxbeam.text.layers import Values
from jaxbeam.text.parts import Parts
from jaxbeam.text.pipeline import Each, Pipeline

_FOR_TEXT = (
    "task_prefix chat system tools split_sentences source_language heal_prompt max_input_tokens"
)


class SpeechPipeline(Pipeline):
    """What `Pipeline.load` returns for Whisper. Its hypotheses are `Transcript`s.

    An input is a path, a file's bytes, an open binary file, samples at 16 kHz, or a pair
    `(samples, rate)`.
    """

    def __init__(self, loaded: Parts) -> None:
        super().__init__(loaded)
        self.whisper = Whisper(loaded)

    def __call__(
        self, recordings: Any, *, each: Each = None, **overrides: Unpack[Keywords]
    ) -> Outputs:
        """Returns the hypotheses of each recording, best first. A lone one counts as one.

        If some cannot be read, an `AudioError` names them once the others are done, and holds all.
        """
        return self._transcribe(recordings, each, overrides, prepares=False)

    def stream(self, recording: Any, **overrides: Unpack[Keywords]) -> Iterator[str]:
        """Yields the best hypothesis's text, a window at a time."""
        events = Transcription(self.whisper, self._read([recording], None, overrides))

        def texts() -> Iterator[str]:
            for event in events:
                if isinstance(event, Passage):
                    yield from (best.text for best in event.hypotheses[:1])
                elif event.error is not None:
                    raise event.error

        return iter(transcripts.flowing(texts()))

    def prepare(self, recordings: Any, *, each: Each = None, **overrides: Unpack[Keywords]) -> None:
        """Compiles what calls like this one will need, baked weights too. Returns None."""
        self._transcribe(recordings, each, overrides, prepares=True)

    def search(self, recordings: Any, **overrides: Unpack[Keywords]) -> Result:
        """Returns the `Result` of one search of each recording, of up to 30 seconds."""
        values = self.settings(**overrides)
        windows = [self._whole(x) for x, _ in self._read(recordings, None, overrides)]
        is_timed = bool(values["timestamps"]) and not plans.demands(values)
        return self.whisper.plan(windows, range(len(windows)), values, is_timed).run()

    def score(
        self,
        recordings: Any,
        candidates: Sequence[Sequence[str]],
        *,
        each: Each = None,
        **overrides: Unpack[Keywords],
    ) -> Outputs:
        """Returns the candidates of recordings of up to 30 seconds, each with its total."""
        read, outputs = self._read(recordings, each, overrides), Outputs()
        lists = scoring.per_input(candidates, len(read), audio.is_one_recording(recordings))
        eos = self.model.traits.eos_id[0]
        for (recording, values), texts in zip(read, lists, strict=True):
            scoring.check_texts(texts, recording.name)
            spaced = (" " * bool(text) + text.lstrip() for text in texts)
            ids = [[*self.tokenizer.read(text, False, "A candidate"), eos] for text in spaced]
            prompt = self.whisper.prompt(values, is_timed=False)
            source = self.whisper.padded(self._whole(recording))[None]
            result = score(self.whisper.parts.model, [prompt], _as_result(ids), source=source)
            statuses = map(Status, result.status[0].tolist())
            outputs.append(
                Hypotheses(map(Hypothesis, texts, ids, result.scores[0].tolist(), statuses))
            )
        return outputs

    def layered(self, *overrides: Mapping[str, Any]) -> Values:
        values = self.parts.settings(*overrides)
        for name in _FOR_TEXT.split():
            if values[name]:
                raise ValueError(f"{name} is for text, and this model reads speech.")
        return self.whisper.resolved(values)

    def _read(self, given: Any, each: Each, overrides: Any) -> list[tuple[Recording, Values]]:
        listed = [given] if audio.is_one_recording(given) else list(given)
        for path in listed:
            if isinstance(path, str | os.PathLike) and not os.path.exists(os.path.expanduser(path)):
                raise FileNotFoundError(f"There is no audio file {os.fspath(path)!r}.")
        read = [Recording(x, f"recordings[{i}]", self.whisper.rate) for i, x in enumerate(listed)]
        return list(zip(read, self._own_settings(len(read), each, overrides), strict=True))

    def _transcribe(self, given: Any, each: Each, overrides: Any, prepares: bool) -> Outputs:
        read = self._read(given, each, overrides)
        outputs, errors = Outputs(), []
        windows: list[list[transcripts.Transcript]] = []
        for event in Transcription(self.whisper, read, prepares):
            if isinstance(event, Ending):
                timestamps = bool(read[len(outputs)][1]["timestamps"])
                outputs.append(transcripts.join(windows, timestamps) if windows else Hypotheses())
                errors += [str(event.error)] if event.error else []
                windows = []
            else:
                windows.append(event.hypotheses)
        if errors:
            error = AudioError(" ".join(errors))
            error.outputs = outputs
            raise error
        return outputs

    def _whole(self, recording: Recording) -> Window:
        windows = pauses.windows(recording.blocks(), self.whisper.rate, self.whisper.seconds)
        if not (window := next(windows)).is_whole:
            raise ValueError(f"{recording.name} is longer than {self.whisper.seconds} seconds.")
        next(windows, None)  # Raises if the file was not read whole.
        return window


def _as_result(ids: list[list[int]]) -> Result:
    """Returns one example's hypotheses, so that `score` reads its source once for them all."""
    tokens: Any = checks.id_table("candidates", ids)[None]
    lengths = (tokens >= 0).sum(-1)
    return Result(tokens, lengths, 0 * lengths, 0 * tokens, 0 * lengths + Status.EOS, {})
