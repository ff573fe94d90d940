"""The frequencies of rotary positions, in each of the ways that config.json may stretch them."""

import numpy as np

from jaxbeam.cache.attention import rotary_frequencies
from jaxbeam.models.config import Config

_KINDS = ("default", "linear", "llama3")


def from_config(config: Config, head_dim: int) -> tuple[float, ...]:
    """Returns the frequencies of a model whose layers all have the same."""
    config.expect(rope_interleaved=False, partial_rotary_factor=1.0)
    field = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
    base = config.number("rope_theta", 10000.0)
    return from_section(config.section(field, {"rope_theta": base}), head_dim)


def from_section(rope: Config, head_dim: int) -> tuple[float, ...]:
    """Returns the frequencies that an object such as "rope_parameters" describes."""
    rope.expect(partial_rotary_factor=1.0, full_attention=None, sliding_attention=None)
    kind = rope.one_of("rope_type", _KINDS, rope.one_of("type", _KINDS, "default"))
    frequencies = rotary_frequencies(head_dim, rope.number("rope_theta"))
    if kind == "linear":
        frequencies /= rope.number("factor")
    if kind == "llama3":  # Fast waves are kept, slow ones stretched, and those between blended.
        turns = rope.size("original_max_position_embeddings") * frequencies / (2 * np.pi)
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope.number("factor")
    return tuple(frequencies.tolist())
