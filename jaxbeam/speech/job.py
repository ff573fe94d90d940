"""The command's work on speech: each recording is written while it is decoded."""

import os
import pathlib
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import tqdm

from jaxbeam.core import display
from jaxbeam.speech import formats, transcripts
from jaxbeam.speech.audio import Recording
from jaxbeam.speech.pipeline import SpeechPipeline
from jaxbeam.speech.transcription import Ending, Passage, Transcription
from jaxbeam.text import job, lines
from jaxbeam.text.invocation import Invocation


class Job:
    """Transcribes audio files to standard output, or each to a file of its own."""

    def __init__(self, pipeline: SpeechPipeline, invocation: Invocation) -> None:
        self._whisper, self._invocation = pipeline.whisper, invocation
        self._form = invocation.format
        needed = {"timestamps": True} if self._form in formats.SUBTITLES else {}
        self._values = pipeline.layered(needed)
        self._error: str | None = None  # of the latest recording
        self._has_heard = False  # any text in it

    def run(self) -> int:
        """Returns the exit status: 1 if a file could not be read whole, and otherwise 0."""
        names, has_failed = self._names(), False
        targets = self._targets(names)
        files = (sys.stdin.buffer if name == "-" else name for name in names)
        recordings = [Recording(file, "Standard input", self._whisper.rate) for file in files]
        events = iter(Transcription(self._whisper, ((x, self._values) for x in recordings)))
        for recording, target in zip(recordings, targets, strict=True):
            with target.open("x", encoding="utf-8") if target else nullcontext(sys.stdout) as file:
                for piece in self._pieces(recording, self._passages(recording, events, target)):
                    print(piece, end="", file=file, flush=True)
            if self._error:
                print(f"jaxbeam: {display.visible(self._error)}", file=sys.stderr)
                has_failed = True
                if target and not self._has_heard:
                    target.unlink()
        return int(has_failed)

    def _names(self) -> list[str]:
        """Returns the arguments, or the lines of --input. Without either, audio is piped in."""
        names, path = self._invocation.texts, self._invocation.path
        if self._invocation.input_format != "text":
            raise ValueError("For speech, --input lists audio files, one on each line.")
        if path is None:
            return list(names or ["-"])
        with open(os.dup(0) if path == "-" else path, "rb") as file:
            listed = [line for _, line in lines.read(file) if line]
        if any(isinstance(line, ValueError) for line in listed):
            raise ValueError(f"{path} is no list of files in UTF-8. Give audio files as arguments.")
        return list(map(str, listed))

    def _targets(self, names: list[str]) -> list[Any]:
        """Returns the file to write for each recording, or None for standard output."""
        if (folder := self._invocation.output_dir) is None:
            if len(names) > 1 and self._form in formats.SUBTITLES:
                raise ValueError("Each recording needs its own subtitle file: give --output-dir.")
            return [None] * len(names)
        stems = ("stdin" if name == "-" else pathlib.Path(name).stem for name in names)
        targets = [pathlib.Path(folder, stem + formats.SUFFIXES[self._form]) for stem in stems]
        for index, target in enumerate(targets):
            if target.exists():
                raise ValueError(
                    f"{target} exists already. Remove it, or give another --output-dir."
                )
            if (first := targets.index(target)) < index:
                raise ValueError(f"{names[first]} and {names[index]} would both go to {target}.")
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        return targets

    def _passages(
        self, recording: Recording, events: Iterator[Any], target: Any
    ) -> Iterator[Passage]:
        """Yields one recording's passages, shows its progress, and reports what went wrong."""
        # On a terminal, the output itself shows the progress.
        is_seen = target is None and sys.stdout.isatty() and self._form != "jsonl"
        quiet = is_seen or not (sys.stderr and sys.stderr.isatty())
        name, self._has_heard = display.visible(recording.name), False
        with tqdm.tqdm(desc=name, unit=" s", disable=quiet) as progress:
            while not isinstance(event := next(events), Ending):
                best = event.hypotheses[0] if event.hypotheses else None
                self._has_heard |= bool(best and best.text)
                problem = job.PROBLEMS.get(best.status) if best else "meets no constraint"
                if problem and event.end:
                    where = f"{name}, up to {event.end:.0f} s,"
                    progress.write(f"jaxbeam: {where} {problem}.", file=sys.stderr)
                progress.total = recording.seconds and round(max(recording.seconds, event.end))
                progress.update(round(event.end) - progress.n)
                yield event
        self._error = None if event.error is None else str(event.error)

    def _pieces(self, recording: Recording, passages: Iterator[Passage]) -> Iterator[str]:
        timestamps = bool(self._values["timestamps"])
        if self._form != "jsonl":
            best = (passage.hypotheses[0] for passage in passages if passage.hypotheses)
            yield from formats.pieces(best, self._form, timestamps)
            return
        hypotheses = transcripts.join([x.hypotheses for x in passages], timestamps)
        record = {"file": recording.name, "hypotheses": list(map(formats.as_json, hypotheses))}
        yield display.json_line(record | ({"error": self._error} if self._error else {})) + "\n"
