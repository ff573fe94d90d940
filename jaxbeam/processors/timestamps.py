"""`timestamps`: Whisper's rules for the tokens that mark times (Radford et al., 2022)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import arange
from jaxbeam.core.pytree import per_example, static
from jaxbeam.processors.base import Context, Processor, Regroupable


class _Timestamps(Regroupable):
    """The state [B, K] is each beam's latest timestamp, or 0."""

    first_id: int = static()
    latest_start: Array = per_example()

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("timestamps' first_id", self.first_id)
        bounds.check_rows("timestamps' latest_start", self.latest_start)

    def init(self, context: Context) -> Array:
        return jnp.zeros(context.history.shape[:2], jnp.int32)

    def update(self, tokens: Array, context: Context) -> Array:
        return jnp.where(tokens >= self.first_id, tokens, context.state)

    def __call__(self, scores: Array, context: Context) -> Array:
        first, step = self.first_id, context.step[:, None, None]
        is_time = context.suffix(2, include_prompt=False) >= first
        closed = is_time[..., 1:] & ~is_time[..., :1] & (step > 1)
        opened = is_time[..., 1:] & ~closed

        # The next segment may start where the last one closed, but must end later.
        ids = first + arange(scores.shape[-1] - first, 3)
        is_late = (step == 0) & (ids > first + self.latest_start[:, None, None])
        is_early = ids < context.state[..., None] + (~closed).astype(jnp.int32)
        times = jnp.where(opened | is_early | is_late, -jnp.inf, scores[..., first:])

        ids = arange(first, 3)
        is_text = ids < context.eos_ids[:, None, :1]
        others = jnp.where(
            (closed & is_text) | (step == 0) | (ids == first - 1), -jnp.inf, scores[..., :first]
        )
        # Each time is unlikely by itself, so it is all of them that compete with the best token.
        is_due = jax.nn.logsumexp(times, -1, keepdims=True) > others.max(-1, keepdims=True)
        return jnp.concatenate([jnp.where(is_due, -jnp.inf, others), times], -1)


def timestamps(first_id: int, *, latest_start: ArrayLike = 50) -> Processor:
    """Makes the output a run of segments, each some text between two times that never go back.

    The vocabulary must be laid out like Whisper's: text, EOS, other control tokens, the token for
    "no timestamps", and then the times in order.

    Args:
        first_id: The token of time 0.
        latest_start: How many tokens past `first_id` the first time may be. 50 is one second.

    Returns:
        The processor.
    """
    latest = checks.integers("timestamps' latest_start", latest_start)
    return _Timestamps(checks.size("timestamps' first_id", first_id), latest)
