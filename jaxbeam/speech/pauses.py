"""Cuts a recording at its pauses into windows that do not overlap, so that no word is in two."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_FRAME_SECONDS = 0.02
_PAUSE_FRAMES = (5, 15, 25)  # A pause is quiet on each of these scales.
_MARGIN_FRAMES = 12  # that belong to a sound, on either side of it
_SILENT_DB = -85  # A few steps of 16-bit audio.
_QUIET_DB = 45  # below a window's loudest sound, which is as good as any other pause
_STEADY_DB = 3  # Speech, even in loud noise, swells and fades by more.
_HASTE_DB = 12  # How much quieter a pause must be, to be worth cutting a whole window sooner.
_DB_PER_FRAME_OFF = 1.0
_STANDS_OUT_DB = 10


class Window(NamedTuple):
    """Some consecutive samples, and the second of the recording at which they start."""

    samples: np.ndarray
    start: float
    rate: int
    is_whole: bool = False  # It is all of its recording.

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / self.rate

    def split(self, seconds: float) -> tuple["Window", "Window"]:
        """Returns its first `seconds`, and the rest."""
        head = Window(self.samples[: round(seconds * self.rate)], self.start, self.rate)
        return head, Window(self.samples[len(head.samples) :], head.end, self.rate)

    def is_silent(self) -> bool:
        """Says whether it holds nothing, or only a steady hiss or hum."""
        if len(power := self._power()) < _PAUSE_FRAMES[0]:
            return True
        levels = _levels(power, _PAUSE_FRAMES[0])
        return levels.max() < max(_SILENT_DB, levels.min() + _STEADY_DB)

    def best_pause(self) -> float:
        """Returns the second of the clearest pause in its later half."""
        power = self._power()
        # What lies past the end is unknown, and must not pass for a pause.
        padded = (np.pad(power, n // 2, "maximum") for n in _PAUSE_FRAMES)
        levels = np.mean(list(map(_levels, padded, _PAUSE_FRAMES)), axis=0)
        cost = np.maximum(levels, levels.max() - _QUIET_DB) - np.linspace(0, _HASTE_DB, len(levels))
        half = len(levels) // 2
        return (half + int(cost[half:].argmin())) * _FRAME_SECONDS

    def quietest_near(self, seconds: float) -> float:
        """Returns the quietest moment about a time that the model gave, which is a little off."""
        frames = _PAUSE_FRAMES[0]
        levels = _levels(np.pad(self._power(), frames // 2, "edge"), frames)
        distance = np.abs(np.arange(len(levels)) - min(seconds / _FRAME_SECONDS, len(levels)))
        cost = np.maximum(levels, levels.max() - _QUIET_DB) + _DB_PER_FRAME_OFF * distance
        return int(cost.argmin()) * _FRAME_SECONDS

    def has_sound_after(self, seconds: float) -> bool:
        """Says whether some half second from there on stands out from its quietest moments."""
        power, frames = self._power(), _PAUSE_FRAMES[-1]
        later = power[round(seconds / _FRAME_SECONDS) + _MARGIN_FRAMES :]
        floor = max(_SILENT_DB, _levels(power, _PAUSE_FRAMES[0]).min())
        return len(later) >= frames and _levels(later, frames).max() > floor + _STANDS_OUT_DB

    def leading_silence(self) -> float:
        """Returns how many of its first seconds can be skipped."""
        has_begun = np.append(_levels(self._power(), 1) > _SILENT_DB, True)
        return max(0, int(has_begun.argmax()) - _MARGIN_FRAMES) * _FRAME_SECONDS

    def _power(self) -> np.ndarray:
        size = round(_FRAME_SECONDS * self.rate)
        return self.samples[: len(self.samples) // size * size].reshape(-1, size).var(1)


def windows(blocks: Iterable[np.ndarray], rate: int, seconds: float) -> Iterator[Window]:
    """Yields windows of at most `seconds`. A recording that is no longer is one window, as it is.

    If reading fails, what was read comes first.
    """
    rest, size = Window(np.zeros(0, np.float32), 0.0, rate), round(seconds * rate)
    unread: list[np.ndarray] = []
    waiting, failure = 0, None
    try:
        for block in blocks:
            unread.append(block)
            waiting += len(block)
            while len(rest.samples) + waiting > size:
                rest = rest._replace(samples=np.concatenate([rest.samples, *unread]))
                unread, waiting = [], 0
                in_view = rest.split(seconds)[0]
                silence = in_view.leading_silence()
                window, rest = rest.split(silence or in_view.best_pause())
                if not silence:
                    yield window
    except ValueError as error:
        failure = error
    yield Window(np.concatenate([rest.samples, *unread]), rest.start, rate, is_whole=not rest.start)
    if failure:
        raise failure


def _levels(power: np.ndarray, frames: int) -> np.ndarray:
    """Returns the loudness, in decibels, of each run of this many frames."""
    return 10 * np.log10(np.convolve(power, np.ones(frames) / frames, "valid") + 1e-12)
