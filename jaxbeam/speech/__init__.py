"""From audio to text, with Whisper. `Pipeline.load` leads here."""

from jaxbeam.speech.audio import AudioError
from jaxbeam.speech.pipeline import SpeechPipeline
from jaxbeam.speech.transcripts import Segment, Transcript

__all__ = ["AudioError", "Segment", "SpeechPipeline", "Transcript"]
