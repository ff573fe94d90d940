"""Judges what a search made of a window, and samples anew where that loops or is unlikely.

The thresholds and temperatures are those of Radford et al. (2022), section 4.5.
"""

import dataclasses
import zlib
from typing import Any, NamedTuple

import numpy as np

from jaxbeam.core.pytree import per_example
from jaxbeam.core.result import Result, Status
from jaxbeam.core.topk import Scores
from jaxbeam.engine.call import Call
from jaxbeam.search.in_slot import Sample
from jaxbeam.search.strategy import Beams, Frontier
from jaxbeam.text import layers
from jaxbeam.text.hypotheses import Hypothesis
from jaxbeam.text.layers import Values

TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
CLEAR_LANGUAGE = 0.9  # the least probability of a language that the model is sure of
_SAMPLES = 5
_MOST_COMPRESSION, _LEAST_LOG_PROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6


class Attempt(NamedTuple):
    """One search of a window. But for `hypotheses`, the fields are of the best one.

    Attributes:
        log_prob: The mean over its tokens.
        no_speech: How likely the model finds it that nobody speaks.
        language: The token of the likeliest language, which has this `certainty`.
    """

    hypotheses: list[Hypothesis]
    log_prob: float
    no_speech: float
    language: int
    certainty: float

    @classmethod
    def of(cls, hypotheses: list[Hypothesis], result: Result, is_sampled: bool) -> "Attempt":
        """Reads the `result` of one window."""
        lengths = np.maximum(result.lengths[0], 1)
        means = (np.asarray(result.token_log_probs[0]).sum(1) / lengths).tolist()
        if is_sampled:  # Ranked as beams are: by their totals, the shortest would win.
            pairs = zip(hypotheses, means, strict=False)
            rescored = (dataclasses.replace(x, score=mean) for x, mean in pairs)
            hypotheses = sorted(rescored, key=lambda x: (_loops(x), -x.score))
            means = [x.score for x in hypotheses] or means
        heard = (result.extras[name][0, 0, 0].item() for name in cls._fields[2:])
        return cls(hypotheses, means[0], *heard)

    @property
    def loops(self) -> bool:
        return _loops(self.hypotheses[0])

    def is_silence(self, is_suspected: bool) -> bool:
        """Takes two signs that nobody speaks, of which a suspicion is one."""
        # Noise draws stock phrases that look likely enough, but it has no clear language.
        is_doubtful = not self.passes or self.certainty < CLEAR_LANGUAGE
        if is_suspected:
            return self.no_speech > _MOST_NO_SPEECH or not self.passes
        return self.no_speech > _MOST_NO_SPEECH and is_doubtful

    @property
    def passes(self) -> bool:
        return not self.loops and self.log_prob >= _LEAST_LOG_PROB


def settled(attempts: list[Attempt]) -> Attempt | None:
    """Returns the attempt to keep, or None if another is called for."""
    *earlier, last = attempts
    best = last.hypotheses[0]
    # Text that ends by itself and comes twice is what was said, however it looks.
    same = [x for x in earlier if x.hypotheses[0].text == best.text and best.status == Status.EOS]
    if same or last.passes:
        return [*same, last][0]
    if len(attempts) > len(TEMPERATURES):
        return min(attempts, key=lambda attempt: (attempt.loops, -attempt.log_prob))
    return None


def for_sampling(values: Values) -> Values:
    """Returns the settings of a new attempt. They are seeded, so that runs repeat."""
    count = max(_SAMPLES, values["num_decodes"] or 1)
    own = {"strategy": "sample", "num_decodes": count, "seed": values["seed"] or 0}
    kept = {name: x if layers.applies(name, "sample") else None for name, x in values.items()}
    return kept | own | {"temperature": None}


def heated(call: Call, temperature: float) -> Call:
    """Returns a call of `sample` that draws at this temperature, but scores as at 1."""
    strategy = _Heated(call.search.strategy.num_beams, np.float32(temperature))
    return dataclasses.replace(call, search=call.search.replace(strategy=strategy))


class _Heated(Sample):
    """Scores that were divided by a low temperature would make any text look likely."""

    temperature: Any = per_example()

    def choose(self, frontier: Frontier) -> Beams:
        sharpened = frontier.log_probs.whole() / self.temperature[:, None, None]
        tokens = super().choose(frontier.replace(log_probs=Scores(sharpened))).token
        return frontier.extend_each(tokens[..., None])


def _loops(hypothesis: Hypothesis) -> bool:
    # A byte for each character: in UTF-8, any text in Hindi or Thai compresses as well as a loop.
    text = bytes(ord(character) % 256 for character in hypothesis.text)
    return len(text) > _MOST_COMPRESSION * len(zlib.compress(text))
