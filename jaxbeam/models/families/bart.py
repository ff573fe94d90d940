"""BART and its near relatives: mBART, Marian and M2M100, which NLLB is. Whisper has its layers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbeam.models.blocks import (
    ACTIVATIONS,
    Attention,
    CrossAttention,
    FeedForward,
    Layer,
    Norm,
    Norms,
    Stack,
)
from jaxbeam.models.config import Config
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.tensors import Dense, Table, Tensor


def layer_norm(config: Config, name: str) -> Norm:
    """Returns the LayerNorm of this name."""
    scale, bias = (Tensor(f"{name}.{x}", (config.size("d_model"),)) for x in ("weight", "bias"))
    return Norm(scale, bias, centered=True, epsilon=1e-5)


def layers(config: Config, side: str, norm_first: bool, biased: str = "qkv") -> Stack:
    """Returns the layers of the "encoder" or "decoder". If `norm_first`, a norm follows them."""
    config.expect(is_encoder_decoder=True)
    d_model, d_ff = config.size("d_model"), config.size(f"{side}_ffn_dim")
    head_dim = config.quotient("d_model", f"{side}_attention_heads")
    heads = d_model // head_dim

    def norms(name: str) -> Norms:
        norm = layer_norm(config, f"{name}_layer_norm")
        return Norms(before=norm) if norm_first else Norms(after_sum=norm)

    def projections(name: str, *groups: str) -> list[Dense]:
        """Returns one into the heads for each group of letters, then the one out of them."""
        with_bias = [f"{name}.{part}_proj" for part in biased]
        parts = [{f"{name}.{part}_proj": d_model for part in group} for group in groups]
        into = [Dense(d_model, x, x.keys() & with_bias) for x in parts]
        return [*into, Dense(d_model, {f"{name}.out_proj": d_model}, bias=True)]

    def layer(name: str) -> Layer:
        qkv, out = projections(f"{name}.self_attn", "qkv")
        attention = Attention(norms(f"{name}.self_attn"), qkv, out, heads, heads, head_dim)
        feed_forward = FeedForward(
            norms(f"{name}.final"),
            up=Dense(d_model, {f"{name}.fc1": d_ff}, bias=True),
            down=Dense(d_ff, {f"{name}.fc2": d_model}, bias=True),
            activation=config.one_of("activation_function", ACTIVATIONS),
        )
        if side == "encoder":
            return Layer(attention, feed_forward)
        query, kv, out = projections(f"{name}.encoder_attn", "q", "kv")
        cross = CrossAttention(norms(f"{name}.encoder_attn"), query, kv, out, head_dim)
        return Layer(attention, feed_forward, cross)

    return Stack(
        tuple(layer(f"{side}.layers.{index}") for index in range(config.size(f"{side}_layers"))),
        final_norm=layer_norm(config, f"{side}.layer_norm") if norm_first else None,
    )


def _describe(
    config: Config, norm_first: bool, inputs: Callable[[str], dict[str, Any]]
) -> Blueprint:
    """`inputs(side)` gives the fields of that `Stack` that tell the relatives apart."""
    shape = vocab_size, d_model = config.size("vocab_size"), config.size("d_model")

    def stack(side: str) -> Stack:
        return layers(config, side, norm_first).replace(
            input_scale=d_model**0.5 if config.flag("scale_embedding") else 1.0,
            max_length=config.size("max_position_embeddings"),
            **inputs(side),
        )

    shared = ["shared", "decoder.embed_tokens", "encoder.embed_tokens", "lm_head"]
    tied = shared if config.flag("tie_word_embeddings", True) else []
    return Blueprint(
        source_embedding=Table(["encoder.embed_tokens", *tied], *shape),
        encoder=stack("encoder"),
        embedding=Table(["decoder.embed_tokens", *tied], *shape),
        decoder=stack("decoder"),
        head=Table(["lm_head", *tied], *shape),
        logit_bias=_logit_bias(vocab_size),
    )


def _logit_bias(size: int) -> Tensor:
    return Tensor("final_logits_bias", (1, size), np.ravel, np.zeros((1, size), np.float32))


def _waves(angles: np.ndarray, d_model: int) -> np.ndarray:
    """Returns the sines of `angles` [length, about d_model / 2], then their cosines."""
    waves = np.hstack([np.sin(angles), np.cos(angles[:, : d_model // 2])])
    return np.pad(waves, [(0, 0), (0, d_model - waves.shape[1])]).astype(np.float32)


def _bart(config: Config, norm_first: bool = False) -> Blueprint:
    shape = (config.size("max_position_embeddings") + 2, config.size("d_model"))

    def inputs(side: str) -> dict[str, Any]:
        positions = Tensor(f"{side}.embed_positions.weight", shape, lambda table: table[2:])
        norm = layer_norm(config, f"{side}.layernorm_embedding")
        return {"positions": positions, "input_norm": norm}

    return _describe(config, norm_first, inputs)


def _marian(config: Config) -> Blueprint:
    shape = length, d_model = config.size("max_position_embeddings"), config.size("d_model")
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, d_model, 2) / d_model)
    table = _waves(angles, d_model)

    def inputs(side: str) -> dict[str, Any]:
        return {"positions": Tensor(f"{side}.embed_positions.weight", shape, default=table)}

    blueprint, source_size = _describe(config, False, inputs), config.size("vocab_size")
    if config.flag("share_encoder_decoder_embeddings", True):
        return blueprint
    size, is_tied = (
        config.size("decoder_vocab_size", source_size),
        config.flag("tie_word_embeddings", True),
    )
    names = ["decoder.embed_tokens", "lm_head"]
    return dataclasses.replace(
        blueprint,
        source_embedding=Table(["encoder.embed_tokens"], source_size, d_model),
        embedding=Table(names if is_tied else names[:1], size, d_model),
        head=Table(names[::-1] if is_tied else names[1:], size, d_model),
        logit_bias=_logit_bias(size),
    )


def _m2m100(config: Config) -> Blueprint:
    pad_id, d_model = config.size("pad_token_id", least=0), config.size("d_model")
    positions = pad_id + 1 + np.arange(config.size("max_position_embeddings"), dtype=np.float32)
    rate = np.float32(-np.log(10000) / (d_model // 2 - 1))
    angles = positions[:, None] * np.exp(np.arange(d_model // 2, dtype=np.float32) * rate)
    inputs = {"positions": _waves(angles, d_model), "unplaced_id": pad_id}
    return dataclasses.replace(_describe(config, True, lambda _: inputs), logit_bias=None)


_BART: dict[str, Any] = {
    "vocab_size": 50265,
    "max_position_embeddings": 1024,
    "d_model": 1024,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 12),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 4096),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 16),
    "activation_function": "gelu",
    "pad_token_id": 1,
    "eos_token_id": 2,
}
BART = Family(
    _bart, ["BartForConditionalGeneration", "BartModel"], _BART | {"decoder_start_token_id": 2}
)
MBART = Family(
    lambda config: _bart(config, norm_first=True),
    ["MBartForConditionalGeneration", "BartForConditionalGeneration"],
    _BART | {"bos_token_id": 0},
)
MARIAN = Family(
    _marian,
    ["MarianMTModel"],
    _BART
    | {"vocab_size": 58101, "eos_token_id": 0}
    | {"pad_token_id": 58100, "decoder_start_token_id": 58100},
)
M2M100 = Family(
    _m2m100,
    ["M2M100ForConditionalGeneration"],
    _BART
    | {"vocab_size": 128112, "activation_function": "relu"}
    | {"scale_embedding": True, "decoder_start_token_id": 2},
)
