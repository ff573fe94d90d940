"""Segments as SubRip (srt) and WebVTT (vtt) subtitles."""

import html

from jaxbeam.core.display import visible
from jaxbeam.speech.transcripts import Segment

HEADERS = {"srt": "", "vtt": "WEBVTT\n\n"}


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
