"""Gemma 2, and the text model of Gemma 3."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxbeam.models.blocks import ACTIVATIONS, Layer, Norm, Norms
from jaxbeam.models.config import Config
from jaxbeam.models.families import llama, rotary
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Tensor


def _describe(
    config: Config,
    full_every: int,
    frequencies: Sequence[tuple[float, ...]],
    has_head_norms: bool = False,
) -> Blueprint:
    """`frequencies` are those of the layers without a window, then of those with one."""
    config.expect(use_bidirectional_attention=False)
    d_model, head_dim = config.size("hidden_size"), llama.head_dim(config)
    activation = config.one_of("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    biased = "qkvo" if config.flag("attention_bias") else ""

    def norm(name: str, size: int = d_model) -> Norm:
        scale = Tensor(f"{name}.weight", (size,), convert=lambda stored: 1 + stored)
        return Norm(scale, epsilon=config.number("rms_norm_eps", 1e-6))

    def layer(name: str, slides: bool) -> Layer:
        def around(*parts: str) -> Norms:
            return Norms(*(norm(f"{name}.{part}_layernorm") for part in parts))

        settings = {
            "query_scale": config.number("query_pre_attn_scalar") ** -0.5,
            "rotary_frequencies": frequencies[slides],
            "window": config.size("sliding_window") if slides else None,
            "soft_cap": config.number("attn_logit_softcapping", None),
            "query_norm": norm(f"{name}.self_attn.q_norm", head_dim) if has_head_norms else None,
            "key_norm": norm(f"{name}.self_attn.k_norm", head_dim) if has_head_norms else None,
        }
        first, second = (
            around("input", "post_attention"),
            around("pre_feedforward", "post_feedforward"),
        )
        return Layer(
            llama.attention(config, name, first, biased, **settings),
            llama.feed_forward(config, name, second, activation),
        )

    is_sliding = llama.sliding_layers(config, lambda index: (index + 1) % full_every > 0)
    layers = [layer(f"layers.{index}", slides) for index, slides in enumerate(is_sliding)]
    return dataclasses.replace(
        llama.blueprint(config, layers, norm("norm"), input_scale=d_model**0.5),
        logit_cap=config.number("final_logit_softcapping", None),
    )


def _gemma2(config: Config) -> Blueprint:
    return _describe(config, 2, [rotary.from_config(config, llama.head_dim(config))] * 2)


def _gemma3(config: Config) -> Blueprint:
    # transformers reads this cap and does not apply it, so what a checkpoint means is unknown.
    config.expect(attn_logit_softcapping=None, partial_rotary_factor=1.0)
    rope = config.section("rope_parameters")
    rope.expect(rope_type=None, rope_theta=None)
    full = rope.section("full_attention", {"rope_theta": config.number("rope_theta", 1e6)})
    if config.get("rope_scaling", None):
        full = config.section("rope_scaling", full.fields)
    local_base = config.number("rope_local_base_freq", 1e4)
    sliding = rope.section("sliding_attention", {"rope_theta": local_base})
    frequencies = [rotary.from_section(x, llama.head_dim(config)) for x in (full, sliding)]
    return _describe(config, config.size("sliding_window_pattern", 6), frequencies, True)


def _gemma3_multimodal(config: Config) -> Blueprint:
    text = config.section("text_config", _GEMMA3)
    text.expect(model_type="gemma3_text", final_logit_softcapping=None)
    text.fields["tie_word_embeddings"] = config.flag("tie_word_embeddings", True)
    prefixes = ["language_model.model.", "model.language_model.", "language_model."]
    return dataclasses.replace(_gemma3(text), prefixes=prefixes)


_GEMMA: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072}
GEMMA2 = Family(
    _gemma2,
    ["Gemma2ForCausalLM"],
    _GEMMA
    | {"vocab_size": 256000, "max_position_embeddings": 8192}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
)
GEMMA3 = Family(_gemma3, ["Gemma3ForCausalLM"], _GEMMA3)
GEMMA3_MULTIMODAL = Family(
    _gemma3_multimodal, ["Gemma3ForConditionalGeneration"], {"eos_token_id": 1}
)
