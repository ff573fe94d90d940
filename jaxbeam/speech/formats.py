"""Transcripts as the command writes them: text, SubRip (srt), WebVTT (vtt) or JSON."""

import html
from collections.abc import Iterable, Iterator
from typing import Any

from jaxbeam.core.display import visible
from jaxbeam.speech.transcripts import Segment, Transcript, flowing
from jaxbeam.text import job

SUBTITLES = ("srt", "vtt")
SUFFIXES = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}


def pieces(windows: Iterable[Transcript], form: str, timestamps: bool) -> Iterator[str]:
    """Yields a recording's text or subtitles as its `windows` come."""
    segments = (segment for window in windows for segment in window.segments or ())
    if form in SUBTITLES:
        yield "WEBVTT\n\n" if form == "vtt" else ""
        yield from (cue(segment, number, form) for number, segment in enumerate(segments, 1))
        return
    if timestamps:
        yield from (f"{x.start:.2f}\t{x.end:.2f}\t{visible(x.text)}\n" for x in segments)
    else:
        yield from map(visible, flowing(window.text for window in windows))
    yield "\n"


def as_json(transcript: Any) -> dict[str, Any]:
    """Returns a `Transcript` as --format jsonl has it."""
    fields = job.as_json(transcript) | {"language": transcript.language}
    if transcript.segments is not None:
        fields["segments"] = [segment._asdict() for segment in transcript.segments]
    return fields


def cue(segment: Segment, number: int, form: str) -> str:
    """Returns a segment as one cue, with the blank line after it."""
    start, end = (_clock(x, "," if form == "srt" else ".") for x in (segment.start, segment.end))
    text = visible(" ".join(segment.text.split()))
    if form == "vtt":
        return f"{start} --> {end}\n{html.escape(text, quote=False)}\n\n"
    # SubRip has no escapes. A zero-width space keeps players from reading a tag.
    text = text.replace("<", "<\u200b").replace("{\\", "{\u200b\\").replace("-->", "--\u200b>")
    return f"{number}\n{start} --> {end}\n{text}\n\n"


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, fraction = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{fraction:03}"
