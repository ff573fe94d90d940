"""What tells one family of transformers from another."""

import dataclasses
import functools
from collections.abc import Callable

import jax

ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """What the shared blocks need to know. Biases are wherever the weights have them."""

    vocab_size: int
    d_model: int
    d_ff: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    activation: str
    gated: bool
    centered_norm: bool  # LayerNorm; otherwise RMSNorm
    norm_epsilon: float
    query_scale: float
    output_scale: float = 1.0
    encoder_layers: int = 0
    max_length: int | None = None  # of the decoder
    rotary_frequencies: tuple[float, ...] = ()
    relative_buckets: int = 0
    relative_distance: int = 0
    window: int | None = None
