"""Reads a recording of any kind, a little at a time, as mono samples at one rate."""

import io
import numbers
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import av
import numpy as np

_MOST_CHANNELS = 8
_LOUDEST = 16  # Far above any clipping, and far below the scale of 16-bit integers.
_BLOCK = _LONGEST_OGG_PAGE = 2**16
_TOLERANCE_SECONDS = 0.5


class AudioError(ValueError):
    """A recording is empty, cut short or not audio.

    Attributes:
        outputs: What the call would have returned. The other recordings are complete in it.
    """

    outputs: Any = None


class Recording:
    """One input: a path, a file's bytes, an open binary file, samples, or samples with their rate.

    Attributes:
        name: What messages call it.
        seconds: Its length, once that is known or stated.
    """

    def __init__(self, audio: Any, name: str, rate: int) -> None:
        self.name, self.seconds, self._rate = name, None, rate
        self._file: Any = None
        if isinstance(audio, str | os.PathLike):
            self.name, self._file = os.fspath(audio), os.path.expanduser(audio)
        elif isinstance(audio, bytes) or hasattr(audio, "read"):
            self._file = io.BytesIO(audio) if isinstance(audio, bytes) else audio
        else:
            self._samples, self._own_rate = _checked_samples(audio, name, rate)
            self.seconds = len(self._samples) / self._own_rate

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields float32 samples. An `AudioError` comes only after all that can be read."""
        if self._file is None:
            yield from self._resampled(self._frames_in_memory())
        elif not isinstance(self._file, str):
            yield from self._resampled(self._frames_of(self._file))
        else:
            try:
                # Opened here, so that FFmpeg cannot take the name for a URL.
                with open(self._file, "rb") as file:
                    yield from self._resampled(self._frames_of(file))
            except OSError as error:
                raise AudioError(f"{self.name} cannot be read: {error.strerror}.") from None

    def _resampled(self, frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
        resampler, form = None, None

        def mono(frame: av.AudioFrame | None) -> list[np.ndarray]:
            parts: list[Any] = resampler.resample(frame) if resampler else []
            return [
                part.to_ndarray().reshape(-1, part.layout.nb_channels).mean(1) for part in parts
            ]

        for frame in frames:
            # Files that were joined may change their form on the way.
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                yield from mono(None)
                resampler = av.AudioResampler("flt", rate=self._rate)
            yield from mono(frame)
        yield from mono(None)

    def _frames_in_memory(self) -> Iterator[av.AudioFrame]:
        for start in range(0, len(self._samples), _BLOCK):
            block = self._samples[start : start + _BLOCK]
            mono = block.astype(np.float32).mean(1) / (2**15 if block.dtype == np.int16 else 1)
            frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
            frame.sample_rate = self._own_rate
            yield frame

    def _frames_of(self, file: BinaryIO) -> Iterator[av.AudioFrame]:
        size, is_cut = _outline(file) if file.seekable() else (None, False)
        if size == 0:
            raise AudioError(f"{self.name} is empty.")
        try:
            # No protocol is allowed, or a playlist could make FFmpeg open other files and hosts.
            container = av.open(file, "r", options={"protocol_whitelist": "none"})
        except av.FFmpegError:
            raise AudioError(f"{self.name} is not audio, or is cut short.") from None
        with container:
            if not container.streams.audio:
                raise AudioError(f"{self.name} holds no audio.")
            stream = container.streams.audio[0]
            if stream.duration and stream.time_base:
                self.seconds = float(stream.duration * stream.time_base)
            elif container.duration and len(container.streams) == 1:
                self.seconds = container.duration / av.time_base
            read, lost, ends_badly = yield from _decoded(container, stream)
            if is_cut is None:
                # If a file states no length, FFmpeg guesses one from its size. That proves nothing.
                stated, bit_rate = self.seconds or 0, stream.codec_context.bit_rate or 0
                is_guess = 0 < bit_rate * stated / 8 < 1.01 * (size or 0)
                is_short = not is_guess and read + lost < stated - _TOLERANCE_SECONDS
                is_cut = is_short or (ends_badly and abs(read - stated) > 0.1)  # not a trailing tag
        if is_cut:
            raise AudioError(f"{self.name} is cut short after {read:.1f} seconds.")
        if lost > _TOLERANCE_SECONDS:
            raise AudioError(f"{self.name} is damaged: {lost:.1f} seconds of it cannot be read.")
        if not read and size is None:  # An MP4 file may have its index at its end.
            raise AudioError(f"{self.name} cannot be read from a pipe. Give it as a file.")
        if not read:
            raise AudioError(f"{self.name} is empty.")


def is_one_recording(audio: Any) -> bool:
    """Tells a lone input from a collection of them."""
    if isinstance(audio, tuple | list):
        return any(isinstance(x, numbers.Number) for x in audio[:2])
    is_file = isinstance(audio, str | bytes | os.PathLike) or hasattr(audio, "read")
    return is_file or isinstance(audio, Mapping) or hasattr(audio, "shape")


def _decoded(
    container: Any, stream: Any
) -> Generator[av.AudioFrame, None, tuple[float, float, bool]]:
    """Yields frames. Returns the seconds read and lost, and whether the last packet was broken."""
    read, lost, ends_badly = 0.0, 0.0, False
    try:
        for packet in container.demux(stream):
            try:
                frames, is_broken = packet.decode(), packet.is_corrupt
            except av.InvalidDataError:  # Players skip a stray packet too.
                frames, is_broken = [], True
                lost += float((packet.duration or 0) * (packet.time_base or 0))
            ends_badly = is_broken if packet.size else ends_badly
            read += sum(frame.samples / frame.sample_rate for frame in frames)
            yield from frames
    except av.FFmpegError:
        ends_badly = True
    return read, lost, ends_badly


def _outline(file: BinaryIO) -> tuple[int, bool | None]:
    """Returns a file's size and, for the formats where FFmpeg cannot tell, whether it is cut."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _LONGEST_OGG_PAGE))
    last_page = file.read().rpartition(b"OggS\0")[2]
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    if head.startswith(b"RIFF"):  # One that was written to a pipe states 0, or the most it can.
        return size, size + 64 < int.from_bytes(head[4:], "little") < 2**31 - 2**24
    if head.startswith(b"OggS"):  # After 21 bytes, a page counts its parts and gives their sizes.
        parts = int.from_bytes(last_page[21:22])
        return size, len(last_page) < 22 + parts + sum(last_page[22 : 22 + parts])
    return size, None


def _checked_samples(audio: Any, name: str, rate: Any) -> tuple[np.ndarray, int]:
    """Returns samples [time, channels] and their rate."""
    if isinstance(audio, Mapping):
        if not ("array" in audio and "sampling_rate" in audio):
            raise TypeError(f'{name} needs the keys "array" and "sampling_rate"; has {[*audio]}.')
        audio, rate = audio["array"], audio["sampling_rate"]
    elif isinstance(audio, tuple) and len(audio) == 2:
        rate, audio = sorted(audio, key=np.ndim)
    samples = np.asarray(audio)
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise TypeError(
            f"{name} must be a path, float or int16 samples, or a pair (samples, rate); got "
            f"{type(audio).__name__} of {samples.dtype}{list(samples.shape)}."
        )
    if not isinstance(rate, numbers.Real) or not 1000 <= float(rate) <= 10**6:
        raise ValueError(f"{name} has the rate {rate!r}. Give its samples per second, as in 44100.")
    if not samples.size:
        raise AudioError(f"{name} is empty.")
    if samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS:
        raise ValueError(
            f"{name} has shape {samples.shape}, but a recording has at most {_MOST_CHANNELS} "
            "channels. Give several recordings as a list."
        )
    if samples.dtype.kind == "f" and not -_LOUDEST <= samples.min() <= samples.max() <= _LOUDEST:
        raise ValueError(f"{name} must lie within -1 and 1, but reaches {np.abs(samples).max()}.")
    samples = samples.reshape(len(samples), -1)
    return samples if len(samples) >= samples.shape[1] else samples.T, round(float(rate))
